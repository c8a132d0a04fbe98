// The device communicator, with what the helpers need beside NCCL's own.
#pragma once

#include "span.cuh"

namespace nccl_rs {

// A resource buffer from the devcomm's requirements, as a kernel argument.
struct Resource {
  uint64_t resource_bytes;
  ncclDevResourceHandle handle;
};

namespace detail {

// Mirrored by `RawExtras` in the `nccl` crate. The counts are those that the user asked for.
struct Extras {
  Patience patience;
  uint32_t signals, counters, rail_barriers, world_barriers;
  ncclDevResourceHandle world_barrier_state;
};

}  // namespace detail

// A kernel takes this by value and its launcher fills it in. It converts to NCCL's `ncclDevComm`.
class DevComm {
 public:
  __device__ __forceinline__ int rank() const { return nccl.rank; }
  __device__ __forceinline__ int size() const { return nccl.nRanks; }
  __device__ __forceinline__ ncclTeam world() const { return ncclTeamWorld(nccl); }
  __device__ __forceinline__ ncclTeam lsa() const { return ncclTeamLsa(nccl); }
  __device__ __forceinline__ ncclTeam rail() const { return ncclTeamRail(nccl); }

  __device__ __forceinline__ int world_rank(ncclTeam team, int rank) const {
    return ncclTeamRankToWorld(nccl, team, rank);
  }

  __device__ __forceinline__ bool has_gin() const { return nccl.ginContextCount != 0; }
  __device__ __forceinline__ bool has_multimem() const { return nccl.lsaMultimem.mcBasePtr != nullptr; }
  // The LSA team's handle, for `Span::multimem`.
  __device__ __forceinline__ ncclMultimemHandle multimem() const { return nccl.lsaMultimem; }

  // A resource buffer as a span of T. It starts zeroed and lasts as long as the devcomm.
  template <typename T>
  __device__ __forceinline__ Span<T> buffer(Resource resource) const {
    Slice<char> local(static_cast<char*>(ncclGetResourceBufferLocalPointer(nccl, resource.handle)),
                      resource.resource_bytes, extras.patience.reporter);
    detail::Mapping team{nccl.resourceWindow_inlined.lsaFlatBase, nccl.resourceWindow_inlined.stride4G,
                         nccl.lsaRank, nccl.lsaSize};
    return {local.as<T>(), nccl.resourceWindow, ncclGetResourceBufferOffset(resource.handle), team};
  }

  // Polls `ready` on this thread, within the deadline. `id` names the condition in the error.
  template <typename Ready>
  __device__ __forceinline__ bool wait_until(Ready ready, uint32_t id = 0) const {
    return extras.patience.wait(ready, [=] { return detail::Report{detail::Fault::ConditionWait, id}; });
  }

  // Fails the communicator with a code of the kernel's own, and ends its other waits. Always false.
  __device__ __forceinline__ bool fail(uint32_t code) const {
    return extras.patience.reporter.fail({detail::Fault::Requested, code});
  }

  __device__ __forceinline__ operator ncclDevComm const&() const { return nccl; }

  detail::Extras extras;
  ncclDevComm nccl;
};

// The `nccl` crate asserts the same sizes.
static_assert(sizeof(detail::Extras) == 56 && sizeof(Slice<char>) == 40 && sizeof(Span<char>) == 80 &&
              sizeof(detail::Status) == 96);

}  // namespace nccl_rs
