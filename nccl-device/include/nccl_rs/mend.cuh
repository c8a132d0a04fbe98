// Mends NCCL 2.28's own device calls. Every file that includes <nccl_device.h> gets this after it.
#pragma once

#include "backend.cuh"

#if NCCL_RS_LAYOUT_2_28
// `putValue` crashes the proxy. Like NCCL's other calls, this one has no deadline.
template <>
template <typename T, typename Remote, typename Group, typename Descriptor>
__device__ __forceinline__ void ncclGin::putValue(ncclTeam team, int peer, ncclWindow_t window, size_t offset,
                                                  T value, Remote remote, Group group, Descriptor,
                                                  cuda::thread_scope, cuda::thread_scope) const {
  using namespace nccl_rs::detail;
  by_leader(group, [&] {
    return Backend{*this, {}}.put(ncclTeamRankToWorld(comm, team, peer), {window, offset}, value_of(value), remote,
                                  ncclGin_None());
  });
}
#endif

#if NCCL_VERSION_CODE < 22809 && NCCL_GIN_GDAKI_ENABLE
// One thread calls GDAKI's put with its whole group, which then waits for the rest of that group.
#define NCCL_RS_PUT_ALONE(Group)                                                                              \
  template <>                                                                                                 \
  __device__ __forceinline__ void ncclGinApi_Put<NCCL_NET_DEVICE_GIN_GDAKI>::call(                            \
      ncclGinCtx context, Group, int peer, bool has_data, ncclGinWindow_t to, size_t to_offset,               \
      ncclGinWindow_t from, size_t from_offset, size_t bytes, bool signals, ncclGinSignal_t signal,           \
      ncclGinSignalOp_t op, uint64_t operand, bool counts, ncclGinCounter_t counter, bool has_descriptor,     \
      ncclGinDescriptorSmem* descriptor, cuda::thread_scope required, cuda::thread_scope given) {             \
    call(context, ncclCoopThread(), peer, has_data, to, to_offset, from, from_offset, bytes, signals, signal, \
         op, operand, counts, counter, has_descriptor, descriptor, required, given);                          \
  }
NCCL_RS_PUT_ALONE(ncclCoopTile<2>)
NCCL_RS_PUT_ALONE(ncclCoopTile<4>)
NCCL_RS_PUT_ALONE(ncclCoopTile<8>)
NCCL_RS_PUT_ALONE(ncclCoopTile<16>)
NCCL_RS_PUT_ALONE(ncclCoopTile<32>)
NCCL_RS_PUT_ALONE(ncclCoopLanes)
NCCL_RS_PUT_ALONE(ncclCoopWarpSpan)
NCCL_RS_PUT_ALONE(ncclCoopCta)
#undef NCCL_RS_PUT_ALONE
#endif
