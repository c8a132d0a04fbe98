// A residual add and an RMSNorm, of sums that this block has just stored.
//
// A row's squares are added in groups of one pack for each lane of a warp, and then the groups are.
// That order depends on the row's length alone, so the bits do not depend on how blocks share the work.
#pragma once

#include "bulk.cuh"

constexpr int GroupBytes = GROUP_BYTES, MostGroups = MOST_GROUPS;
static_assert(GroupBytes == WarpSize * sizeof(Pack));

struct Norm {
  char* residual;
  char* weight;
  // Zero if there is no norm.
  uint32_t row_bytes;
  // How many blocks share a row, up to a warp's lanes. If 1, each has whole rows.
  uint32_t pieces;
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
INLINE void tell_square(Team const& team, Norm const& norm, int group, float square) {
  uint32_t lane = threadIdx.x % WarpSize, first_block = blockIdx.x - blockIdx.x % norm.pieces;
  if (lane < norm.pieces) {
    *static_cast<volatile uint64_t*>(&team.scratch(team.rank, first_block + lane).squares[group]) =
        1ull << 32 | __float_as_uint(square);
  }
}

INLINE void hear_squares(Team const& team, int groups, float* squares) {
  for (int group = threadIdx.x; group < groups; group += Threads) {
    volatile uint64_t* word = &team.scratch(team.rank).squares[group];
    uint64_t found;
    team.await([&] { return (found = *word) != 0 ? -1 : team.rank; });
    squares[group] = __uint_as_float(uint32_t(found));
    *word = 0;
  }
}

template <typename Type, bool Aligned>
INLINE void normalise_as(Team const& team, Norm const& norm, char* sums, uint64_t start, uint64_t end, float* squares) {
  constexpr int Depth = Aligned ? 4 : 1, Elements = 4 * Type::PerWord, ElementBytes = 16 / Elements;
  struct Pair {
    Pack left, right;
  };
  // A lane's pack in one group of one row.
  struct Place {
    int row, group, column, offset, bytes;
  };
  int row_bytes = norm.row_bytes, groups = units_in(row_bytes, GroupBytes), lane = threadIdx.x % WarpSize;
  bool is_shared = norm.pieces > 1;
  int skipped = is_shared ? uint32_t(start) % row_bytes : 0;
  int own_groups = is_shared ? units_in(end - start, GroupBytes) : groups;
  auto place = [&](int item) {
    int row = uint32_t(item) / own_groups, group = skipped / GroupBytes + item - row * own_groups;
    int column = group * GroupBytes + lane * 16;
    return Place{row, group, column, row * row_bytes + column, row_bytes - column};
  };
  auto get = [](char* at, int bytes) {
    if constexpr (Aligned) return bytes > 0 ? *reinterpret_cast<Pack*>(at) : Pack{};
    else return load<4>({at, bytes});
  };
  auto put = [](char* at, int bytes, Pack pack) {
    if constexpr (!Aligned) store({at, bytes}, pack);
    else if (bytes > 0) *reinterpret_cast<Pack*>(at) = pack;
  };

  uint32_t batch_bytes = MostGroups / groups * row_bytes;
  for (uint64_t first = start - skipped; first < end; first += batch_bytes) {
    int items = units_in(min(end - first, uint64_t(batch_bytes)), row_bytes) * own_groups;
    char *output = sums + first, *residual = norm.residual + first;
    auto for_items = [&](auto fetch, auto use) {
      pipeline<Depth>(
          threadIdx.x / WarpSize, Threads / WarpSize, items, [&](int item) { return fetch(place(item)); },
          [&](int item, Pair pair) { use(place(item), pair); });
    };

    for_items([&](Place at) { return Pair{get(output + at.offset, at.bytes), get(residual + at.offset, at.bytes)}; },
              [&](Place at, Pair pair) {
                Pack added = rounded<Type, 4>(
                    [&](int i) { return __fadd_rn(element<Type>(pair.left, i), element<Type>(pair.right, i)); });
                put(residual + at.offset, at.bytes, added);
                float square = 0;
#pragma unroll
                for (int i = 0; i < Elements; i++) {
                  float value = Aligned || i * ElementBytes < at.bytes ? element<Type>(added, i) : 0;
                  square = __fmaf_rn(value, value, square);
                }
                square = warp_sum(square);
                if (is_shared) tell_square(team, norm, at.group, square);
                else if (lane == 0) squares[at.row * groups + at.group] = square;
              });
    if (is_shared) hear_squares(team, groups, squares);
    __syncthreads();

    int known_row = -1;
    float factor = 0;
    for_items([&](Place at) { return Pair{get(residual + at.offset, at.bytes), get(norm.weight + at.column, at.bytes)}; },
              [&](Place at, Pair pair) {
                if (at.row != known_row) {
                  float total = 0;
#pragma unroll 1
                  for (int group = lane; group < groups; group += WarpSize) {
                    total = __fadd_rn(total, squares[at.row * groups + group]);
                  }
                  factor = __frsqrt_rn(__fmaf_rn(warp_sum(total), __frcp_rn(row_bytes / ElementBytes), norm.epsilon));
                  known_row = at.row;
                }
                put(output + at.offset, at.bytes, rounded<Type, 4>([&](int i) {
                      return __fmul_rn(__fmul_rn(element<Type>(pair.left, i), factor), element<Type>(pair.right, i));
                    }));
              });
    __syncthreads();
  }
}

// Adds bytes `start..end` of `sums` to the residual, and replaces them with its norm. They are whole
// rows, or whole groups of one. Only a shared row needs the team.
INLINE void normalise(Team const& team, Norm const& norm, DType dtype, char* sums, uint64_t start, uint64_t end) {
  __shared__ float squares[MostGroups];
  bool aligned = (uintptr_t(sums) | uintptr_t(norm.residual) | uintptr_t(norm.weight) | norm.row_bytes) % 16 == 0;
  with_type(dtype, [&](auto type) {
    if (aligned) normalise_as<decltype(type), true>(team, norm, sums, start, end, squares);
    else normalise_as<decltype(type), false>(team, norm, sums, start, end, squares);
  });
}
