// The second half of the `fused` suite's baseline: residual += sum; out = rms_norm(residual) * weight.
//
// A block takes a row and each thread 16 bytes of it, so all loads are in flight at once, the row
// stays in registers, and the block synchronises once.
#include <cuda_bf16.h>

constexpr int kPairs = 4;
constexpr int kWarp = 32;

struct alignas(16) Pack {
  __nv_bfloat162 pairs[kPairs];
};

__device__ __forceinline__ Pack load(const uint4* from) {
  uint4 bits = *from;
  return reinterpret_cast<Pack&>(bits);
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// The block has whole warps, and a thread for each 8 elements of a row.
extern "C" __global__ void __launch_bounds__(1024)
    add_rms_norm(const uint4* __restrict__ sum, uint4* __restrict__ residual, const uint4* __restrict__ weight,
                 uint4* __restrict__ out, float epsilon) {
  __shared__ float of_warps[kWarp];
  unsigned at = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % kWarp;
  Pack added = load(sum + at), row = load(residual + at), weights = load(weight + threadIdx.x);

  float2 values[kPairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPairs; i++) {
    row.pairs[i] = __hadd2(row.pairs[i], added.pairs[i]);
    values[i] = __bfloat1622float2(row.pairs[i]);
    squares += values[i].x * values[i].x + values[i].y * values[i].y;
  }
  residual[at] = reinterpret_cast<uint4&>(row);

  squares = warp_sum(squares);
  if (lane == 0) of_warps[threadIdx.x / kWarp] = squares;
  __syncthreads();
  squares = warp_sum(lane < blockDim.x / kWarp ? of_warps[lane] : 0);
  float scale = rsqrtf(__fdividef(squares, blockDim.x * 2 * kPairs) + epsilon);

#pragma unroll
  for (int i = 0; i < kPairs; i++) {
    float2 factors = __bfloat1622float2(weights.pairs[i]);
    row.pairs[i] = __floats2bfloat162_rn(values[i].x * scale * factors.x, values[i].y * scale * factors.y);
  }
  out[at] = reinterpret_cast<uint4&>(row);
}
