// The protocol for small sizes: data that carries its own flag, so that nothing needs a fence.
//
// A line is two 64-bit words, each with 4 bytes of data and the number of the round. A rank stores
// lines into its peers' scratch, and polls its own.
//
// Why it is right between separate GPUs:
//
// - All accesses are relaxed at system scope, and PTX makes each aligned 64-bit word of them atomic,
//   on NVLink and on PCIe. Both words' flags are checked, so a line may arrive in halves and in any
//   order. No other memory is published by a flag.
// - In every round each rank hears from every other, and a block's threads finish a round before any
//   starts the next. So whoever stores round r + 2 has heard round r + 1 from the receiver, whose loads
//   of round r had returned by then: its polling ended on their values. Two buffers therefore do, with
//   no barrier after a call.
// - A flag could be mistaken for that of 2^32 rounds later, so both buffers are wiped long before.
#pragma once

#include "team.cuh"

class Lines {
  using Unit = Words<2>;
  static constexpr int UnitBytes = sizeof(Unit);
  static constexpr uint32_t RoundsPerWipe = 1 << 16;
  enum Stage { Inputs, Sums };

 public:
  // `crews` is the number of ranks for `copy`, and one less for the sums.
  INLINE Lines(Team const& team, int crews)
      : team(team), crew(team, crews), round(team.scratch(team.rank).line_rounds), healthy(team.is_healthy()) {}

  INLINE ~Lines() {
    if (threadIdx.x == 0) team.scratch(team.rank).line_rounds = round;
  }

  // The most that a round carries to each peer.
  INLINE int capacity() const { return crew.size * LinesPerThread * UnitBytes; }

  // Sends each rank its part of `from`, and puts what each sends in its part of `to`.
  INLINE bool copy(Parts from, Parts to) {
    return send(from, to(team.rank)) && __syncthreads_and(receive(Inputs, to));
  }

  // Sends each rank its part of `from`, and sums what they send.
  INLINE bool sum(Arithmetic arithmetic, Parts from, Range to) {
    auto keep = [&](int unit, Unit value) { store(to.from(unit * UnitBytes), value); };
    return send(from) && __syncthreads_and(add(arithmetic, from, keep));
  }

  // Each rank sums a slice, and sends the result to all.
  INLINE bool two_shot(Arithmetic arithmetic, Range input, Range output) {
    Slices from(input, team.size), to(output, team.size);
    auto spread = [&](int unit, Unit value) {
#pragma unroll 1
      for (int step = 0; step < team.size - 1; step++) put(slot(team.peer(step), Sums, team.rank) + unit, value);
      store(to(team.rank).from(unit * UnitBytes), value);
    };
    return send(from) && __syncthreads_and(add(arithmetic, from, spread) && receive(Sums, to));
  }

 private:
  INLINE Line* slot(int receiver, Stage stage, int sender) const {
    return team.scratch(receiver).lines[round % 2][stage] + sender * crew.size * LinesPerThread;
  }

  INLINE void put(Line* line, Unit value) const {
    uint64_t flag = uint64_t(round) << 32;
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(line), "l"(flag | value.word[0]),
                 "l"(flag | value.word[1]));
  }

  static INLINE Line get(const Line* line) {
    Line found;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(found.x), "=l"(found.y) : "l"(line));
    return found;
  }

  INLINE bool is_current(Line line) const { return uint32_t(line.x >> 32) == round && uint32_t(line.y >> 32) == round; }
  static INLINE Unit data(Line line) { return {{uint32_t(line.x), uint32_t(line.y)}}; }

  // Fills the idle buffer with this round's flag, which none of its own rounds has. No peer stores
  // there until it has heard this round from us, and the fence puts the wipe before that.
  INLINE void wipe() const {
    auto& idle = team.scratch(team.rank).lines[(round + 1) % 2];
#pragma unroll 1
    for (int i = threadIdx.x; i < sizeof(idle) / sizeof(Line); i += Threads) put(&idle[0][0] + i, {});
    __threadfence_system();
    __syncthreads();
  }

  // Begins a round. Short parts are padded, so that every peer hears from this rank.
  template <typename From>
  INLINE bool send(From from, Range own = {}) {
    Range part = from(crew.peer);
    if (!crew.has_work) part.bytes = 0;
    Unit values[LinesPerThread];
#pragma unroll
    for (int i = 0; i < LinesPerThread; i++) values[i] = load<2>(part.from((crew.lane + i * crew.size) * UnitBytes));
    // Only now is the state needed, so its load has overlapped those.
    if (!__syncthreads_and(healthy)) return false;
    if (++round % RoundsPerWipe < 2) wipe();
    Line* lines = slot(crew.peer, Inputs, team.rank);
#pragma unroll
    for (int i = 0; i < LinesPerThread; i++) {
      int unit = crew.lane + i * crew.size;
      if (!crew.has_work || unit * UnitBytes >= from.bytes) break;
      if (crew.peer == team.rank) {
        store(own.from(unit * UnitBytes), values[i]);
      } else {
        put(lines + unit, values[i]);
      }
    }
    return true;
  }

  template <typename To>
  INLINE bool receive(Stage stage, To to) const {
    if (!crew.has_work || crew.peer == team.rank) return true;
    const Line* lines = slot(team.rank, stage, crew.peer) + crew.lane;
    auto is_sent = [&](int i) { return (crew.lane + i * crew.size) * UnitBytes < to.bytes; };
    Line found[LinesPerThread] = {};
    bool arrived = team.await([&] {
      bool all = true;
#pragma unroll
      for (int i = 0; i < LinesPerThread; i++) {
        if (is_sent(i)) found[i] = get(lines + i * crew.size);
      }
#pragma unroll
      for (int i = 0; i < LinesPerThread; i++) all &= !is_sent(i) || is_current(found[i]);
      return all ? -1 : crew.peer;
    });
#pragma unroll
    for (int i = 0; i < LinesPerThread; i++) {
      if (is_sent(i)) store(to(crew.peer).from((crew.lane + i * crew.size) * UnitBytes), data(found[i]));
    }
    return arrived;
  }

  // Hands `emit` each unit's sum. In place that overwrites the input, which `send` has loaded before
  // its barrier.
  template <typename From, typename Emit>
  INLINE bool add(Arithmetic arithmetic, From from, Emit emit) const {
    return team.with_width([&](auto width) {
      constexpr int Ranks = width.Ranks, Depth = width.Depth;
      auto is_sent = [&](int i) { return int(threadIdx.x + i * Threads) * UnitBytes < from.bytes; };
      if (!is_sent(0)) return true;
      auto is_awaited = [&](int i, int rank) { return is_sent(i) && rank < team.size && rank != team.rank; };
      Unit own[Depth], terms[Depth][Ranks];
#pragma unroll
      for (int i = 0; i < Depth; i++) own[i] = load<2>(from(team.rank).from((threadIdx.x + i * Threads) * UnitBytes));
      const Line* lines = slot(team.rank, Inputs, 0) + threadIdx.x;
      bool arrived = team.await([&] {
        Line found[Depth][Ranks] = {};
        int late = -1;
#pragma unroll
        for (int k = 0; k < Depth * Ranks; k++) {
          int i = k / Ranks, rank = k % Ranks;
          if (is_awaited(i, rank)) found[i][rank] = get(lines + rank * crew.size * LinesPerThread + i * Threads);
        }
#pragma unroll
        for (int k = 0; k < Depth * Ranks; k++) {
          int i = k / Ranks, rank = k % Ranks;
          if (is_awaited(i, rank) && !is_current(found[i][rank])) late = rank;
          terms[i][rank] = is_awaited(i, rank) ? data(found[i][rank]) : own[i];
        }
        return late;
      });
#pragma unroll
      for (int i = 0; i < Depth; i++) {
        if (arrived && is_sent(i)) emit(threadIdx.x + i * Threads, arithmetic.sum(terms[i], team.size));
      }
      return arrived;
    });
  }

  Team const& team;
  Crew crew;
  uint32_t round;
  bool healthy;
};
