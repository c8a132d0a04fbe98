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

// In a round, each thread sends one line to its crew's peer and receives one from it. The first crew
// also sees to this rank's own part.
class Lines {
  using Unit = Words<2>;
  static constexpr uint32_t RoundsPerWipe = 1 << 16;
  enum Stage { Inputs, Sums };

 public:
  static constexpr int Threads = LinesThreads;

  INLINE Lines(Team const& team) : team(team), round(team.scratch(team.rank).line_rounds), failed(team.failed()) {}

  INLINE ~Lines() {
    if (thread_index() == 0) team.scratch(team.rank).line_rounds = round;
  }

  // The most that a round carries to each peer.
  INLINE int capacity(bool) const { return blockDim.x * sizeof(Unit); }

  // Sends each rank its part of `from`, and puts what each sends in its part of `to`.
  INLINE bool copy(Parts from, Parts to) {
    Unit own = send(from);
    if (threadIdx.y == 0) store(mine(to(team.rank)), own);
    store(mine(to(team.peer())), receive(Inputs, from.bytes));
    return !__syncthreads_or(failed);
  }

  // Sends each rank its part of `from`, and sums what they send.
  INLINE bool sum(Arithmetic arithmetic, Parts from, Range to) {
    if (!collect(from)) return false;
    if (threadIdx.y == 0) store(mine(to), add(arithmetic));
    __syncthreads();
    return true;
  }

  // Each rank sums a slice, and sends the result to all. Each crew makes the sum for itself.
  INLINE bool two_shot(Arithmetic arithmetic, Range input, Range output) {
    Slices to(output, team);
    if (!collect(Slices(input, team))) return false;
    Unit total = add(arithmetic);
    tell(Sums, to.bytes, total);
    if (threadIdx.y == 0) store(mine(to(team.rank)), total);
    store(mine(to(team.peer())), receive(Sums, to.bytes));
    return !__syncthreads_or(failed);
  }

 private:
  static INLINE Range mine(Range part) { return part.from(threadIdx.x * sizeof(Unit)); }
  static INLINE bool has_unit(int bytes) { return int(threadIdx.x * sizeof(Unit)) < bytes; }

  // This thread's unit of what `rank` has sent.
  static INLINE Unit& term(int rank) {
    __shared__ Unit terms[2 * LinesThreads];
    return terms[rank * blockDim.x + threadIdx.x];
  }

  INLINE void put(Line* line, Unit value) const {
    uint64_t flag = uint64_t(round) << 32;
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(line), "l"(flag | value.word[0]),
                 "l"(flag | value.word[1]));
  }

  // Parts have `bytes`. A slice that is shorter is padded, so that every peer hears from this rank.
  INLINE void tell(Stage stage, int bytes, Unit value) const {
    int peers_crew = blockDim.y - 1 - threadIdx.y;
    Line* lines = team.scratch(team.peer()).lines[round % 2][stage];
    if (!failed && has_unit(bytes)) put(lines + peers_crew * blockDim.x + threadIdx.x, value);
  }

  INLINE Unit receive(Stage stage, int bytes) {
    const Line* line = &team.scratch(team.rank).lines[round % 2][stage][thread_index()];
    Line found = {};
    if (failed || !has_unit(bytes)) return {};
    failed = !team.await(team.peer(), [&] {
      asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(found.x), "=l"(found.y) : "l"(line));
      return uint32_t(found.x >> 32) == round && uint32_t(found.y >> 32) == round;
    });
    return {{uint32_t(found.x), uint32_t(found.y)}};
  }

  // Fills the idle buffer with this round's flag, which none of its own rounds has. No peer stores
  // there until it has heard this round from us, and the fence puts the wipe before that.
  INLINE void wipe() const {
    auto& idle = team.scratch(team.rank).lines[(round + 1) % 2];
#pragma unroll 1
    for (int i = thread_index(); i < sizeof(idle) / sizeof(Line); i += thread_count()) put(&idle[0][0] + i, {});
    __threadfence_system();
    __syncthreads();
  }

  // Begins a round, and gives the first crew its unit of this rank's own part.
  template <typename From>
  INLINE Unit send(From from) {
    Unit theirs = load<2>(mine(from(team.peer())));
    Unit own = load<2>(mine(from(team.rank)).sub(0, threadIdx.y == 0 ? sizeof(Unit) : 0));
    // Only now is the state needed, so its load has overlapped those.
    if (NCCL_RS_UNLIKELY(++round % RoundsPerWipe < 2)) wipe();
    tell(Inputs, from.bytes, theirs);
    return own;
  }

  // Gets all the terms. After its barrier, the input may be overwritten.
  template <typename From>
  INLINE bool collect(From from) {
    Unit own = send(from);
    if (threadIdx.y == 0) term(team.rank) = own;
    term(team.peer()) = receive(Inputs, from.bytes);
    return !__syncthreads_or(failed);
  }

  INLINE Unit add(Arithmetic arithmetic) const {
    return arithmetic.sum<MostRanks, 2>(team.size, [](int rank) { return term(rank); });
  }

  Team const& team;
  uint32_t round, failed;
};
