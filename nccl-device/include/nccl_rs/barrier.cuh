// Barriers among the LSA team, the rail and the world.
//
// Barrier i on one rank meets barrier i on the others, and one group at a time may hold it. Without
// an index a barrier is its block's, and the launcher checks that every block has one.
#pragma once

#include "gin.cuh"

namespace nccl_rs {

// What a barrier over GIN promises beyond arrival.
enum class Fence {
  // Nothing about puts: NCCL's `ncclGinFenceLevel::Relaxed`.
  Relaxed,
  // Puts that the team made to this rank before the barrier, on its context, have landed.
  Put,
};

// Whether an LSA barrier signals each peer or all at once. Every rank makes the same choice.
enum class Reach { Unicast, Multimem };

namespace detail {

// `nccl-device` looks for these names in each kernel, to learn how the launcher must check its grid.
__device__ __forceinline__ uint32_t nccl_rs_lsa_barrier_per_block() { return block_index(); }
__device__ __forceinline__ uint32_t nccl_rs_rail_barrier_per_block() { return block_index(); }
__device__ __forceinline__ uint32_t nccl_rs_world_barrier_per_block() { return block_index(); }

__device__ __forceinline__ bool reserved(DevComm const& comm, uint32_t index, uint32_t count) {
  return comm.extras.patience.reporter.check(index < count, {Fault::NoSuchBarrier, index, 0, 0, count});
}

// Counts arrivals on a pair of signals in turn. A peer can be one meeting ahead but not two, so it
// never stands in for a rank that is late. The first signal's shadow counts the meetings.
class GinRendezvous {
 public:
  template <typename Group>
  static __device__ __forceinline__ bool meet(Group group, Gin const& gin, ncclTeam team, uint32_t pair,
                                              uint32_t index) {
    if (!gin.on()) return false;
    uint32_t first = gin.comm_.extras.signals + 2 * pair;
    uint64_t* meetings = gin.gin_.getSignalShadowPtr(first);
    group.sync();
    uint64_t held = *meetings;
    uint32_t signal = first + held % 2;
    bool ok = true;
#pragma unroll 1
    for (int step = group.thread_rank(); ok && step < team.nRanks; step += group.size()) {
      ok = gin.notify(gin.comm_.world_rank(team, (team.rank + 1 + step) % team.nRanks), SignalInc{signal});
    }
    return sync_all(group, ok) && by_leader(group, [&] {
             *meetings = held + 1;
             return gin.await<64>(gin.backend().signal(signal), (held / 2 + 1) * team.nRanks,
                                  Fault::GinBarrierWait, index);
           });
  }
};

}  // namespace detail

// Keeps its state where `ncclLsaBarrierSession` does, so kernels on either can share a devcomm.
template <typename Group>
class LsaBarrier {
 public:
  __device__ __forceinline__ LsaBarrier(Group group, DevComm const& comm, Reach reach = Reach::Unicast)
      : LsaBarrier(group, comm, detail::nccl_rs_lsa_barrier_per_block(), reach) {}

  __device__ __forceinline__ LsaBarrier(Group group, DevComm const& comm, uint32_t index,
                                        Reach reach = Reach::Unicast)
      : LsaBarrier(group, comm, comm.nccl.lsaBarrier, index, reach) {}

  LsaBarrier(LsaBarrier const&) = delete;

  __device__ __forceinline__ ~LsaBarrier() {
    if (usable_ && state_.coop.thread_rank() == 0) *saved_epoch() = state_.epoch;
    state_.coop.sync();
  }

  // With a releasing order, the group's earlier stores are visible to whoever passes the barrier.
  __device__ __forceinline__ void arrive(cuda::memory_order order = cuda::memory_order_release) {
    order = nccl::utility::releaseOrderOf(order);
    state_.coop.sync();
    if (NCCL_RS_UNLIKELY(!usable_)) return;
    if (state_.multimem) {
#if __CUDA_ARCH__ >= 900
      if (state_.coop.thread_rank() != 0 || !may_signal()) return;
      cuda::atomic_thread_fence(order);
      asm volatile("multimem.red.relaxed.sys.add.u32 [%0], 1;" ::"l"(state_.mcInbox(true)) : "memory");
#endif
      return;
    }
    for_my_peers([&](int peer) {
      if (NCCL_RS_UNLIKELY(!may_signal())) return false;
      cuda::atomic_ref<uint32_t>(*inbox(peer, state_.team.rank)).store(state_.epoch + 1, order);
      return true;
    });
  }

  __device__ __forceinline__ bool wait(cuda::memory_order order = cuda::memory_order_acquire) {
    order = nccl::utility::acquireOrderOf(order);
    state_.epoch += state_.multimem ? state_.team.nRanks : 1;
    bool ok = usable_;
    if (ok && state_.multimem) {
      ok = state_.coop.thread_rank() != 0 || await(state_.mcInbox(false), -1, order);
    } else if (ok) {
      ok = for_my_peers([&](int peer) {
        return await(inbox(state_.team.rank, peer), comm_.world_rank(state_.team, peer), order);
      });
    }
    return sync_all(state_.coop, ok);
  }

  __device__ __forceinline__ bool sync(cuda::memory_order order = cuda::memory_order_acq_rel) {
    arrive(order);
    return wait(order);
  }

 private:
  template <typename>
  friend class WorldBarrier;

  __device__ __forceinline__ LsaBarrier(Group group, DevComm const& comm, ncclLsaBarrierHandle handle,
                                        uint32_t index, Reach reach)
      : comm_(comm),
        state_{group, comm.nccl, comm.lsa(), handle, int(index), reach == Reach::Multimem, comm.multimem(), 0},
        usable_(detail::reserved(comm, index, handle.nBarriers) &&
                comm.extras.patience.reporter.check(!state_.multimem || comm.has_multimem(),
                                                    {detail::Fault::NoMultimem})) {
    if (usable_) state_.epoch = *saved_epoch();
  }

  __device__ __forceinline__ bool may_signal() const { return comm_.extras.patience.reporter.may_signal(); }

  __device__ __forceinline__ uint32_t* saved_epoch() const {
    auto* epochs = static_cast<uint32_t*>(ncclGetResourceBufferLocalPointer(comm_.nccl, state_.handle.bufHandle));
    return epochs + (state_.multimem ? 0 : state_.handle.nBarriers) + state_.index;
  }

  // As `ucInbox`, which on NCCL 2.32 takes two loads to find a peer.
  __device__ __forceinline__ uint32_t* inbox(int owner, int sender) const {
    auto* words = static_cast<uint32_t*>(ncclGetResourceBufferLsaPointer(comm_.nccl, state_.handle.bufHandle, owner));
    return words + 3 * state_.handle.nBarriers + state_.index * state_.team.nRanks + sender;
  }

  template <typename Visit>
  __device__ __forceinline__ bool for_my_peers(Visit visit) {
#pragma unroll 1
    for (int i = state_.coop.thread_rank(); i < state_.team.nRanks - 1; i += state_.coop.size()) {
      if (!visit(i < state_.team.rank ? i : i + 1)) return false;
    }
    return true;
  }

  __device__ __forceinline__ bool await(uint32_t* inbox, int peer, cuda::memory_order order) const {
    return comm_.extras.patience.wait(
        [&] { return int32_t(detail::load(inbox, order) - state_.epoch) >= 0; },
        [&] { return detail::Report{detail::Fault::LsaBarrierWait, uint32_t(state_.index), peer}; });
  }

  DevComm const& comm_;
  ncclLsaBarrierSession_internal<Group> state_;
  bool usable_;
};

// The ranks that have this rank's place in their LSA teams.
template <typename Group>
class RailBarrier {
 public:
  __device__ __forceinline__ RailBarrier(Group group, DevComm const& comm, Gin const& gin)
      : RailBarrier(group, comm, gin, detail::nccl_rs_rail_barrier_per_block()) {}

  __device__ __forceinline__ RailBarrier(Group group, DevComm const& comm, Gin const& gin, uint32_t index)
      : group_(group), comm_(comm), gin_(gin), index_(index) {}

  __device__ __forceinline__ bool sync(Fence fence = Fence::Put) {
    if (!detail::reserved(comm_, index_, comm_.extras.rail_barriers)) return false;
    bool alone = comm_.rail().nRanks == 1 && (fence == Fence::Relaxed || !comm_.has_gin());
    return alone ? sync_all(group_, true) : detail::GinRendezvous::meet(group_, gin_, comm_.rail(), index_, index_);
  }

 private:
  Group group_;
  DevComm const& comm_;
  Gin gin_;
  uint32_t index_;
};

// Every rank. Within an LSA team it also orders loads and stores. On one node it needs no GIN.
template <typename Group>
class WorldBarrier {
 public:
  __device__ __forceinline__ WorldBarrier(Group group, DevComm const& comm, Gin const& gin,
                                          Reach reach = Reach::Unicast)
      : WorldBarrier(group, comm, gin, detail::nccl_rs_world_barrier_per_block(), reach) {}

  __device__ __forceinline__ WorldBarrier(Group group, DevComm const& comm, Gin const& gin, uint32_t index,
                                          Reach reach = Reach::Unicast)
      : lsa_(group, comm, {comm.extras.world_barrier_state, int(comm.extras.world_barriers)}, index, reach),
        gin_(gin) {}

  // Every rank passes the same fence.
  __device__ __forceinline__ bool sync(Fence fence = Fence::Put) {
    if (!lsa_.sync()) return false;
    DevComm const& comm = lsa_.comm_;
    // A signal settles only its sender's puts, so that fence needs one from every rank.
    bool everyone = fence == Fence::Put && comm.has_gin();
    if (!everyone && comm.rail().nRanks == 1) return true;
    uint32_t index = lsa_.state_.index;
    return detail::GinRendezvous::meet(lsa_.state_.coop, gin_, everyone ? comm.world() : comm.rail(),
                                       comm.extras.rail_barriers + 2 * index + everyone, index);
  }

 private:
  LsaBarrier<Group> lsa_;
  Gin gin_;
};

}  // namespace nccl_rs
