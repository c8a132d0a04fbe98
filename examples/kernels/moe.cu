#include <nccl_rs.cuh>

using namespace nccl_rs;

struct Shape {
  size_t hidden;
  uint32_t experts_per_rank;
};

__device__ size_t count_in_range(Slice<const uint32_t> routes, uint32_t from, uint32_t to) {
  size_t count = 0;
  for (size_t base = 0; base < routes.size(); base += blockDim.x) {
    size_t token = base + threadIdx.x;
    count += __syncthreads_count(token < routes.size() && from <= routes[token] && routes[token] < to);
  }
  return count;
}

// One block for each expert of the whole job. It packs that expert's tokens and sends them to the
// expert's rank, whose `inbox` has a part for each sender, sorted by expert. `counts` has a row for
// each sender too.
__global__ void dispatch(DevComm comm, Shape shape, Slice<const float> tokens, Slice<const uint32_t> routes,
                         Span<float> packed, Span<float> inbox, Span<uint32_t> counts) {
  uint32_t per_rank = max(shape.experts_per_rank, 1u), expert = blockIdx.x, local = expert % per_rank;
  int owner = expert / per_rank;
  Gin gin(comm, expert);
  uint64_t before = gin.read_signal(local);
  if (!WorldBarrier(Block(), comm, gin).sync(Fence::Relaxed)) return;

  size_t count = count_in_range(routes, expert, expert + 1);
  Span<float> rows = packed.sub(count_in_range(routes, 0, expert) * shape.hidden, count * shape.hidden);
  for (size_t token = 0, row = 0; token < routes.size(); token++) {
    if (routes[token] != expert) continue;
    Slice<const float> from = tokens.sub(token * shape.hidden, shape.hidden);
    Slice<float> to = rows.sub(row++ * shape.hidden, shape.hidden);
    for (size_t i = threadIdx.x; i < from.size(); i += blockDim.x) to[i] = from[i];
  }

  size_t start = comm.rank() * tokens.size() + count_in_range(routes, expert - local, expert) * shape.hidden;
  if (count > 0) gin.put(Block(), owner, inbox.from(start), rows);
  // The signal vouches for the rows too. An expert with no tokens gets only this.
  gin.put_value(Block(), owner, counts.from(comm.rank() * per_rank + local), count, SignalInc{local});

  if (owner == comm.rank()) gin.wait_signal(Block(), local, before + comm.size());
  gin.flush(Block());
}
