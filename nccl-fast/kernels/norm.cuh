// A residual add and an RMSNorm, of sums that this block has just stored.
//
// A row's squares are added in groups of one pack for each lane of a warp, and then the groups are.
// That order depends on the row's length alone, so the bits do not depend on how blocks share the work.
#pragma once

#include "team.cuh"

constexpr int GroupBytes = GROUP_BYTES, MostGroups = MOST_GROUPS;
static_assert(GroupBytes == WarpSize * sizeof(Pack));

// A row of the grid has `band_rows` rows of the tensor. If it has several blocks, up to a warp's lanes,
// they share one row.
struct Norm {
  char* residual;
  char* weight;
  // Zero if there is no norm.
  uint64_t rows, band_rows;
  int row_bytes;
  // How many rows a block takes at once. They have at most `MostGroups`.
  uint32_t batch_rows;
  // 2^20 / the groups in a row, rounded up.
  uint32_t per_group;
  // 1 / the elements in a row.
  float per_element;
  float epsilon;
};

INLINE float warp_sum(float value) {
#pragma unroll
  for (int distance = WarpSize / 2; distance > 0; distance /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Blocks that share a row tell each other their groups' squares, in words that hold a flag too. The
// reader clears each word, and its next use is in a later kernel.
INLINE void tell_square(Team const& team, int group, float square) {
  uint32_t lane = threadIdx.x % WarpSize;
  if (lane < gridDim.x) {
    volatile uint64_t* word = &team.scratch(team.rank, blockIdx.y * gridDim.x + lane).squares[group];
    *word = 1ull << 32 | __float_as_uint(square);
  }
}

INLINE void hear_squares(Team const& team, int groups, float* squares) {
#pragma unroll 1
  for (int group = thread_index(); group < groups; group += thread_count()) {
    volatile uint64_t* word = &team.scratch(team.rank).squares[group];
    uint64_t found;
    team.await(team.rank, [&] { return (found = *word) != 0; });
    squares[group] = __uint_as_float(uint32_t(found));
    *word = 0;
  }
}

// Rows that a block takes at once. An item is one group of one of them, and is a warp's work.
template <int Threads, typename Type, bool Aligned>
struct Batch {
  static constexpr int Elements = 4 * Type::PerWord;
  // A warp keeps this many items in registers between the two passes, and loads any others again.
  static constexpr int Kept = Aligned ? KEPT_GROUPS / (Threads / WarpSize) : 1;

  struct Item {
    int row, group, offset, bytes;
    Pack sum, residual, weight;
  };

  Team const& team;
  Norm const& norm;
  char *output, *residual;
  float* squares;
  int groups, first_group;

  static INLINE Pack get(char* at, int bytes) {
    if constexpr (Aligned) return bytes > 0 ? *reinterpret_cast<Pack*>(at) : Pack{};
    else return load<4>({at, bytes});
  }

  static INLINE void put(char* at, int bytes, Pack pack) {
    if constexpr (!Aligned) store({at, bytes}, pack);
    else if (bytes > 0) *reinterpret_cast<Pack*>(at) = pack;
  }

  INLINE Item fetch(int index) const {
    int row = index * norm.per_group >> 20, group = first_group + index - row * groups;
    int column = group * GroupBytes + threadIdx.x % WarpSize * sizeof(Pack);
    int offset = row * norm.row_bytes + column, bytes = norm.row_bytes - column;
    return {row, group, offset, bytes, get(output + offset, bytes), get(residual + offset, bytes), get(norm.weight + column, bytes)};
  }

  INLINE void add(Item& item) const {
#pragma unroll
    for (int i = 0; i < 4; i++) item.residual.word[i] = Type::add(item.sum.word[i], item.residual.word[i]);
    put(residual + item.offset, item.bytes, item.residual);
    float square = 0;
#pragma unroll
    for (int i = 0; i < Elements; i++) {
      float value = Aligned || i * (16 / Elements) < item.bytes ? element<Type>(item.residual, i) : 0;
      square = __fmaf_rn(value, value, square);
    }
    square = warp_sum(square);
    if (gridDim.x > 1) tell_square(team, item.group, square);
    else if (threadIdx.x % WarpSize == 0) squares[item.row * groups + item.group] = square;
  }

  INLINE void scale(Item const& item) const {
    float total = 0;
#pragma unroll 1
    for (int group = threadIdx.x % WarpSize; group < groups; group += WarpSize) {
      total = __fadd_rn(total, squares[item.row * groups + group]);
    }
    float factor = rsqrtf(__fmaf_rn(warp_sum(total), norm.per_element, norm.epsilon));
    put(output + item.offset, item.bytes, rounded<Type, 4>([&](int i) {
          return __fmul_rn(__fmul_rn(element<Type>(item.residual, i), factor), element<Type>(item.weight, i));
        }));
  }

  INLINE void run(int items) const {
    int warp = thread_index() / WarpSize, warps = thread_count() / WarpSize;
    Item kept[Kept] = {};
#pragma unroll
    for (int i = 0; i < Kept; i++) {
      if (warp + i * warps < items) kept[i] = fetch(warp + i * warps);
    }
#pragma unroll
    for (int i = 0; i < Kept; i++) {
      if (warp + i * warps < items) add(kept[i]);
    }
#pragma unroll 1
    for (int index = warp + Kept * warps; index < items; index += warps) {
      Item item = fetch(index);
      add(item);
    }
    if (gridDim.x > 1) hear_squares(team, groups, squares);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Kept; i++) {
      if (warp + i * warps < items) scale(kept[i]);
    }
#pragma unroll 1
    for (int index = warp + Kept * warps; index < items; index += warps) scale(fetch(index));
    __syncthreads();
  }
};

// Adds this block's share of `sums` to the residual, and replaces it with the norm. Blocks that share
// a row take `span` bytes each, which is whole groups. Only they need the team.
template <int Threads>
INLINE void normalise(Team const& team, Norm const& norm, DType dtype, char* sums, uint32_t span) {
  __shared__ float squares[MostGroups];
  bool aligned = (uintptr_t(sums) | uintptr_t(norm.residual) | uintptr_t(norm.weight) | norm.row_bytes) % 16 == 0;
  int groups = units_in(norm.row_bytes, GroupBytes), first_group = blockIdx.x * (span / GroupBytes);
  int own_groups = gridDim.x > 1 ? min(groups - first_group, int(span / GroupBytes)) : groups;
  uint64_t end = min((blockIdx.y + 1) * norm.band_rows, norm.rows);
#pragma unroll 1
  for (uint64_t row = blockIdx.y * norm.band_rows; row < end; row += norm.batch_rows) {
    int items = int(min(end - row, uint64_t(norm.batch_rows))) * own_groups;
    char *output = sums + row * norm.row_bytes, *residual = norm.residual + row * norm.row_bytes;
    with_type(dtype, [&](auto type) {
      if (aligned) Batch<Threads, decltype(type), true>{team, norm, output, residual, squares, groups, first_group}.run(items);
      else Batch<Threads, decltype(type), false>{team, norm, output, residual, squares, groups, first_group}.run(items);
    });
  }
}
