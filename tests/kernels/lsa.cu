// Kernels for the tests of loads and stores between ranks.
#include <nccl_rs.cuh>

using namespace nccl_rs;

// Stores to every rank of the team, one rank being slow each round, then counts what the barrier has
// not made visible.
__global__ void ordered(DevComm comm, bool whole_world, uint32_t rounds, Resource inbox, Slice<uint32_t> stale) {
  ncclTeam team = comm.lsa();
  LsaBarrier lsa(Block(), comm);
  WorldBarrier world(Block(), comm, Gin(comm));
  auto sync = [&] { return whole_world ? world.sync() : lsa.sync(); };
  Span<uint32_t> row = comm.buffer<uint32_t>(inbox).sub(blockIdx.x * team.nRanks, team.nRanks);
  for (uint32_t round = 1; round <= rounds && sync(); round++) {
    int peer = threadIdx.x;
    if (round % team.nRanks == team.rank) __nanosleep(5000);
    if (peer < team.nRanks) row.peer(team, peer)[team.rank] = round;
    if (sync() && peer < team.nRanks && row[peer] != round) atomicAdd(&stale[0], 1);
  }
}

__global__ void gather_ranks(DevComm comm, ncclTeam team, ncclLLA2AHandle handle, Slice<uint64_t> ranks) {
  ncclLLA2ASession<Block> session(Block(), comm, team, handle, 0, team.nRanks);
  if (threadIdx.x < team.nRanks) {
    session.send(threadIdx.x, team.rank, uint64_t(100 + team.rank));
    receive(comm, session, threadIdx.x, &ranks[threadIdx.x]);
  }
  session.endEpoch(Block());
}

__global__ void meet(DevComm comm, bool attend) {
  if (attend) LsaBarrier(Block(), comm).sync();
}

// Lets the next kernel start early, and only then writes, so a collective that does not wait for
// this kernel's end reads stale input.
__global__ void fill_late(Slice<float> data, float value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (Timer timer; timer.elapsed_ns() < 200'000;) {
  }
  for (size_t i = threadIdx.x; i < data.size(); i += blockDim.x) data[i] = value;
}

// Reverses `data` through dynamic shared memory.
__global__ void reverse(Slice<uint32_t> data) {
  extern __shared__ uint32_t staged[];
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  size_t count = min(data.size(), size_t(bytes / sizeof(uint32_t)));
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) data[i] = staged[count - 1 - i];
}
