"""A PyTorch job in which Rust code sums a tensor on PyTorch's own communicator.

cargo build -p nccl-examples --lib
torchrun --nproc-per-node 2 examples/torch/all_reduce.py target/debug/libnccl_torch.so
"""

import argparse
import ctypes
import os
from pathlib import Path

import torch
import torch.distributed as dist

ELEMENTS = 1 << 20


class RustComm:
    """The default process group's communicator and the current stream, lent to Rust."""

    def __init__(self, path: Path, device: torch.device) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.library = ctypes.CDLL(str(path.resolve()))
        self.library.rust_borrow.argtypes = [pointer, size, pointer]
        self.library.rust_borrow.restype = pointer
        self.library.rust_all_reduce.argtypes = [pointer, ctypes.c_uint64, size]
        self.library.rust_all_reduce.restype = ctypes.c_bool
        self.library.rust_give_back.argtypes = [pointer]
        self.library.rust_give_back.restype = None

        # PyTorch has no public name for the handle.
        raw = dist.group.WORLD._get_backend(device)._comm_ptr()
        stream = torch.cuda.current_stream(device).cuda_stream
        self.device = device
        self.comm: int | None = self.library.rust_borrow(raw, device.index, stream)
        if self.comm is None:
            raise RuntimeError("Rust could not borrow the communicator")

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self.comm is None:
            raise RuntimeError("the communicator has been given back")
        if (tensor.dtype, tensor.device) != (torch.float32, self.device):
            raise ValueError(f"expected a float32 tensor on {self.device}")
        if not tensor.is_contiguous():
            raise ValueError("expected a contiguous tensor")
        if not self.library.rust_all_reduce(self.comm, tensor.data_ptr(), tensor.numel()):
            raise RuntimeError("the all-reduce failed")

    def give_back(self) -> None:
        self.library.rust_give_back(self.comm)
        self.comm = None


def take_turns(path: Path, device: torch.device) -> None:
    """PyTorch and Rust each sum a tensor, and PyTorch does again once Rust has let go."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ramp = torch.arange(ELEMENTS, dtype=torch.float32, device=device) % 64
    values = ramp * (rank + 1)
    total = size * (size + 1) // 2

    rust = RustComm(path, device)
    dist.all_reduce(values)
    rust.all_reduce(values)
    torch.testing.assert_close(values, ramp * total * size)
    rust.give_back()
    dist.all_reduce(values)
    torch.testing.assert_close(values, ramp * total * size * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libnccl_torch.so")
    path: Path = parser.parse_args().library

    gpus = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    # With a device, the communicator is made here and not at the first collective.
    dist.init_process_group("nccl", device_id=device)

    take_turns(path, device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        take_turns(path, device)
    print(f"{dist.get_rank()} of {dist.get_world_size()}: PyTorch and Rust shared a communicator")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
