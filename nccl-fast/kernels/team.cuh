// The ranks, and the scratch window through which they talk.
//
// Block b of a rank deals only with block b of the others, through that block's own scratch. So no
// block waits for a whole grid, and grids may differ from call to call. All state is in GPU memory,
// so a graph's replay is like any other launch.
//
// Whatever a peer has launched, it stores only to scratch, and nothing that is read from scratch
// becomes an address or a length. Calls that disagree give garbage or time out, and nothing worse.
#pragma once

#include <nccl_rs/status.cuh>

#include "words.cuh"

constexpr int Threads = THREADS, MostRanks = MOST_RANKS, WarpSize = 32;
constexpr int LinesPerThread = 4;
constexpr int TileBytes = TILE_BYTES;

// See `lines.cuh`.
using Line = ulonglong2;

// It starts as zeros. Rounds take the two halves of `lines` or `tiles` in turn.
struct alignas(128) Scratch {
  uint64_t line_rounds, bulk_rounds;
  alignas(128) uint64_t arrivals[MostRanks];
  alignas(128) uint64_t squares[MOST_GROUPS];
  Line lines[2][2][2 * Threads * LinesPerThread];
  struct {
    char inputs[TileBytes], sums[TileBytes / 2];
  } tiles[2];
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES);

struct Team {
  // Rank 0's scratch, and the distance to the next rank's, which is the same for every window.
  char* first;
  uint64_t stride;
  int rank, size;
  nccl_rs::detail::Patience patience;

  INLINE Scratch& scratch(int of, uint32_t block = blockIdx.x) const {
    return *reinterpret_cast<Scratch*>(first + of * stride + block * uint64_t(SCRATCH_BYTES));
  }

  // Each rank starts with its right-hand neighbour, which spreads the load, and comes last itself.
  INLINE int peer(int step) const { return rank + 1 + step - (rank + 1 + step >= size ? size : 0); }

  // After a failure nothing may tell a peer that this rank's data is there.
  INLINE bool is_healthy() const { return patience.reporter.may_signal(); }

  // Polls until `missing` names no rank, within the deadline. Thousands of threads may wait, and
  // asking the host is slow, so they ask seldom.
  template <typename Missing>
  INLINE bool await(Missing missing) const {
    using namespace nccl_rs::detail;
    int late;
    return patience.wait<4096, 8192>([&] { return (late = missing()) < 0; },
                                     [&] { return Report{Fault::PeerWait, 0, late}; });
  }

  // Calls `work` with the least power of two that holds the ranks, as a type, so that it can unroll.
  template <typename Work>
  INLINE auto with_width(Work work) const;
};

template <int N>
struct Width {
  static constexpr int Ranks = N;
  // A thread has as many loads under way with few ranks as with many.
  static constexpr int Depth = MostRanks / N;
};

template <typename Work>
INLINE auto Team::with_width(Work work) const {
  return size <= 2 ? work(Width<2>()) : size <= 4 ? work(Width<4>()) : work(Width<8>());
}

// Whole warps that serve one peer, so that the peers are served at once.
struct Crew {
  int size, lane, peer;
  bool has_work;

  // One of `count` crews. If they are as many as the ranks, the last one serves this rank.
  INLINE Crew(Team const& team, int count) {
    size = Threads / WarpSize / uint32_t(count) * WarpSize;
    int index = threadIdx.x / size;
    lane = threadIdx.x - index * size;
    has_work = index < count;
    peer = team.peer(has_work ? index : 0);
  }
};

// A range for each rank, all of one size. With a stride of zero, they are the same range.
struct Parts {
  char* first;
  uint64_t stride;
  int bytes;

  INLINE Range operator()(int rank) const { return {first + rank * stride, bytes}; }
};

// A range, cut into a slice for each rank. The last ones may be short or empty.
struct Slices {
  Range whole;
  int bytes;

  INLINE Slices(Range whole, int ranks) : whole(whole), bytes(units_in(whole.bytes, ranks * 16) * 16) {}
  INLINE Range operator()(int rank) const { return whole.sub(rank * bytes, bytes); }
};
