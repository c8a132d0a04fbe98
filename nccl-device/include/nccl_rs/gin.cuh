// GPU-initiated networking: puts, signals and counters.
#pragma once

#include "backend.cuh"
#include "comm.cuh"

namespace nccl_rs {

// What a put does at the peer once its data, and that of earlier puts on the same context to the
// same peer, has landed. Between resets a signal takes increments or additions, not both.
using SignalInc = ncclGin_SignalInc;
using SignalAdd = ncclGin_SignalAdd;
// What a put does here once its source has been read.
using CounterInc = ncclGin_CounterInc;
using NoAction = ncclGin_None;

namespace detail {
class GinRendezvous;
}

// One GIN context. Each has its own queues, signals and counters. Peers are world ranks.
//
// Every thread of `group` makes the same call.
class Gin {
 public:
  // `context` is taken modulo the number that there are.
  __device__ __forceinline__ explicit Gin(DevComm const& comm, uint32_t context = 0)
      : comm_(comm), context_(wrap(comm, context)), gin_(comm.nccl, context_) {}

  // Copies all of `from` to the start of `to` on `peer`. Until a flush or a counter says so, `from`
  // is still being read.
  template <typename Group, typename T, typename From, typename Remote = NoAction, typename Local = NoAction>
  __device__ __forceinline__ bool put(Group group, int peer, Span<T> to, Span<From> from, Remote remote = {},
                                      Local local = {}) const {
    static_assert(cuda::std::is_same_v<T, cuda::std::remove_const_t<From>>,
                  "a put needs a writable destination of the source's element type");
    return detail::by_leader(group, [&] {
      if (!(from.data() && admits(peer, to, from.size(), remote) && valid(local))) return false;
      ncclSymPtr<char> target = to.sym_ptr();
      detail::Bytes source{from.sym_ptr().window, from.sym_ptr().offset, from.size() * sizeof(T)};
      while (NCCL_RS_LAYOUT_2_28 && NCCL_RS_UNLIKELY(source.size > kLargestPut)) {
        detail::Bytes piece{source.window, source.offset, kLargestPut};
        if (!backend().put(peer, target, piece, NoAction(), NoAction())) return false;
        target.offset += kLargestPut;
        source.offset += kLargestPut;
        source.size -= kLargestPut;
      }
      return backend().put(peer, target, source, remote, local);
    });
  }

  // Writes `value`, of 1, 2, 4 or 8 bytes, to the first element of `to` on `peer`.
  template <typename Group, typename T, typename Remote = NoAction>
  __device__ __forceinline__ bool put_value(Group group, int peer, Span<T> to, cuda::std::remove_cv_t<T> value,
                                            Remote remote = {}) const {
    static_assert(!cuda::std::is_const_v<T>, "a put needs a writable destination");
    return detail::by_leader(group, [&] {
      return admits(peer, to, 1, remote) &&
             backend().put(peer, to.sym_ptr(), detail::value_of(value), remote, NoAction());
    });
  }

  template <typename Group, typename Remote>
  __device__ __forceinline__ bool signal(Group group, int peer, Remote remote) const {
    return detail::by_leader(group, [&] { return valid(remote) && notify(peer, remote); });
  }

  // Waits until the sources of this context's puts so far, earlier kernels' too, have been read.
  template <typename Group>
  __device__ __forceinline__ bool flush(Group group) const {
    group.sync();
    bool ok = on();
#pragma unroll 1
    for (int slot = group.thread_rank(); ok && slot < backend().slots(); slot += group.size()) {
      ok = backend().flush(slot);
    }
    return sync_all(group, ok);
  }

  // Waits until the signal is at least `least`. The data that it vouches for can then be read.
  template <typename Group>
  __device__ __forceinline__ bool wait_signal(Group group, uint32_t signal, uint64_t least) const {
    return detail::by_leader(group, [&] {
      return has_signal(signal) && await<64>(backend().signal(signal), least, detail::Fault::SignalWait, signal);
    });
  }

  template <typename Group>
  __device__ __forceinline__ bool wait_counter(Group group, uint32_t counter, uint64_t least) const {
    return detail::by_leader(group, [&] {
      return has_counter(counter) &&
             await<kCounterBits>(backend().counter(counter), least, detail::Fault::CounterWait, counter);
    });
  }

  __device__ __forceinline__ uint64_t read_signal(uint32_t signal) const {
    return has_signal(signal) ? gin_.readSignal(signal) : 0;
  }

  __device__ __forceinline__ uint64_t read_counter(uint32_t counter) const {
    return has_counter(counter) ? gin_.readCounter(counter, kCounterBits) : 0;
  }

  // Nothing may be on its way to the signal: meet the peers at a barrier before they send again.
  __device__ __forceinline__ void reset_signal(uint32_t signal) const {
    if (has_signal(signal)) gin_.resetSignal(signal);
  }

  // No put with this counter may be in flight.
  __device__ __forceinline__ void reset_counter(uint32_t counter) const {
    if (has_counter(counter)) gin_.resetCounter(counter);
  }

  // The same context, for NCCL's own calls.
  __device__ __forceinline__ ncclGin const& nccl() const { return gin_; }

 private:
  friend class detail::GinRendezvous;

  // NCCL 2.28's proxy hands a put to the NIC as one request, whose length is limited.
  static constexpr size_t kLargestPut = size_t(1) << 30;
  static constexpr int kCounterBits = 56;

  static __device__ __forceinline__ uint32_t wrap(DevComm const& comm, uint32_t context) {
    uint32_t count = comm.nccl.ginContextCount;
    return context == 0 || context < count ? context : count == 0 ? 0 : context % count;
  }

  __device__ __forceinline__ detail::Backend backend() const { return {gin_, comm_.extras.patience}; }

  __device__ __forceinline__ bool check(bool holds, detail::Report report) const {
    return comm_.extras.patience.reporter.check(holds, report);
  }

  __device__ __forceinline__ bool may_signal() const { return comm_.extras.patience.reporter.may_signal(); }

  __device__ __forceinline__ bool on() const { return check(comm_.has_gin(), {detail::Fault::NoGin}); }

  // Reserving a signal or a counter turns GIN on.
  __device__ __forceinline__ bool has_signal(uint32_t id) const {
    return check(id < comm_.extras.signals, {detail::Fault::NoSuchSignal, id, 0, 0, comm_.extras.signals});
  }

  __device__ __forceinline__ bool has_counter(uint32_t id) const {
    return check(id < comm_.extras.counters, {detail::Fault::NoSuchCounter, id, 0, 0, comm_.extras.counters});
  }

  __device__ __forceinline__ bool valid(NoAction) const { return true; }
  __device__ __forceinline__ bool valid(SignalInc action) const { return has_signal(action.signal); }
  __device__ __forceinline__ bool valid(SignalAdd action) const { return has_signal(action.signal); }
  __device__ __forceinline__ bool valid(CounterInc action) const { return has_counter(action.counter); }

  __device__ __forceinline__ bool reaches(int peer) const {
    return on() &&
           check(uint32_t(peer) < uint32_t(comm_.size()),
                 {detail::Fault::NoSuchRank, 0, peer, 0, uint64_t(comm_.size())}) &&
           check(backend().stride() == 1 || (peer - comm_.rank()) % backend().stride() == 0,
                 {detail::Fault::NoConnection, 0, peer});
  }

  template <typename T, typename Remote>
  __device__ __forceinline__ bool admits(int peer, Span<T> to, size_t count, Remote remote) const {
    static_assert(!cuda::std::is_same_v<Remote, CounterInc>, "a counter comes after the signal or NoAction{}");
    return to.data() && reaches(peer) && valid(remote) &&
           check(count <= to.size(), {detail::Fault::PutBounds, 0, peer, count, to.size()}) &&
           (cuda::std::is_same_v<Remote, NoAction> || may_signal());
  }

  template <typename Remote>
  __device__ __forceinline__ bool notify(int peer, Remote remote) const {
    return reaches(peer) && may_signal() && backend().put(peer, {}, NoAction(), remote, NoAction());
  }

  template <int Bits>
  __device__ __forceinline__ bool await(detail::Cell cell, uint64_t least, detail::Fault fault, uint32_t id) const {
    return comm_.extras.patience.wait(
        [&] { return detail::reached<Bits>(cell.read(), least); },
        [&] { return detail::Report{fault, id, int32_t(context_), least, cell.read()}; });
  }

  DevComm const& comm_;
  uint32_t context_;
  ncclGin gin_;
};

}  // namespace nccl_rs
