#include <nccl_rs.cuh>

using namespace nccl_rs;

// Each rank sums its share of the elements over the LSA team, and writes the sums to all of it.
__global__ void lsa_all_reduce(DevComm comm, Span<const float> send, Span<float> recv) {
  ncclTeam team = comm.lsa();
  LsaBarrier barrier(Block(), comm, comm.has_multimem() ? Reach::Multimem : Reach::Unicast);
  if (!barrier.sync()) return;

  size_t first = (size_t(team.rank) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  size_t step = size_t(team.nRanks) * gridDim.x * blockDim.x;
  size_t count = min(send.size(), recv.size());
  if (comm.has_multimem()) {
#if __CUDA_ARCH__ >= 900
    // The switch does the adding and the copying.
    Slice<const float> all_sends = send.multimem(comm.multimem());
    Slice<float> all_recvs = recv.multimem(comm.multimem());
    for (size_t i = first; i < count; i += step) {
      float sum;
      asm volatile("multimem.ld_reduce.relaxed.sys.add.f32 %0, [%1];" : "=f"(sum) : "l"(all_sends.data() + i) : "memory");
      asm volatile("multimem.st.relaxed.sys.f32 [%0], %1;" ::"l"(all_recvs.data() + i), "f"(sum) : "memory");
    }
#endif
  } else {
    for (size_t i = first; i < count; i += step) {
      float sum = 0;
      for (int peer = 0; peer < send.lsa_size(); peer++) sum += send.lsa(peer)[i];
      for (int peer = 0; peer < recv.lsa_size(); peer++) recv.lsa(peer)[i] = sum;
    }
  }
  barrier.sync();
}
