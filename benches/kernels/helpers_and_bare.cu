// Pairs of kernels that do the same, one on our helpers and one on NCCL's bare device API. Each
// times itself on the GPU.
#include <nccl_rs.cuh>

using namespace nccl_rs;

__global__ void empty(DevComm comm, Span<const float> send, Span<float> recv) {
  if (comm.size() < 0) recv[0] = send[0];
}

__global__ void puts_on_helpers(DevComm comm, Span<const float> send, Span<float> recv, uint32_t rounds,
                                uint32_t burst, Slice<uint64_t> elapsed_ns) {
  Gin gin(comm);
  uint64_t before = gin.read_signal(0);
  Timer timer;
  for (uint32_t round = 1; round <= rounds; round++) {
    for (uint32_t i = 1; i < burst; i++) gin.put(Block(), comm.rank(), recv, send);
    gin.put(Block(), comm.rank(), recv, send, SignalInc{0});
    if (!gin.wait_signal(Block(), 0, before + round)) return;
  }
  gin.flush(Block());
  if (threadIdx.x == 0) elapsed_ns[0] = timer.elapsed_ns();
}

__global__ void puts_bare(ncclDevComm comm, ncclSymPtr<float> send, ncclSymPtr<float> recv, size_t count,
                          uint32_t rounds, uint32_t burst, uint64_t* elapsed_ns) {
  ncclGin gin(comm, 0);
  ncclTeam world = ncclTeamWorld(comm);
  uint64_t before = gin.readSignal(0);
  Timer timer;
  for (uint32_t round = 1; round <= rounds; round++) {
    for (uint32_t i = 1; i < burst; i++) {
      gin.put(world, comm.rank, recv, send, count, ncclGin_None(), ncclGin_None(), ncclCoopCta());
    }
    gin.put(world, comm.rank, recv, send, count, ncclGin_SignalInc{0}, ncclGin_None(), ncclCoopCta());
    gin.waitSignal(ncclCoopCta(), 0, before + round);
  }
  gin.flush(ncclCoopCta());
  if (threadIdx.x == 0) elapsed_ns[0] = timer.elapsed_ns();
}

// An all-reduce in which each rank reads every peer's window between two barriers.
__global__ void sums_on_helpers(DevComm comm, Span<const float> send, Span<float> recv, uint32_t rounds,
                                Slice<uint64_t> elapsed_ns) {
  LsaBarrier barrier(Block(), comm);
  if (!barrier.sync()) return;
  Timer timer;
  for (uint32_t round = 0; round < rounds; round++) {
    if (!barrier.sync()) return;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < send.size(); i += gridDim.x * blockDim.x) {
      float sum = 0;
      for (int peer = 0; peer < send.lsa_size(); peer++) sum += send.lsa(peer)[i];
      recv[i] = sum;
    }
    if (!barrier.sync()) return;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) elapsed_ns[0] = timer.elapsed_ns();
}

__global__ void sums_bare(ncclDevComm comm, ncclSymPtr<float> send, ncclSymPtr<float> recv, size_t count,
                          uint32_t rounds, uint64_t* elapsed_ns) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  float* sums = recv.localPtr();
  Timer timer;
  for (uint32_t round = 0; round < rounds; round++) {
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
      float sum = 0;
      for (int peer = 0; peer < comm.lsaSize; peer++) sum += send.lsaPtr(peer)[i];
      sums[i] = sum;
    }
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) elapsed_ns[0] = timer.elapsed_ns();
}
