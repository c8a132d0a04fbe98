// The kernels of `nccl-fast-check stress`, which make data and judge results where they lie.
//
// They share no code with the kernels under test. Data is a function of the rank, the arena, the
// position and a seed, so any rank can work out what any other sent.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <nccl_rs.cuh>

using namespace nccl_rs;

// The words of `state`.
enum { Seed, Wrong, Checked };

// `Expectation` in `plan.rs` lists the same. Positions count pairs of bytes.
enum Kind : uint32_t { Sum, Average, Gather, Residual, Norm };
struct Expectation {
  uint32_t kind, dtype, len, part, from_arena, from, to_arena, to, residual;
};
constexpr uint32_t F16 = 6, F32 = 7, ResidualArena = 2, GuardLen = 4;
constexpr float Epsilon = 1e-5f;

__device__ uint32_t hash(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

struct Data {
  uint32_t seed, dtype;

  // Any one or two of these are a modest number in each of the types.
  __device__ uint32_t pair(uint32_t rank, uint32_t arena, uint32_t at) const {
    return 0x3800 | (hash(at + hash(seed * 4096 + arena * 8 + rank)) & 0x87ff);
  }

  __device__ uint32_t width() const { return dtype == F32 ? 2 : 1; }

  __device__ uint32_t bits(uint32_t rank, uint32_t arena, uint32_t start, uint32_t i) const {
    uint32_t at = start + i * width();
    return pair(rank, arena, at) | (dtype == F32 ? pair(rank, arena, at + 1) << 16 : 0);
  }

  __device__ float value(uint32_t bits) const {
    return dtype == F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(dtype == F32 ? bits : bits << 16);
  }

  __device__ uint32_t round(float value) const {
    if (dtype == F32) return __float_as_uint(value);
    return dtype == F16 ? __half_as_ushort(__float2half_rn(value)) : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

__global__ void next_seed(Slice<uint64_t> state) { state[Seed] += 1; }

// Usually a few microseconds, and now and then a few hundred.
__global__ void delay(DevComm comm, Slice<const uint64_t> state, uint32_t salt) {
  uint32_t random = hash(salt + hash(state[Seed] * 8 + comm.rank()));
  uint64_t nanoseconds = (random >> 8) % (random % 128 == 0 ? 300000 : 12000);
  for (Timer timer; timer.elapsed_ns() < nanoseconds;) continue;
}

__global__ void fill(DevComm comm, Slice<const uint64_t> state, uint32_t arena, Slice<char> bytes) {
  Data data{uint32_t(state[Seed])};
  Slice<uint16_t> pairs = bytes.as<uint16_t>();
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < pairs.size(); at += gridDim.x * blockDim.x) {
    pairs[at] = data.pair(comm.rank(), arena, at);
  }
}

// Each row of blocks judges one expectation, if that concerns this arena.
__global__ void judge(DevComm comm, Slice<uint64_t> state, Slice<const Expectation> expectations, uint32_t arena,
                      Slice<const char> bytes) {
  Expectation expected = expectations[blockIdx.y];
  if (expected.to_arena != arena) return;
  Data data{uint32_t(state[Seed]), expected.dtype};
  Slice<const uint16_t> pairs = bytes.as<const uint16_t>();
  auto actual = [&](uint32_t i) {
    uint32_t at = expected.to + i * data.width();
    return pairs[at] | (data.width() == 2 ? uint32_t(pairs[at + 1]) << 16 : 0);
  };
  auto sum = [&](uint32_t i) {
    float total = data.value(data.bits(0, expected.from_arena, expected.from, i));
    for (int rank = 1; rank < comm.size(); rank++) total += data.value(data.bits(rank, expected.from_arena, expected.from, i));
    return data.round(expected.kind == Average ? total * (1.0f / comm.size()) : total);
  };
  auto residual = [&](uint32_t i) {
    return data.round(data.value(sum(i)) + data.value(data.bits(comm.rank(), ResidualArena, expected.residual, i)));
  };

  uint32_t wrong = 0, thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  if (expected.kind == Norm) {
    __shared__ float squares;
    for (uint32_t row = blockIdx.x * expected.part; row < expected.len; row += gridDim.x * expected.part) {
      __syncthreads();
      if (threadIdx.x == 0) squares = 0;
      __syncthreads();
      float own = 0;
      for (uint32_t i = threadIdx.x; i < expected.part; i += blockDim.x) {
        float value = data.value(residual(row + i));
        own += value * value;
      }
      if (own != 0) atomicAdd(&squares, own);
      __syncthreads();
      // One unit in the last place, and a little for f16's subnormal numbers.
      float tolerance = expected.dtype == F32 ? 2e-5f : expected.dtype == F16 ? 1.0f / 1024 : 1.0f / 128;
      for (uint32_t i = threadIdx.x; i < expected.part; i += blockDim.x) {
        float weight = data.value(data.bits(comm.rank(), 0, 0, i));
        float exact = data.value(residual(row + i)) / sqrtf(squares / expected.part + Epsilon) * weight;
        wrong += !(fabsf(data.value(actual(row + i)) - exact) <= tolerance * fabsf(exact) + 1e-7f);
      }
    }
  } else {
    for (uint32_t i = thread; i < expected.len; i += threads) {
      uint32_t right = expected.kind == Gather ? data.bits(i / expected.part, expected.from_arena, expected.from, i % expected.part)
                       : expected.kind == Residual ? residual(i)
                                                   : sum(i);
      wrong += actual(i) != right;
    }
  }
  // What lies on either side must be as it was.
  uint32_t beside = thread < GuardLen ? expected.to - 1 - thread : expected.to + expected.len * data.width() + thread - GuardLen;
  if (thread < 2 * GuardLen && beside < pairs.size()) wrong += pairs[beside] != data.pair(comm.rank(), arena, beside);

  auto counter = [&](int which) { return reinterpret_cast<unsigned long long*>(&state[which]); };
  if (wrong != 0) atomicAdd(counter(Wrong), wrong);
  if (thread == 0) atomicAdd(counter(Checked), expected.len);
}
