// Uses every helper with every kind of group, so that all of them are compiled for each NCCL.
#include <nccl_rs.cuh>

using namespace nccl_rs;

template <typename Group>
__device__ bool exercise(Group group, DevComm const& comm, Span<const float> from, Span<float> to) {
  Gin gin(comm, blockIdx.x);
  return gin.put(group, 0, to.from(1), from.sub(0, 2), SignalAdd{0, 2}, CounterInc{0}) &&
         gin.put_value(group, 0, to, 1.5f, SignalInc{1}) && gin.signal(group, 0, SignalInc{1}) &&
         gin.wait_signal(group, 0, 2) && gin.wait_counter(group, 0, 1) && gin.flush(group);
}

__global__ void groups(DevComm comm, Span<const float> from, Span<float> to) {
  exercise(Thread(), comm, from, to) && exercise(ncclCoopTile<8>(), comm, from, to) &&
      exercise(ncclCoopLanes(), comm, from, to) && exercise(ncclCoopWarpSpan(0, 2, 0), comm, from, to) &&
      exercise(Block(), comm, from, to);
}

__global__ void barriers(DevComm comm, Resource scratch, ncclLLA2AHandle handle, Slice<uint64_t> out) {
  Timer timer;
  Gin gin(comm);
  LsaBarrier(Block(), comm, Reach::Multimem).sync();
  RailBarrier(Warp(), comm, gin, 0).sync(Fence::Relaxed);
  WorldBarrier(Block(), comm, gin).sync();
  Span<uint64_t> words = comm.buffer<uint64_t>(scratch);
  comm.wait_until([&] { return *static_cast<volatile uint64_t*>(&words.peer(comm.world(), 0)[0]) != 0; });
  ncclLLA2ASession<Block> session(Block(), comm, comm.lsa(), handle, 0, 1);
  if (!receive(comm, session, 0, &out[1])) comm.fail(1);
  gin.reset_signal(0);
  gin.reset_counter(0);
  out[0] = timer.elapsed_ns() + gin.read_signal(0) + gin.read_counter(0) +
           words.as<uint4>().multimem(comm.multimem()).size();
}

// NCCL's own calls that we mend.
template <typename Group>
__global__ void bare(ncclDevComm comm, ncclSymPtr<int> data) {
  ncclGin gin(comm, 0);
  gin.put(ncclTeamWorld(comm), 0, data, data, 1, ncclGin_None(), ncclGin_None(), Group());
  gin.putValue(ncclTeamWorld(comm), 0, data, 1, ncclGin_SignalInc{0}, Group());
}
NCCL_RS_INSTANTIATE(bare<Warp>);
NCCL_RS_INSTANTIATE(bare<Block>);
