// The ranks, and the scratch window through which they talk.
//
// Block b of a rank deals only with block b of the others, through that block's own scratch. So no
// block waits for a whole grid, and grids may differ from call to call. All state is in GPU memory,
// so a graph's replay is like any other launch.
//
// Whatever a peer has launched, it stores only to scratch or to buckets' windows, and nothing read there
// becomes an address or a length. Calls that disagree give garbage or time out, and nothing worse.
#pragma once

#include <nccl_rs/status.cuh>

#include "words.cuh"

constexpr int LinesThreads = LINES_THREADS, BulkThreads = BULK_THREADS, MostRanks = MOST_RANKS, WarpSize = 32;
constexpr int TileBytes = TILE_BYTES;

// A block has a row of threads for each peer, called its crew, so that all peers are served at once.
// The host sizes crews to the work, in whole warps. A small call's time goes on instructions as much
// as on memory, so nothing here divides.
INLINE int thread_index() { return threadIdx.y * blockDim.x + threadIdx.x; }
INLINE int thread_count() { return blockDim.y * blockDim.x; }

// See `lines.cuh`.
using Line = ulonglong2;

// It starts as zeros. Rounds take the two halves of `lines` or `tiles` in turn.
struct alignas(128) Scratch {
  uint64_t line_rounds, bulk_rounds;
  alignas(128) uint64_t arrivals[MostRanks];
  alignas(128) uint64_t squares[MOST_GROUPS];
  Line lines[2][2][LinesThreads];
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
  // 2^32 / size, rounded up.
  uint32_t reciprocal;
  uint32_t hands_over_early;
  nccl_rs::detail::Patience patience;

  INLINE Scratch& scratch(int of, uint32_t block = blockIdx.y * gridDim.x + blockIdx.x) const {
    return *reinterpret_cast<Scratch*>(first + of * stride + block * uint64_t(SCRATCH_BYTES));
  }

  // Each rank starts with its right-hand neighbour, which spreads the load.
  INLINE int peer(int step = threadIdx.y) const { return rank + 1 + step - (rank + 1 + step >= size ? size : 0); }

  // `count / size`, for counts below 2^29.
  INLINE int share(int count) const { return __umulhi(count, reciprocal); }

  // After a failure nothing may tell a peer that this rank's data is there. This is not a `bool`, to
  // make which a thread would wait for the load.
  INLINE uint32_t failed() const { return *static_cast<volatile uint32_t*>(patience.reporter.failed); }

  // Polls `ready` within the deadline. Thousands of threads may wait, and asking the host is slow, so
  // they ask seldom.
  template <typename Ready>
  INLINE bool await(int peer, Ready ready) const {
    using namespace nccl_rs::detail;
    return patience.wait<4096, 8192>(ready, [&] { return Report{Fault::PeerWait, 0, peer}; });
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

  INLINE Slices(Range whole, Team const& team)
      : whole(whole), bytes(16 * team.share(units_in(whole.bytes, 16) + team.size - 1)) {}
  INLINE Range operator()(int rank) const { return whole.sub(rank * bytes, bytes); }
};
