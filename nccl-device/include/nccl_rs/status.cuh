// How a kernel reports a failure, and the bounded wait that every other wait is made of.
// It needs none of NCCL's headers.
#pragma once

#include "timer.cuh"

#define NCCL_RS_UNLIKELY(condition) __builtin_expect(bool(condition), false)

namespace nccl_rs {

// This block's place in a grid of any shape.
__device__ __forceinline__ uint32_t block_index() {
  return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}

}  // namespace nccl_rs

namespace nccl_rs::detail {

// `Report::describe` in the `nccl` crate puts these numbers into words.
enum class Fault : uint32_t {
  SignalWait = 1,
  CounterWait = 2,
  QueueWait = 3,
  FlushWait = 4,
  LsaBarrierWait = 5,
  GinBarrierWait = 6,
  SlotWait = 7,
  ConditionWait = 8,
  PutBounds = 9,
  SpanBounds = 10,
  NoSuchRank = 11,
  NoSuchSignal = 12,
  NoSuchCounter = 13,
  NoSuchBarrier = 14,
  NoGin = 15,
  NoMultimem = 16,
  Misaligned = 17,
  NoConnection = 18,
  Requested = 19,
  PeerWait = 20,
};

struct Report {
  Fault fault;
  uint32_t id = 0;
  int32_t place = 0;
  uint64_t wanted = 0;
  uint64_t found = 0;
};

// Mirrors `Status` in the `nccl` crate. It lies in host memory, so fast paths never touch it.
struct Status {
  uint32_t abort, claimed, fault, kernel, block, thread, id;
  int32_t place;
  uint64_t wanted, found, waited_ns, unused;
  // See `Reporter::note`.
  ulonglong2 bad_view, bad_index;
};

struct Reporter {
  Status* status;
  // Below 65536.
  uint64_t kernel;
  // Set with any report. It lies in GPU memory, so that it is cheap to read.
  uint32_t* failed;

  // After a failure nothing may tell a peer that this rank's data is there.
  __device__ __forceinline__ bool may_signal() const { return *static_cast<volatile uint32_t*>(failed) == 0; }

  // Hands the report to the host unless an earlier one is there. Always false.
  __device__ __forceinline__ bool fail(Report report, uint64_t waited_ns = 0) const {
    volatile Status* out = status;
    *failed = 1;
    if (atomicCAS(&status->claimed, 0, 1) == 0) {
      out->kernel = uint32_t(kernel);
      out->block = block_index();
      out->thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
      out->id = report.id;
      out->place = report.place;
      out->wanted = report.wanted;
      out->found = report.found;
      out->waited_ns = waited_ns;
      __threadfence_system();
      out->fault = uint32_t(report.fault);
    }
    return false;
  }

  __device__ __forceinline__ bool check(bool holds, Report report) const {
    return NCCL_RS_UNLIKELY(!holds) ? fail(report) : true;
  }

  // A `check` for inner loops: plain stores, which leave the compiler free to unroll, to overlap
  // loads and to drop a check that it can prove. It names no thread, and a later note replaces it.
  __device__ __forceinline__ bool note(bool holds, ulonglong2 Status::*slot, Fault fault, uint64_t wanted,
                                       uint64_t found) const {
    if (!holds) status->*slot = {wanted, found << 24 | kernel << 8 | uint64_t(fault)};
    if (!holds) *failed = 1;
    return holds;
  }

  // Whether the host has aborted or some thread has failed: one read of both words.
  __device__ __forceinline__ bool stopped() const {
    return *reinterpret_cast<volatile uint64_t*>(status) != 0;
  }
};

struct Patience {
  Reporter reporter;
  uint64_t timeout_ns;

  // Polls `ready` until it holds, the time is up or the devcomm has stopped. The clock and the host
  // are first consulted after FirstLook polls, so a short wait costs what a bare loop does.
  template <uint32_t FirstLook = 128, uint32_t NextLook = 1024, typename Ready, typename Describe>
  __device__ __forceinline__ bool wait(Ready ready, Describe describe) const {
    uint64_t start = 0;
    uint32_t polls = FirstLook;
#pragma unroll 1
    while (!ready()) {
      if (NCCL_RS_UNLIKELY(--polls == 0)) {
        uint64_t now = now_ns();
        if (start == 0) start = now;
        // The clock runs on while another process has the GPU, so poll once more before giving up.
        if (reporter.status && (now - start > timeout_ns || reporter.stopped())) {
          return ready() || reporter.fail(describe(), now - start);
        }
        polls = NextLook;
      }
    }
    return true;
  }
};

// Whether a count of `Bits` bits, which may have wrapped, has reached `least`.
template <int Bits>
__device__ __forceinline__ bool reached(uint64_t count, uint64_t least) {
  return ((count - least) >> (Bits - 1) & 1) == 0;
}

}  // namespace nccl_rs::detail
