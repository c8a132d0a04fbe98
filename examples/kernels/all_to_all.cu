#include <nccl_rs.cuh>

using namespace nccl_rs;

// Each block moves one stripe of every chunk, on a context and with a signal of its own.
struct Stripe {
  size_t chunk, start, count;

  __device__ Stripe(DevComm const& comm, size_t total) : chunk(total / comm.size()) {
    start = chunk * blockIdx.x / gridDim.x;
    count = chunk * (blockIdx.x + 1) / gridDim.x - start;
  }

  template <typename Memory>
  __device__ Memory of(Memory memory, int rank) const {
    return memory.sub(rank * chunk + start, count);
  }
};

__global__ __launch_bounds__(512) void gin_all_to_all(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv) {
  Stripe stripe(comm, send.size());
  Gin gin(comm, blockIdx.x);
  uint64_t before = gin.read_signal(blockIdx.x);
  // After this, every peer has finished its earlier work on `recv`.
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;

  for (int peer = threadIdx.x; peer < comm.size(); peer += blockDim.x) {
    gin.put(Thread(), peer, stripe.of(recv, comm.rank()), stripe.of(send, peer), SignalInc{blockIdx.x});
  }
  gin.wait_signal(Block(), blockIdx.x, before + comm.size());
  gin.flush(Block());
}

// Stores to the ranks of this node, and puts to the others.
__global__ __launch_bounds__(512) void hybrid_all_to_all(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv) {
  Stripe stripe(comm, send.size());
  ncclTeam node = comm.lsa();
  int remote_ranks = comm.size() - node.nRanks;
  Gin gin(comm, blockIdx.x);
  uint64_t before = remote_ranks ? gin.read_signal(blockIdx.x) : 0;
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;

  Span<uint32_t> mine = stripe.of(recv, comm.rank());
  for (int i = threadIdx.x; i < remote_ranks; i += blockDim.x) {
    int peer = ncclTeamRankInDifference(comm.world(), node, i);
    gin.put(Thread(), peer, mine, stripe.of(send, peer), SignalInc{blockIdx.x});
  }
  for (int neighbour = 0; neighbour < node.nRanks; neighbour++) {
    Slice<const uint32_t> from = stripe.of(send, comm.world_rank(node, neighbour));
    Slice<uint32_t> to = mine.lsa(neighbour);
    for (size_t i = threadIdx.x; i < from.size(); i += blockDim.x) to[i] = from[i];
  }

  LsaBarrier(Block(), comm).sync();
  if (remote_ranks) {
    gin.wait_signal(Block(), blockIdx.x, before + remote_ranks);
    gin.flush(Block());
  }
}
