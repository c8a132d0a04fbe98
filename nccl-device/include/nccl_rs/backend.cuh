// One thread's GIN operations with bounded waits: the only code that knows each NCCL's internals.
#pragma once

#include <cuda/std/type_traits>

#include "gdaki.cuh"
#include "proxy.cuh"

namespace nccl_rs::detail {

// A signal or a counter. NCCL 2.32 resets some by moving their zero point.
struct Cell {
  uint64_t* word;
  uint64_t zero;

  __device__ __forceinline__ uint64_t read() const { return load(word, cuda::memory_order_acquire) - zero; }
};

// What a put carries: a range of a window, a value, or nothing but its signal.
struct Bytes {
  ncclWindow_t window;
  size_t offset, size;
};
template <typename T>
struct Value {
  T bits;
};

template <typename T>
__device__ __forceinline__ auto value_of(T value) {
  static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8,
                "a put-value moves 1, 2, 4 or 8 bytes");
  using cuda::std::conditional_t;
  using Narrow = conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  Value<conditional_t<sizeof(T) == 8, uint64_t, conditional_t<sizeof(T) == 4, uint32_t, Narrow>>> out;
  memcpy(&out.bits, &value, sizeof(T));
  return out;
}

struct Backend {
  ncclGin const& gin;
  Patience patience;

  static constexpr cuda::thread_scope kRequired = cuda::thread_scope_device;
  static constexpr cuda::thread_scope kGiven = cuda::thread_scope_thread;

#if NCCL_RS_LAYOUT_2_28
  __device__ __forceinline__ int stride() const { return 1; }

  __device__ __forceinline__ ncclGinWindow_t handle(ncclWindow_t window) const {
    return nccl::utility::loadConst(&window->ginWins[gin.contextId]);
  }

  __device__ __forceinline__ Cell signal(uint32_t id) const {
    return {ncclGinCall<ncclGinApi_GetSignalPtr>(gin._makeCtx(), gin.comm.ginSignalBase + id), 0};
  }

  __device__ __forceinline__ Cell counter(uint32_t id) const {
    return {ncclGinCall<ncclGinApi_GetCounterPtr>(gin._makeCtx(), gin.comm.ginCounterBase + id), 0};
  }

  // Calls `post` with a remote action spelled as this NCCL's backends take it.
  template <typename Remote, typename Post>
  __device__ __forceinline__ void with_signal(Remote remote, Post post) const {
    post(ncclGin_isSignal(remote), ncclGin_getSignalId(gin, remote), ncclGin_getSignalOp(remote),
         ncclGin_getSignalOpArg(remote));
  }
#else
  __device__ __forceinline__ int stride() const { return gin.comm.ginConnectionStride; }

  __device__ __forceinline__ ncclGinWindow_t handle(ncclWindow_t window) const {
    return nccl::gin::internal::getGinWindow(window, gin.comm.backendIndex, gin.connectionId);
  }

  __device__ __forceinline__ Cell signal(uint32_t id) const {
    auto cell = ncclGinCall<ncclGinApi_GetSignalPtr>(gin._makeCtx(), id);
    return {cell.ptr, cell.offset};
  }

  __device__ __forceinline__ Cell counter(uint32_t id) const {
    auto cell = ncclGinCall<ncclGinApi_GetCounterPtr>(gin._makeCtx(), id);
    return {cell.ptr, cell.offset};
  }

  template <typename Remote, typename Post>
  __device__ __forceinline__ void with_signal(Remote remote, Post post) const {
    ncclGinSignalDescriptor descriptor = ncclGin_getSignalDescriptor(gin, remote);
    descriptor.isStrong = true;  // As on 2.28, a signal vouches for the puts before it.
    post(descriptor, ncclGin_getSignalOp(remote), ncclGin_getSignalOpArg(remote));
  }
#endif

  __device__ __forceinline__ bool is(ncclNetDeviceType backend) const { return gin._ginBackend == backend; }

  // `peer` is a world rank.
  template <typename Payload, typename Remote, typename Local>
  __device__ __forceinline__ bool put(int peer, ncclSymPtr<char> to, Payload payload, Remote remote,
                                      Local local) const {
    int slot = stride() == 1 ? peer : peer / stride();
#if NCCL_GIN_PROXY_ENABLE
    if (is(NCCL_NET_DEVICE_GIN_PROXY)) {
      bool posted = true;
      send<OnProxy>(Poster{patience, peer, &posted}, slot, to, payload, remote, local);
      return posted;
    }
#endif
#if NCCL_GIN_GDAKI_ENABLE
    if (is(NCCL_NET_DEVICE_GIN_GDAKI) &&
        !gdaki_wait_for_room(patience, gin._makeCtx(), slot, peer, ncclGin_isCounter(local))) {
      return false;
    }
#endif
    send<OnAny>(Thread(), slot, to, payload, remote, local);
    return true;
  }

  // The number of ranks that this context is connected to.
  __device__ __forceinline__ int slots() const { return gin._makeCtx().nRanks; }

  // Waits until the sources of the puts so far to one of those ranks have been read.
  __device__ __forceinline__ bool flush(int slot) const {
    Report report{Fault::FlushWait, 0, slot * stride() + gin.comm.rank % stride()};
#if NCCL_RS_LAYOUT_2_28
    using nccl::utility::loadConst;
#if NCCL_GIN_GDAKI_ENABLE
    if (is(NCCL_NET_DEVICE_GIN_GDAKI)) {
      return gdaki_drain(patience, loadConst(&gdaki_context(gin._makeCtx())->gdqp) + slot, 0, report);
    }
#endif
#if NCCL_GIN_PROXY_ENABLE
    auto* proxy = static_cast<ncclGinProxyGpuCtx_t*>(gin._ginHandle);
    uint32_t made = load(loadConst(&proxy->pis) + slot, cuda::memory_order_relaxed);
    uint32_t* consumed = loadConst(&proxy->cis) + slot;
    return patience.wait([&] { return reached<32>(load(consumed, cuda::memory_order_acquire), made); },
                         [&] { return report; });
#else
    return true;
#endif
#else
    constexpr uint64_t kCyclesPerPoll = 1 << 18;
    ncclGinRequest_t request;
    gin.flushAsync(ncclTeamWorld(gin.comm), report.place, &request);
    auto done = [&] {
      return gin.wait(request, Thread(), ncclGin_None(), cuda::memory_order_acquire, kCyclesPerPoll) == ncclSuccess;
    };
    return patience.wait<1, 1>(done, [&] { return report; });
#endif
  }

 private:
  template <template <ncclNetDeviceType> typename Api>
  struct OnProxy {
    template <typename... Args>
    static __device__ __forceinline__ void call(Args... args) {
      Api<NCCL_NET_DEVICE_GIN_PROXY>::call(args...);
    }
  };

  template <template <ncclNetDeviceType> typename Api>
  struct OnAny {
    template <typename... Args>
    static __device__ __forceinline__ void call(Args... args) {
      ncclGinCall<Api>(args...);
    }
  };

  __device__ __forceinline__ size_t address(ncclWindow_t window, size_t offset) const {
    return size_t(nccl::utility::loadConst(&window->ginOffset4K)) * 4096 + offset;
  }

  template <template <template <ncclNetDeviceType> typename> typename On, typename Sender, typename Remote,
            typename Local>
  __device__ __forceinline__ void send(Sender sender, int slot, ncclSymPtr<char> to, Bytes from, Remote remote,
                                       Local local) const {
    with_signal(remote, [&](auto... signal) {
      On<ncclGinApi_Put>::call(gin._makeCtx(), sender, slot, true, handle(to.window),
                               address(to.window, to.offset), handle(from.window),
                               address(from.window, from.offset), from.size, signal..., ncclGin_isCounter(local),
                               ncclGin_getCounterId(gin, local), false, nullptr, kRequired, kGiven);
    });
  }

  template <template <template <ncclNetDeviceType> typename> typename On, typename Sender, typename Remote>
  __device__ __forceinline__ void send(Sender sender, int slot, ncclSymPtr<char>, ncclGin_None, Remote remote,
                                       ncclGin_None) const {
    with_signal(remote, [&](auto... signal) {
      On<ncclGinApi_Put>::call(gin._makeCtx(), sender, slot, false, nullptr, size_t(0), nullptr, size_t(0),
                               size_t(0), signal..., false, 0u, false, nullptr, kRequired, kGiven);
    });
  }

  template <template <template <ncclNetDeviceType> typename> typename On, typename Sender, typename T,
            typename Remote>
  __device__ __forceinline__ void send(Sender sender, int slot, ncclSymPtr<char> to, Value<T> value, Remote remote,
                                       ncclGin_None none) const {
#if NCCL_RS_LAYOUT_2_28 && NCCL_GIN_PROXY_ENABLE
    if constexpr (cuda::std::is_same_v<Sender, Poster>) {
      // This NCCL's proxy crashes on an inline value, so it goes as a put from the staging area,
      // which ends where the signal shadows begin.
      ncclDevComm const& comm = gin.comm;
      sender.staging =
          comm.ginSignalShadows - size_t(kStagingSlots) * (1 + gin.contextId * comm.nRanks + slot);
      sender.value = value.bits;
      size_t offset = reinterpret_cast<char*>(sender.staging) -
                      static_cast<char*>(ncclGetResourceBufferLocalPointer(comm, 0));
      send<On>(sender, slot, to, Bytes{comm.resourceWindow, offset, sizeof(T)}, remote, none);
    } else
#endif
      with_signal(remote, [&](auto... signal) {
        On<ncclGinApi_PutValue>::call(gin._makeCtx(), sender, slot, handle(to.window),
                                      address(to.window, to.offset), value.bits, signal..., false, nullptr,
                                      kRequired, kGiven);
      });
  }
};

}  // namespace nccl_rs::detail
