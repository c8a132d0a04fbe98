// Posting to the queues of GIN's proxy backend.
//
// NCCL builds the descriptor. Its own `postGfd` would spin for ever on a full queue, so we pass a
// group type of our own, for which that template is specialised below.
#pragma once

#include "group.cuh"
#include "status.cuh"

#define NCCL_RS_LAYOUT_2_28 (NCCL_VERSION_CODE < 22900)

#if NCCL_GIN_PROXY_ENABLE
namespace nccl_rs::detail {

// Put-values in flight to one peer on one context. The host sizes the staging area to match.
constexpr uint32_t kStagingSlots = 32;

struct Poster {
  Patience patience;
  int world_peer;
  bool* posted;
  // For a put whose source is the first of these slots: the value to move to a free one.
  uint64_t* staging = nullptr;
  uint64_t value = 0;

  // Takes the queue's next index and waits until fewer than `depth` entries are ahead of it. An
  // index that was given up stays a hole at which the proxy stops, as befits a failed comm.
  __device__ __forceinline__ bool claim(ncclGinProxyGpuCtx_t* proxy, uint32_t peer, uint32_t depth,
                                        uint32_t* index) const {
    using nccl::utility::loadConst;
    uint32_t* consumed = loadConst(&proxy->cis) + peer;
    *index = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>(loadConst(&proxy->pis)[peer])
                 .fetch_add(1, cuda::memory_order_relaxed);
    return *posted = patience.wait(
               [&] { return *index - load(consumed, cuda::memory_order_relaxed) < depth; },
               [&] { return Report{Fault::QueueWait, 0, world_peer}; });
  }

  template <typename Descriptor>
  static __device__ __forceinline__ void publish(ncclGinProxyGpuCtx_t* proxy, uint32_t peer,
                                                 uint32_t index, Descriptor const* descriptor) {
    using nccl::utility::loadConst;
    uint32_t depth = loadConst(&proxy->queueSize);
    auto* entry = reinterpret_cast<ulonglong2*>(loadConst(&proxy->queues) + peer * depth + (index & (depth - 1)));
#pragma unroll
    for (int i = 0; i < int(sizeof(Descriptor) / sizeof(ulonglong2)); i++) {
      __stwt(entry + i, ulonglong2{descriptor->qword[2 * i].raw, descriptor->qword[2 * i + 1].raw});
    }
  }
};

}  // namespace nccl_rs::detail

namespace nccl::gin::proxy {

#if NCCL_RS_LAYOUT_2_28
template <>
__device__ __forceinline__ void postGfd(nccl_rs::detail::Poster poster, ncclGinProxyGpuCtx_t* proxy,
                                        ncclGinProxyGfd_t* descriptor, uint32_t peer) {
  using nccl_rs::detail::kStagingSlots;
  uint32_t index, depth = nccl::utility::loadConst(&proxy->queueSize);
  if (!poster.claim(proxy, peer, poster.staging ? min(depth, kStagingSlots) : depth, &index)) return;
  if (poster.staging) {
    // The entry that last used this slot is at least kStagingSlots behind, so it has completed.
    uint32_t slot = index % kStagingSlots;
    cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_system);
    poster.staging[slot] = poster.value;
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
    descriptor->qword[ncclGinProxyGfdSrcOff].srcOff.srcOff += slot * sizeof(uint64_t);
  }
  poster.publish(proxy, peer, index, descriptor);
}
#else
template <>
__device__ __forceinline__ void postGfd(nccl_rs::detail::Poster poster, ncclGinProxyGpuCtx_t* proxy,
                                        ncclGinProxyGfdShort_t* descriptor, uint32_t peer, bool) {
  uint32_t index;
  if (!poster.claim(proxy, peer, nccl::utility::loadConst(&proxy->queueSize), &index)) return;
  cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_system);
  poster.publish(proxy, peer, index, descriptor);
}
#endif

}  // namespace nccl::gin::proxy
#endif
