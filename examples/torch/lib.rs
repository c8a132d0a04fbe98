//! A library for a PyTorch job to load: it sums tensors on PyTorch's own communicator.
//!
//! `all_reduce.py`, beside this file, is that job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use nccl::cudarc::driver::{CudaContext, CudaStream, sys::CUstream};
use nccl::{Access, Comm, Config, DType, DeviceMemory, Op, sys::ncclComm_t};

/// A contiguous `float32` tensor that PyTorch uses on the comm's stream.
struct Tensor {
    address: u64,
    len: usize,
    device: usize,
}

// SAFETY: `rust_all_reduce`'s caller vouches for the memory. PyTorch gives a tensor's memory to
// another only in the order of its stream, so there is nothing to acquire or release.
unsafe impl DeviceMemory for Tensor {
    type Element = f32;

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn address(&self) -> u64 {
        self.address
    }

    fn len(&self) -> usize {
        self.len
    }

    fn device(&self) -> usize {
        self.device
    }

    fn acquire(&self, _: &Arc<CudaStream>, _: Access) -> nccl::Result<()> {
        Ok(())
    }

    fn release(&self, _: &Arc<CudaStream>, _: Access) {}
}

/// Prints what goes wrong. A panic that reached Python would end its process.
fn reporting<T>(work: impl FnOnce() -> nccl::Result<T>) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).ok()?;
    result.inspect_err(|error| eprintln!("{error}")).ok()
}

/// Wraps PyTorch's communicator and one of its streams. It gives null on an error.
///
/// # Safety
///
/// As for [`Comm::borrow_raw`], and `stream` is a stream of GPU `device` that outlives the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rust_borrow(
    comm: ncclComm_t,
    device: usize,
    stream: CUstream,
) -> Option<Box<Comm>> {
    reporting(|| {
        // SAFETY: the caller's promise.
        unsafe {
            let stream = CudaContext::new(device)?.wrap_borrowed_stream(stream);
            Comm::borrow_raw(comm, &stream, &Config::new()).map(Box::new)
        }
    })
}

/// Sums a tensor over the ranks, in place, and says whether that succeeded in time.
///
/// # Safety
///
/// `address` and `len` are those of a contiguous `float32` tensor on the comm's GPU and stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rust_all_reduce(comm: &Comm, address: u64, len: usize) -> bool {
    let device = comm.device();
    let mut tensor = Tensor {
        address,
        len,
        device,
    };
    reporting(|| {
        comm.all_reduce_in_place(&mut tensor, Op::Sum)?;
        // PyTorch's next kernel needs no wait, since it is on the same stream. A deadline does.
        comm.wait()
    })
    .is_some()
}

/// Ends the borrow. The communicator and the stream stay PyTorch's.
#[unsafe(no_mangle)]
pub extern "C" fn rust_give_back(comm: Option<Box<Comm>>) {
    drop(comm);
}
