// Bounded waits on the send queues of GIN's GDAKI backend, in which the GPU drives the NIC.
#pragma once

#include "proxy.cuh"

#if NCCL_GIN_GDAKI_ENABLE
namespace nccl_rs::detail {

__device__ __forceinline__ ncclGinGdakiGPUContext* gdaki_context(ncclGinCtx context) {
  auto* gdaki = static_cast<ncclGinGdakiGPUContext*>(context.handle);
#if NCCL_RS_LAYOUT_2_28
  return gdaki;
#else
  return gdaki + context.contextId;
#endif
}

// Waits until the NIC has completed all but `spare` of the work requests made so far. A request
// that it failed never counts as complete.
__device__ __forceinline__ bool gdaki_drain(Patience patience, doca_gpu_dev_verbs_qp* queue,
                                            uint64_t spare, Report report) {
  uint64_t made = load(&queue->sq_rsvd_index, cuda::memory_order_relaxed);
  if (made <= spare) return true;
#if NCCL_RS_LAYOUT_2_28
  auto* completions = &queue->cq_sq;
#else
  auto* completions = queue;
#endif
  return patience.wait([&] { return doca_gpu_dev_verbs_poll_one_cq_at(completions, made - spare - 1) == 0; },
                       [&] { return report; });
}

// DOCA's own wait for a slot has no bound, so we enter it only while half the queue is free.
__device__ __forceinline__ bool gdaki_wait_for_room(Patience patience, ncclGinCtx context, int peer,
                                                    int world_peer, bool counted) {
  using nccl::utility::loadConst;
  auto room = [&](doca_gpu_dev_verbs_qp* queue) {
    return gdaki_drain(patience, queue, loadConst(&queue->sq_wqe_num) / 2, {Fault::QueueWait, 0, world_peer});
  };
  ncclGinGdakiGPUContext* gdaki = gdaki_context(context);
  return room(loadConst(&gdaki->gdqp) + peer) && (!counted || room(loadConst(&gdaki->companion_gdqp) + peer));
}

}  // namespace nccl_rs::detail
#endif
