// Time, as the GPU sees it.
#pragma once

#include <stdint.h>

namespace nccl_rs {

// Nanoseconds on a clock that all blocks share. It advances in steps of up to a microsecond.
__device__ __forceinline__ uint64_t now_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Measures from its construction.
class Timer {
 public:
  __device__ __forceinline__ Timer() : start_(now_ns()) {}
  __device__ __forceinline__ uint64_t elapsed_ns() const { return now_ns() - start_; }

 private:
  uint64_t start_;
};

}  // namespace nccl_rs
