// The protocol for larger sizes: plain data in tiles, and a meeting of the ranks between steps.
//
// Why it is right between separate GPUs:
//
// - To arrive, a block synchronises, and then one thread for each peer stores a count with release
//   at system scope. That covers the whole block's earlier loads and stores, since ordering is
//   cumulative through the barrier. The peer loads the count with acquire at system scope and
//   synchronises before it touches the data. Only aligned 64-bit words need be atomic.
// - Whoever fills a tile for round r + 2 has met all ranks in round r + 1, where each arrived after
//   its last load of round r. Two tiles therefore do, with no meeting after a call.
// - Counts have 64 bits and only grow, so a peer that is one meeting ahead does no harm.
#pragma once

#include "team.cuh"

// How many packs a thread has under way at once.
constexpr int Loads = 8;

// The 16 bytes that start `skew` bytes into two packs.
INLINE Pack straddling(Pack low, Pack high, int skew) {
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; i++) words[i] = (i < 4 ? low : high).word[i % 4];
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
  Pack pack;
#pragma unroll
  for (int i = 0; i < 4; i++) pack.word[i] = __funnelshift_r(words[i], words[i + 1], 8 * (skew & 2));
  return pack;
}

// Calls `use(i, fetch(i))` for this lane's share of `count`, with `Depth` fetches under way at once.
template <int Depth, typename Fetch, typename Use>
INLINE void pipeline(int lane, int lanes, int count, Fetch fetch, Use use) {
#pragma unroll 1
  for (int first = lane; first < count; first += Depth * lanes) {
    decltype(fetch(0)) fetched[Depth] = {};
#pragma unroll
    for (int i = 0; i < Depth; i++) {
      if (first + i * lanes < count) fetched[i] = fetch(first + i * lanes);
    }
#pragma unroll
    for (int i = 0; i < Depth; i++) {
      if (first + i * lanes < count) use(first + i * lanes, fetched[i]);
    }
  }
}

// Copies by whole packs however the two ends are aligned, so that odd lengths cost little.
INLINE void copy_bytes(int lane, int lanes, char* to, const char* from, int bytes) {
  if (bytes <= 0 || (lane >= 16 && 16 * lane >= bytes)) return;
  int head = min(bytes, int(-uintptr_t(to) % 16)), packs = (bytes - head) / 16;
  // Eight lanes take the ragged start, and eight the ragged end.
  int edge = lane < 8 ? 2 * lane : head + 16 * packs + 2 * (lane - 8);
  bool has_edge = edge < (lane < 8 ? head : bytes);
  uint16_t ragged = has_edge ? *reinterpret_cast<const uint16_t*>(from + edge) : 0;

  int skew = uintptr_t(from + head) % 16;
  auto in = reinterpret_cast<const Pack*>(from + head - skew);
  auto out = reinterpret_cast<Pack*>(to + head);
  if (skew == 0) {
    pipeline<Loads>(lane, lanes, packs, [&](int i) { return in[i]; }, [&](int i, Pack pack) { out[i] = pack; });
  } else {
    struct Pair {
      Pack low, high;
    };
    pipeline<Loads / 2>(
        lane, lanes, packs, [&](int i) { return Pair{in[i], in[i + 1]}; },
        [&](int i, Pair pair) { out[i] = straddling(pair.low, pair.high, skew); });
  }
  if (has_edge) *reinterpret_cast<uint16_t*>(to + edge) = ragged;
}

template <int N>
struct Width {
  static constexpr int Ranks = N;
};

class Bulk {
  enum Stage { Inputs, Sums };

 public:
  static constexpr int Threads = BulkThreads;

  INLINE Bulk(Team const& team) : team(team), round(team.scratch(team.rank).bulk_rounds), failed(team.failed()) {}

  INLINE ~Bulk() {
    if (thread_index() == 0) team.scratch(team.rank).bulk_rounds = round;
  }

  // The most that a round carries to each peer: a whole tile if they all get the same.
  INLINE int capacity(bool same_for_all) const { return same_for_all ? TileBytes : team.share(TileBytes / 128) * 128; }

  // Sends each rank its part of `from`, and puts what each sends in its part of `to`.
  INLINE bool copy(Parts from, Parts to) {
    Parts sent = send(from, from.stride == 0);
    arrive(Inputs);
    copy_bytes(thread_index(), thread_count(), to(team.rank).at, from(team.rank).at, to.bytes);
    if (!wait(Inputs)) return false;
    receive(sent, to);
    return true;
  }

  // Sends each rank its part of `from`, and sums what they send.
  INLINE bool sum(Arithmetic arithmetic, Parts from, Range to) {
    return reduce(arithmetic, from, from.stride == 0, [&](int offset, Pack pack) { store(to.from(offset), pack); });
  }

  // Each rank sums a slice, and the others fetch the result.
  INLINE bool two_shot(Arithmetic arithmetic, Range input, Range output) {
    Slices from(input, team), to(output, team);
    auto keep = [&](int offset, Pack pack) {
      *reinterpret_cast<Pack*>(tile(team.rank).sums + offset) = pack;
      store(to(team.rank).from(offset), pack);
    };
    if (!reduce(arithmetic, from, false, keep) || !meet(Sums)) return false;
    receive(Parts{tile(0).sums, team.stride, to.bytes}, to);
    return true;
  }

  // Each rank sums a slice straight from all ranks' windows, and stores the result in them all.
  // `first` is where rank 0 has them, and both it and `bytes` are multiples of a pack.
  INLINE bool in_windows(Arithmetic arithmetic, char* first, uint64_t bytes) {
    constexpr int Step = Loads * Threads * sizeof(Pack);
    round++;
    if (!meet(Inputs)) return false;
    uint64_t workers = uint64_t(team.size) * gridDim.x, worker = blockIdx.x * team.size + team.rank;
    for (uint64_t start = worker * Step; start < bytes; start += workers * Step) {
      Parts all{first + start, team.stride, int(min(bytes - start, uint64_t(Step)))};
      add(arithmetic, all, all(team.rank), [&](int offset, Pack pack, auto width) {
#pragma unroll
        for (int rank = 0; rank < width.Ranks; rank++) {
          if (rank < team.size) *reinterpret_cast<Pack*>(all(rank).at + offset) = pack;
        }
      });
    }
    return meet(Sums);
  }

 private:
  INLINE decltype(Scratch::tiles[0])& tile(int rank) const { return team.scratch(rank).tiles[round % 2]; }

  INLINE void arrive(Stage stage) const {
    __syncthreads();
    if (thread_index() < team.size - 1 && !failed) {
      uint64_t* count = &team.scratch(team.peer(threadIdx.x)).arrivals[team.rank];
      asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(count), "l"(2 * round + stage) : "memory");
    }
  }

  INLINE bool wait(Stage stage) const {
    int peer = team.peer(threadIdx.x);
    auto has_arrived = [&] {
      uint64_t count, *word = &team.scratch(team.rank).arrivals[peer];
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(count) : "l"(word) : "memory");
      return count >= 2 * round + stage;
    };
    return !__syncthreads_or(failed || (thread_index() < team.size - 1 && !team.await(peer, has_arrived)));
  }

  INLINE bool meet(Stage stage) const {
    arrive(stage);
    return wait(stage);
  }

  // Begins a round, and says where each rank's data for this one will be. What is the same for all is
  // stored once, for them to fetch; anything else goes straight to its receiver.
  template <typename From>
  INLINE Parts send(From from, bool same_for_all) {
    round++;
    int receiver = same_for_all ? team.rank : team.peer(), slot = same_for_all ? 0 : capacity(false);
    int lane = same_for_all ? thread_index() : threadIdx.x, lanes = same_for_all ? thread_count() : blockDim.x;
    Range part = from(receiver);
    copy_bytes(lane, lanes, tile(receiver).inputs + team.rank * slot, part.at, part.bytes);
    return same_for_all ? Parts{tile(0).inputs, team.stride, from.bytes}
                        : Parts{tile(team.rank).inputs, uint64_t(slot), from.bytes};
  }

  template <typename To>
  INLINE void receive(Parts from, To to) const {
    Range part = to(team.peer());
    copy_bytes(threadIdx.x, blockDim.x, part.at, from(team.peer()).at, part.bytes);
  }

  template <typename From, typename Emit>
  INLINE bool reduce(Arithmetic arithmetic, From from, bool same_for_all, Emit emit) {
    Parts sent = send(from, same_for_all);
    arrive(Inputs);
    // Sums need whole packs, so a misaligned part of this rank's own goes through the tile as well.
    Range own = from(team.rank);
    if (!is_aligned(own.at)) {
      if (!same_for_all) copy_bytes(thread_index(), thread_count(), sent(team.rank).at, own.at, own.bytes);
      own.at = sent(team.rank).at;
    }
    if (!wait(Inputs)) return false;
    add(arithmetic, sent, own, [&](int offset, Pack pack, auto) { emit(offset, pack); });
    return true;
  }

  // Hands `emit` each pack's sum. `own` stands in for this rank's part, and gives the length.
  template <typename Emit>
  INLINE void add(Arithmetic arithmetic, Parts parts, Range own, Emit emit) const {
    auto unrolled = [&](auto width) {
      constexpr int Ranks = decltype(width)::Ranks;
      struct Terms {
        Pack of[Ranks];
      };
      auto fetch = [&](int i) {
        Terms terms = {};
#pragma unroll
        for (int rank = 0; rank < Ranks; rank++) {
          auto packs = reinterpret_cast<const Pack*>(rank == team.rank ? own.at : parts(rank).at);
          if (rank <= Ranks / 2 || rank < team.size) terms.of[rank] = packs[i];
        }
        return terms;
      };
      auto use = [&](int i, Terms const& terms) {
        emit(16 * i, arithmetic.sum<Ranks, 4>(team.size, [&](int rank) { return terms.of[rank]; }), width);
      };
      pipeline<Loads / Ranks>(thread_index(), thread_count(), units_in(max(own.bytes, 0), 16), fetch, use);
    };
    team.size <= 2 ? unrolled(Width<2>()) : team.size <= 4 ? unrolled(Width<4>()) : unrolled(Width<MostRanks>());
  }

  Team const& team;
  uint64_t round;
  uint32_t failed;
};
