// A bounded receive for NCCL's low-latency all-to-all, whose sends never wait.
#pragma once

#include "comm.cuh"

namespace nccl_rs {

// As `session.recv<T>(slot)`, on this thread, but within the deadline.
template <typename Group, typename T>
__device__ __forceinline__ bool receive(DevComm const& comm, ncclLLA2ASession<Group>& session, int slot, T* out) {
  // Each 16-byte line holds two words of data, each followed by the epoch that it belongs to.
  constexpr int kLines = (sizeof(T) + 7) / 8;
  auto fits = [&](uint64_t wanted, uint64_t found) {
    return comm.extras.patience.reporter.check(wanted <= found, {detail::Fault::SpanBounds, 0, 0, wanted, found});
  };
  uint64_t pitch = uint32_t(session.pitch);
  if (!fits(uint32_t(slot) + uint64_t(1), pitch) || !fits(kLines * pitch, session.handle.nSlots)) return false;
  uint4* lines = static_cast<uint4*>(ncclGetResourceBufferLocalPointer(comm.nccl, session.handle.bufHandle)) +
                 session.slotsOffset + slot;
  uint32_t words[2 * kLines];
  auto arrived = [&] {
    bool all = true;
#pragma unroll
    for (int i = 0; i < kLines; i++) {
      uint32_t first, second;
      asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[2 * i]), "=r"(first), "=r"(words[2 * i + 1]), "=r"(second)
                   : "l"(lines + i * session.pitch)
                   : "memory");
      all &= first == session.epoch && second == session.epoch;
    }
    return all;
  };
  bool ok = comm.extras.patience.wait(arrived, [&] { return detail::Report{detail::Fault::SlotWait, uint32_t(slot)}; });
  if (ok) memcpy(out, words, sizeof(T));
  return ok;
}

}  // namespace nccl_rs
