// Kernels for the tests of GIN. Each rank sends to the next, unless a kernel says otherwise.
#include <nccl_rs.cuh>

using namespace nccl_rs;

__device__ int next(DevComm const& comm) { return (comm.rank() + 1) % comm.size(); }

// Every thread sends one element by value, so that they contend for the queue and overrun it.
template <typename T>
__global__ void values(DevComm comm, Slice<const T> send, Span<T> recv) {
  Gin gin(comm, blockIdx.x);
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;
  size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  gin.put_value(Thread(), next(comm), recv.from(i), send[i], SignalAdd{blockIdx.x, 3});
  gin.wait_signal(Block(), blockIdx.x, 3 * blockDim.x);
  gin.flush(Block());
}
NCCL_RS_INSTANTIATE(values<uint8_t>);
NCCL_RS_INSTANTIATE(values<float>);
NCCL_RS_INSTANTIATE(values<double>);

// Sends element i as a put of its own, and spoils it as soon as the counter allows. Each kind of
// group takes a turn.
__global__ void counted(DevComm comm, Span<uint32_t> send, Span<uint32_t> recv, Slice<uint64_t> counts) {
  Gin gin(comm, 1);
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;
  auto turn = [&](auto group, bool member, uint32_t i) {
    if (member && gin.put(group, next(comm), recv.from(i), send.sub(i, 1), SignalInc{0}, CounterInc{0}) &&
        gin.wait_counter(group, 0, i + 1) && group.thread_rank() == 0) {
      send[i] = 0;
    }
    __syncthreads();
  };
  turn(Thread(), threadIdx.x == 5, 0);
  turn(ncclCoopTile<4>(), threadIdx.x / 4 == 1, 1);
  turn(ncclCoopLanes(0b10110), threadIdx.x == 1 || threadIdx.x == 2 || threadIdx.x == 4, 2);
  turn(Warp(), threadIdx.x / 32 == 1, 3);
  turn(ncclCoopWarpSpan(1, 2, 0), threadIdx.x >= 32 && threadIdx.x < 96, 4);
  turn(Block(), true, 5);
  if (gin.wait_signal(Block(), 0, 6) && gin.flush(Block()) && threadIdx.x == 0) {
    counts[0] = gin.read_signal(0);
    counts[1] = gin.read_counter(0);
    gin.reset_signal(0);
    gin.reset_counter(0);
    counts[2] = gin.read_signal(0);
    counts[3] = gin.read_counter(0);
  }
}

enum class Meeting { Rail, World };

// Puts with no signal to every rank, then counts what the barrier has not made visible.
__global__ void fenced(DevComm comm, Meeting meeting, uint32_t rounds, Span<uint32_t> inbox, Slice<uint32_t> stale) {
  Gin gin(comm, blockIdx.x);
  RailBarrier rail(Block(), comm, gin);
  WorldBarrier world(Block(), comm, gin);
  auto sync = [&](Fence fence) { return meeting == Meeting::Rail ? rail.sync(fence) : world.sync(fence); };
  Span<uint32_t> row = inbox.sub(blockIdx.x * comm.size(), comm.size());
  for (uint32_t round = 1; round <= rounds && sync(Fence::Relaxed); round++) {
    int peer = threadIdx.x;
    if (peer < comm.size()) gin.put_value(Thread(), peer, row.from(comm.rank()), round);
    if (sync(Fence::Put) && peer < comm.size() && row[peer] != round) atomicAdd(&stale[0], 1);
  }
  gin.flush(Block());
}

// Leaves its put to be flushed by `finish`.
__global__ void start(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv) {
  Gin gin(comm);
  WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed) &&
      gin.put(Block(), next(comm), recv, send, SignalInc{0}, CounterInc{0});
}

__global__ void finish(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv) {
  Gin gin(comm);
  gin.flush(Block()) && gin.wait_signal(Block(), 0, 1);
}

__global__ void peek(DevComm comm, Slice<uint64_t> counts) {
  counts[0] = Gin(comm).read_signal(0);
  counts[1] = Gin(comm).read_counter(0);
}

enum class Mistake { Unsignalled, LongPut, LongRange, LongIndex, NoSuchSignal, NoSuchRank, Requested };

__global__ void blunder(DevComm comm, Mistake mistake, Span<uint32_t> data) {
  Gin gin(comm);
  switch (mistake) {
    case Mistake::Unsignalled: gin.wait_signal(Block(), 0, 7); break;
    case Mistake::LongPut: gin.put(Block(), next(comm), data.from(1), data); break;
    case Mistake::LongRange: gin.put(Block(), next(comm), data.sub(1, data.size()), data); break;
    case Mistake::LongIndex: data[data.size()] = 1; break;
    case Mistake::NoSuchSignal: gin.signal(Block(), next(comm), SignalInc{9}); break;
    case Mistake::NoSuchRank: gin.put(Block(), comm.size(), data, data); break;
    case Mistake::Requested: comm.fail(42); break;
  }
}

// Keeps the queue to the next rank full until something stops it.
__global__ __launch_bounds__(1024) void flood(DevComm comm, Span<const uint32_t> send, Span<uint32_t> recv) {
  Gin gin(comm);
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;
  for (uint64_t round = 1; gin.put(Thread(), next(comm), recv, send, SignalInc{0}); round++) {
    if (!gin.wait_signal(Thread(), 0, round * blockDim.x)) break;
  }
  gin.flush(Block());
}

// Rank 0 loses its data to a mistake and goes on to signal, or to a barrier, all the same.
__global__ void careless(DevComm comm, bool by_signal, Span<uint32_t> data) {
  Gin gin(comm);
  if (comm.rank() == 0) data[data.size()] = 1;
  if (by_signal) {
    gin.signal(Block(), next(comm), SignalInc{0}) && gin.wait_signal(Block(), 0, 1);
    gin.flush(Block());
  } else {
    LsaBarrier(Block(), comm).sync();
  }
}
