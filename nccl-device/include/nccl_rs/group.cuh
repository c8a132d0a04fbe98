// NCCL's cooperative groups, and votes within them.
#pragma once

namespace nccl_rs {

using Thread = ncclCoopThread;
using Warp = ncclCoopWarp;
using Block = ncclCoopCta;

// Synchronises the group, as its `sync()` does, and says whether `vote` holds on all its threads.
__device__ __forceinline__ bool sync_all(Thread, bool vote) { return vote; }

__device__ __forceinline__ bool sync_all(Block, bool vote) { return __syncthreads_and(vote); }

__device__ __forceinline__ bool sync_all(ncclCoopWarpSpan group, bool vote) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(uint32_t(vote)), "r"(1 + int(group.id)), "r"(group.size())
      : "memory");
  return all;
}

template <typename WithinWarp>
__device__ __forceinline__ bool sync_all(WithinWarp group, bool vote) {
  group.sync();  // A vote alone does not order memory.
  return __all_sync(ncclCoopGetLaneMask(group), vote);
}

namespace detail {

template <typename T>
__device__ __forceinline__ T load(T* word, cuda::memory_order order) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(*word).load(order);
}

// Has the group's first thread do `work` between two synchronisations, and shares its verdict.
template <typename Group, typename Work>
__device__ __forceinline__ bool by_leader(Group group, Work work) {
  group.sync();
  return sync_all(group, group.thread_rank() != 0 || work());
}

}  // namespace detail
}  // namespace nccl_rs
