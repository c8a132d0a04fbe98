#include <nccl_rs.cuh>

using namespace nccl_rs;

// Ranks pair up. The even one makes `puts` puts of `words` each, going round the windows' slots;
// the odd one returns the last. A rank with no partner puts to itself.
template <typename Group>
__global__ void ping_pong(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv, size_t words,
                          uint32_t puts, Slice<uint64_t> elapsed_ns) {
  Group group;
  Gin gin(comm);
  int peer = min(comm.rank() ^ 1, comm.size() - 1);
  size_t slots = max(send.size() / max(words, size_t(1)), size_t(1));
  size_t last = (puts - 1) % slots * words;

  // Nothing is sent before the handshake, so this is the count that earlier launches left.
  uint64_t before = gin.read_signal(0);
  if (!WorldBarrier(group, comm, gin).sync(Fence::Relaxed)) return;

  Timer timer;
  if (comm.rank() % 2 == 0) {
    for (uint32_t i = 0; i + 1 < puts; i++) {
      size_t slot = i % slots * words;
      if (!gin.put(group, peer, recv.from(slot), send.sub(slot, words))) return;
    }
    gin.put(group, peer, recv.from(last), send.sub(last, words), SignalInc{0}) &&
        gin.wait_signal(group, 0, before + 1);
  } else {
    gin.wait_signal(group, 0, before + 1) && gin.put(group, peer, recv, recv.sub(last, words), SignalInc{0});
  }
  if (group.thread_rank() == 0) elapsed_ns[0] = timer.elapsed_ns();
  gin.flush(group);
}

NCCL_RS_INSTANTIATE(ping_pong<Thread>);
NCCL_RS_INSTANTIATE(ping_pong<Warp>);
NCCL_RS_INSTANTIATE(ping_pong<Block>);
