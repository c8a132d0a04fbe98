// Every kind of parameter, and every way of naming a kernel.
#include <cuda_bf16.h>
#include <nccl_rs.cuh>

enum class Mode : short { Plain, Negated = -3 };
struct Base {
  int count;
};
struct alignas(16) Options : Base {
  float4 scale;
  int table[2][3];
  Mode mode;
  bool last;
};
struct __attribute__((packed)) Packed {
  char tag;
  double weight;
};
struct Bundle {
  int first;
  ncclDevComm comm;
  ncclWindow_t window;
  const double* inputs[2];
};

extern "C" __global__ void by_value(Options options, Packed packed, size_t type, __nv_bfloat16, const __grid_constant__ Base base) {}

__global__ void bundled(Bundle bundle, ncclSymPtr<const double> source) {
  static_cast<double*>(ncclGetLocalPointer(bundle.window, 0))[0] = *source.localPtr();
}

struct Huge {
  int words[2000];
};
__global__ void ignores(int before, nccl_rs::DevComm unused, Huge huge, int* after) { *after = huge.words[before]; }

__device__ __noinline__ void meet(ncclDevComm const& comm) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_relaxed);
}

template <typename T, int N>
__global__ void scale(nccl_rs::Span<const T> in, nccl_rs::Slice<T> out, ncclDevComm comm) {
  meet(comm);
}
NCCL_RS_INSTANTIATE(scale<float, 4>);
NCCL_RS_INSTANTIATE(scale<float4, -1>);

namespace left {
__global__ void twin(int) {}
}
namespace right {
__global__ void twin(int) {}
}
