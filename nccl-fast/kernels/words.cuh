// Elements as 32-bit words: loading, storing and summing them, at any even address.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define INLINE __device__ __forceinline__

template <int N>
struct alignas(4 * N) Words {
  uint32_t word[N];
};

// The widest access that a thread can make.
using Pack = Words<4>;

// Memory of even address and size. A size of zero or less stands for none.
struct Range {
  char* at;
  int bytes;

  INLINE Range from(int offset) const { return {at + offset, bytes - offset}; }
  INLINE Range sub(int offset, int most) const { return {at + offset, min(bytes - offset, most)}; }
};

INLINE bool is_aligned(const void* address, int to = sizeof(Pack)) { return uintptr_t(address) % to == 0; }
INLINE int units_in(int bytes, int unit) { return uint32_t(bytes + unit - 1) / unit; }

// The start of `range`, with anything after its end. It has no branch, so that a thread's loads overlap.
//
// Loads here and in `bulk.cuh` may cover more than their range, but only aligned words or packs that
// it has a byte in. Those lie in the same page, and the surplus is never stored to a caller's memory.
template <int N>
INLINE Words<N> load(Range range) {
  int skew = uintptr_t(range.at) % 4, end = range.bytes > 0 ? skew + min(range.bytes, 4 * N) : 0;
  auto aligned = reinterpret_cast<const uint32_t*>(range.at - skew);
  uint32_t raw[N + 1];
#pragma unroll
  for (int i = 0; i <= N; i++) raw[i] = 4 * i < end ? aligned[i] : 0;
  Words<N> value;
#pragma unroll
  for (int i = 0; i < N; i++) value.word[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skew);
  return value;
}

// Stores as much of `value` as `range` has room for.
template <int N>
INLINE void store(Range range, Words<N> value) {
  if (range.bytes >= 4 * N && is_aligned(range.at, 4 * N)) {
    *reinterpret_cast<Words<N>*>(range.at) = value;
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * N; i++) {
    if (2 * i < range.bytes) reinterpret_cast<uint16_t*>(range.at)[i] = value.word[i / 2] >> (i % 2 * 16);
  }
}

// NCCL's numbers.
enum class DType : uint32_t { F16 = 6, F32 = 7, Bf16 = 9 };

template <typename To, typename From>
INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

struct F32 {
  static constexpr int PerWord = 1;
  static INLINE float get(uint32_t word, int) { return __uint_as_float(word); }
  static INLINE uint32_t round(const float* values) { return __float_as_uint(values[0]); }
  static INLINE uint32_t add(uint32_t a, uint32_t b) { return __float_as_uint(__fadd_rn(get(a, 0), get(b, 0))); }
};

struct F16 {
  static constexpr int PerWord = 2;
  static INLINE float get(uint32_t word, int i) { return __half2float(__ushort_as_half(word >> 16 * i)); }
  static INLINE uint32_t round(const float* values) { return bit_cast<uint32_t>(__floats2half2_rn(values[0], values[1])); }
  static INLINE uint32_t add(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hadd2(bit_cast<__half2>(a), bit_cast<__half2>(b)));
  }
};

struct Bf16 {
  static constexpr int PerWord = 2;
  static INLINE float get(uint32_t word, int i) { return __uint_as_float(i ? word & 0xffff0000 : word << 16); }
  static INLINE uint32_t round(const float* values) { return bit_cast<uint32_t>(__floats2bfloat162_rn(values[0], values[1])); }
  static INLINE uint32_t add(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 800
    return bit_cast<uint32_t>(__hadd2(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
#else
    float sums[] = {get(a, 0) + get(b, 0), get(a, 1) + get(b, 1)};
    return round(sums);
#endif
  }
};

// Only the arithmetic is compiled for each type, which keeps the build short.
template <typename Work>
INLINE auto with_type(DType dtype, Work work) {
  return dtype == DType::Bf16 ? work(Bf16()) : dtype == DType::F32 ? work(F32()) : work(F16());
}

template <typename Type, int N>
INLINE float element(Words<N> const& words, int i) {
  return Type::get(words.word[i / Type::PerWord], i % Type::PerWord);
}

// Element i is `value(i)`, rounded to the nearest.
template <typename Type, int N, typename Value>
INLINE Words<N> rounded(Value value) {
  Words<N> words;
#pragma unroll
  for (int w = 0; w < N; w++) {
    float values[Type::PerWord];
#pragma unroll
    for (int i = 0; i < Type::PerWord; i++) values[i] = value(w * Type::PerWord + i);
    words.word[w] = Type::round(values);
  }
  return words;
}

struct Arithmetic {
  DType dtype;
  float scale;

  // Adds 2 to `Most` terms in f32 and in rank order, scales, and rounds once. Every algorithm ends
  // here, so they all give the same bits.
  template <int Most, int N, typename Term>
  INLINE Words<N> sum(int ranks, Term term) const {
    return with_type(dtype, [&](auto type) {
      using Type = decltype(type);
      float totals[N * Type::PerWord];
#pragma unroll
      for (int rank = 0; rank < Most; rank++) {
        if (rank >= 2 && rank >= ranks) break;
        Words<N> words = term(rank);
#pragma unroll
        for (int i = 0; i < N * Type::PerWord; i++) {
          totals[i] = rank == 0 ? element<Type>(words, i) : __fadd_rn(totals[i], element<Type>(words, i));
        }
      }
      return rounded<Type, N>([&](int i) { return __fmul_rn(totals[i], scale); });
    });
  }
};
