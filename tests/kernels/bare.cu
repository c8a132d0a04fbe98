// Kernels as they are written for NCCL alone, with none of our helpers.
#include <nccl_device.h>

struct Tuning {
  char tag;
  alignas(16) double weights[2];
  bool negate;
};

struct Job {
  int count;
  ncclDevComm comm;
  ncclWindow_t window;
};

// Sends a value worked out from every argument to the next rank, then a put after it.
extern "C" __global__ void unchanged(Tuning tuning, Job job, const double* bias, ncclSymPtr<const double> source) {
  ncclTeam world = ncclTeamWorld(job.comm);
  int next = (world.rank + 1) % world.nRanks;
  ncclGin gin(job.comm, 0);
  ncclBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), ncclTeamTagWorld(), gin, blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_relaxed, ncclGinFenceLevel::Relaxed);

  double value = (tuning.negate ? -1 : 1) * (tuning.tag + tuning.weights[1] + *bias);
  gin.putValue(world, next, job.window, 0, value, ncclGin_None(), ncclCoopCta());
  gin.put(world, next, job.window, sizeof(double), source.window, source.offset, job.count * sizeof(double),
          ncclGin_SignalInc{0}, ncclGin_None(), ncclCoopCta());
  gin.waitSignal(ncclCoopCta(), 0, 1);
  gin.flush(ncclCoopCta());
}
