// The kernels. `src/abi.rs` mirrors their parameters.
//
// They need none of NCCL's headers, so one image serves every release.

#include "bulk.cuh"
#include "lines.cuh"
#include "norm.cuh"

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void

// A launch may begin before the stream's previous kernel has ended, which hides its latency. It
// touches no memory until this has returned.
INLINE void follow_previous_kernel(Team const& team) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (team.hands_over_early) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// One collective, in which each rank sends `bytes` to every rank. A row of the grid takes `band` of
// them, and each block in it `span`.
struct Job {
  Team team;
  char *send, *recv;
  uint64_t bytes, band, span;
  // From one rank's part of `send` to the next; zero if they all get the same.
  uint64_t send_stride;
  Arithmetic arithmetic;
  uint32_t is_two_shot;
  Norm norm;

  // Calls `round(offset, bytes)` for this block's share, in steps of `capacity`, until one fails.
  template <typename Round>
  INLINE bool in_rounds(int capacity, Round round) const {
    uint64_t offset = blockIdx.y * band + blockIdx.x * span;
    uint64_t end = min(offset + span, min((blockIdx.y + 1) * band, bytes));
#pragma unroll 1
    do {
      if (!round(offset, int(min(end - offset, uint64_t(capacity))))) return false;
    } while ((offset += capacity) < end);
    return true;
  }

  // All-gather and all-to-all.
  template <typename Protocol>
  INLINE void copy() const {
    follow_previous_kernel(team);
    Protocol protocol(team);
    in_rounds(protocol.capacity(send_stride == 0), [&](uint64_t offset, int size) {
      return protocol.copy({send + offset, send_stride, size}, {recv + offset, bytes, size});
    });
  }

  // All-reduce, with or without a norm, and reduce-scatter.
  template <typename Protocol>
  INLINE void sum() const {
    follow_previous_kernel(team);
    if (!reduce(Protocol(team)) || norm.rows == 0) return;
    __syncthreads();
    normalise<Protocol::Threads>(team, norm, arithmetic.dtype, recv, span);
  }

  template <typename Protocol>
  INLINE bool reduce(Protocol&& protocol) const {
    if (is_two_shot) {
      return in_rounds(protocol.capacity(false) * team.size, [&](uint64_t offset, int size) {
        return protocol.two_shot(arithmetic, {send + offset, size}, {recv + offset, size});
      });
    }
    return in_rounds(protocol.capacity(send_stride == 0), [&](uint64_t offset, int size) {
      return protocol.sum(arithmetic, {send + offset, send_stride, size}, {recv + offset, size});
    });
  }
};

struct List {
  Team team;
  Arithmetic arithmetic;
  uint64_t count;
  struct {
    char* at;
    uint64_t bytes;
  } tensors[MOST_TENSORS];
};

// `parts` runs of `count` elements, which in `narrow` are `stride` bytes apart and in `wide` adjoin.
struct Conversion {
  char* narrow;
  float* wide;
  uint64_t stride;
  uint32_t count, parts;
  Arithmetic arithmetic;
};

static_assert(sizeof(Job) == 184 && sizeof(List) == 80 + 16 * MOST_TENSORS && sizeof(Conversion) == 40);

KERNEL(LinesThreads) fast_lines_copy(const __grid_constant__ Job job) { job.copy<Lines>(); }
KERNEL(LinesThreads) fast_lines_sum(const __grid_constant__ Job job) { job.sum<Lines>(); }
KERNEL(BulkThreads) fast_bulk_copy(const __grid_constant__ Job job) { job.copy<Bulk>(); }
KERNEL(BulkThreads) fast_bulk_sum(const __grid_constant__ Job job) { job.sum<Bulk>(); }

// All-reduces each tensor in place. The blocks take the tiles of the whole list in turn.
KERNEL(BulkThreads) fast_list(const __grid_constant__ List list) {
  follow_previous_kernel(list.team);
  Bulk bulk(list.team);
  uint64_t tile_bytes = bulk.capacity(false) * list.team.size, turn = blockIdx.x;
  for (uint32_t index = 0; index < list.count; index++) {
    auto tensor = list.tensors[index];
    for (uint64_t offset = 0; offset < tensor.bytes; offset += tile_bytes) {
      if (turn-- != 0) continue;
      turn = gridDim.x - 1;
      Range tile{tensor.at + offset, int(min(tensor.bytes - offset, tile_bytes))};
      if (!bulk.two_shot(list.arithmetic, tile, tile)) return;
    }
  }
}

// All-reduces a range of a window in place. `recv` is where rank 0 has it.
KERNEL(BulkThreads) fast_bucket(const __grid_constant__ Job job) {
  follow_previous_kernel(job.team);
  Bulk(job.team).in_windows(job.arithmetic, job.recv, job.bytes);
}

// The rest involve no peer, and have no team.

KERNEL(BulkThreads) fast_norm(const __grid_constant__ Job job) {
  normalise<BulkThreads>(job.team, job.norm, job.arithmetic.dtype, job.recv, 0);
}

template <typename Convert>
INLINE void convert(Conversion const& job, Convert each) {
  with_type(job.arithmetic.dtype, [&](auto type) {
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < job.count * job.parts; i += gridDim.x * blockDim.x) {
      each(type, reinterpret_cast<uint16_t*>(job.narrow + i / job.count * job.stride)[i % job.count], job.wide[i]);
    }
  });
}

// From a 16-bit type to f32.
KERNEL(BulkThreads) fast_widen(const __grid_constant__ Conversion job) {
  convert(job, [](auto type, uint16_t& narrow, float& wide) { wide = type.get(narrow, 0); });
}

// Scales, and rounds to a 16-bit type.
KERNEL(BulkThreads) fast_narrow(const __grid_constant__ Conversion job) {
  convert(job, [&](auto type, uint16_t& narrow, float& wide) {
    float values[2] = {__fmul_rn(wide, job.arithmetic.scale)};
    narrow = type.round(values);
  });
}

// Holds the stream, so that the calls behind it are timed without the host.
KERNEL(BulkThreads) fast_pause(uint64_t nanoseconds) {
  for (nccl_rs::Timer timer; timer.elapsed_ns() < nanoseconds;) continue;
}
