// The kernels. `src/abi.rs` mirrors their parameters.
//
// They need none of NCCL's headers, so one image serves every release.

#include "lines.cuh"
#include "norm.cuh"

#define KERNEL extern "C" __global__ __launch_bounds__(Threads, 1) void

enum class Algorithm : uint32_t { Lines, LinesTwoShot, Bulk, BulkTwoShot };

// One collective. Each rank sends `bytes` to every rank, and each block takes `span` of them.
struct Job {
  Team team;
  char *send, *recv;
  uint64_t bytes, span;
  // From one rank's part of `send` to the next; zero if they all get the same.
  uint64_t send_stride;
  Arithmetic arithmetic;
  Algorithm algorithm;
  uint32_t hands_over_early;
  Norm norm;

  INLINE uint64_t start() const {
    if (norm.pieces == 1) return blockIdx.x * span;
    return blockIdx.x / norm.pieces * norm.row_bytes + blockIdx.x % norm.pieces * span;
  }

  INLINE uint64_t end() const {
    return min(start() + span, norm.pieces == 1 ? bytes : (blockIdx.x / norm.pieces + 1) * uint64_t(norm.row_bytes));
  }

  // Calls `round(offset, bytes)` for this block's share, in steps of `capacity`, until one fails.
  template <typename Round>
  INLINE bool in_rounds(int capacity, Round round) const {
#pragma unroll 1
    for (uint64_t offset = start(), stop = end(); offset < stop; offset += capacity) {
      if (!round(offset, int(min(stop - offset, uint64_t(capacity))))) return false;
    }
    return true;
  }

  template <typename Protocol>
  INLINE bool copy(Protocol&& protocol, int capacity) const {
    return in_rounds(capacity, [&](uint64_t offset, int size) {
      return protocol.copy({send + offset, send_stride, size}, {recv + offset, bytes, size});
    });
  }

  template <typename Protocol>
  INLINE bool sum(Protocol&& protocol, int capacity) const {
    return in_rounds(capacity, [&](uint64_t offset, int size) {
      return protocol.sum(arithmetic, {send + offset, send_stride, size}, {recv + offset, size});
    });
  }

  template <typename Protocol>
  INLINE bool two_shot(Protocol&& protocol, int capacity) const {
    return in_rounds(capacity * team.size, [&](uint64_t offset, int size) {
      return protocol.two_shot(arithmetic, {send + offset, size}, {recv + offset, size});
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

static_assert(sizeof(Job) == 144 && sizeof(List) == 72 + 16 * MOST_TENSORS && sizeof(Conversion) == 40);

// A launch may begin before the stream's previous kernel has ended, which hides its latency. It
// touches no memory until this has returned.
INLINE void follow_previous_kernel(bool hands_over_early = false) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (hands_over_early) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// All-gather and all-to-all.
KERNEL fast_copy(const __grid_constant__ Job job) {
  follow_previous_kernel(job.hands_over_early);
  if (job.algorithm == Algorithm::Lines) {
    Lines lines(job.team, job.team.size);
    job.copy(lines, lines.capacity());
  } else {
    Bulk bulk(job.team);
    job.copy(bulk, bulk.capacity(job.send_stride == 0));
  }
}

// All-reduce, with or without a norm, and reduce-scatter.
KERNEL fast_sum(const __grid_constant__ Job job) {
  follow_previous_kernel(job.hands_over_early);
  bool done;
  if (job.algorithm == Algorithm::Lines || job.algorithm == Algorithm::LinesTwoShot) {
    Lines lines(job.team, job.team.size - 1);
    done = job.algorithm == Algorithm::Lines ? job.sum(lines, lines.capacity()) : job.two_shot(lines, lines.capacity());
  } else {
    Bulk bulk(job.team);
    done = job.algorithm == Algorithm::Bulk ? job.sum(bulk, bulk.capacity(job.send_stride == 0))
                                            : job.two_shot(bulk, bulk.capacity(false));
  }
  if (done && job.norm.row_bytes != 0) {
    __syncthreads();
    normalise(job.team, job.norm, job.arithmetic.dtype, job.recv, job.start(), job.end());
  }
}

// All-reduces each tensor in place. The blocks take the tiles of the whole list in turn.
KERNEL fast_list(const __grid_constant__ List list) {
  follow_previous_kernel();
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
KERNEL fast_bucket(const __grid_constant__ Job job) {
  follow_previous_kernel();
  Bulk(job.team).in_windows(job.arithmetic, job.recv, job.bytes);
}

// The rest involve no peer, and have no team.

KERNEL fast_norm(const __grid_constant__ Job job) {
  normalise(job.team, job.norm, job.arithmetic.dtype, job.recv, job.start(), job.end());
}

template <typename Convert>
INLINE void convert(Conversion const& job, Convert each) {
  with_type(job.arithmetic.dtype, [&](auto type) {
    for (uint32_t i = blockIdx.x * Threads + threadIdx.x; i < job.count * job.parts; i += gridDim.x * Threads) {
      each(type, reinterpret_cast<uint16_t*>(job.narrow + i / job.count * job.stride)[i % job.count], job.wide[i]);
    }
  });
}

// From a 16-bit type to f32.
KERNEL fast_widen(const __grid_constant__ Conversion job) {
  convert(job, [](auto type, uint16_t& narrow, float& wide) { wide = type.get(narrow, 0); });
}

// Scales, and rounds to a 16-bit type.
KERNEL fast_narrow(const __grid_constant__ Conversion job) {
  convert(job, [&](auto type, uint16_t& narrow, float& wide) {
    float values[2] = {__fmul_rn(wide, job.arithmetic.scale)};
    narrow = type.round(values);
  });
}

// Holds the stream, so that the calls behind it are timed without the host.
KERNEL fast_pause(uint64_t nanoseconds) {
  for (nccl_rs::Timer timer; timer.elapsed_ns() < nanoseconds;) continue;
}
