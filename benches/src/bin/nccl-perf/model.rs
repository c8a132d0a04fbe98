//! What each rank sends, and what plain CPU arithmetic says that it must receive.

use nccl::Op;
use nccl_tests::numbers::{decode, encode, reduce, small_value};

use crate::case::{Case, Collective, ROOT};

/// Inputs repeat after this many elements, so that a gigabyte is checked at the speed of `memcmp`.
/// It is prime, so data that lands a power of two away from its place does not match.
const PERIOD: usize = 1021;
/// Reductions of small values are exact for this many ranks. Any others give a neutral value.
const CONTRIBUTORS: usize = 8;

/// One period of a buffer.
struct Pattern {
    bytes: Vec<u8>,
    /// For the result of a reduction, each exact value and by how much NCCL may miss it.
    bounds: Vec<(f64, f64)>,
}

pub struct Model {
    case: Case,
    seed: usize,
}

impl Model {
    pub fn new(case: Case, seed: usize) -> Self {
        Self { case, seed }
    }

    /// The contents of `rank`'s send buffer.
    pub fn input(&self, rank: usize) -> Vec<u8> {
        let (period, (bytes, _)) = (self.sent(rank).bytes, self.case.buffer_bytes());
        let mut input = period.repeat(bytes.div_ceil(period.len()));
        input.truncate(bytes);
        input
    }

    /// How many elements of `rank`'s receive buffer are wrong.
    pub fn count_wrong(&self, rank: usize, received: &[u8]) -> usize {
        let own_part = rank * self.case.count;
        let wrong_in = |(peer, part): (usize, &[u8])| {
            let (pattern, start) = match self.case.collective {
                Collective::Reduce | Collective::Gather if rank != ROOT => return 0,
                Collective::AllReduce | Collective::Reduce => (self.reduced(), 0),
                Collective::ReduceScatter => (self.reduced(), own_part),
                Collective::Broadcast => (self.sent(ROOT), 0),
                Collective::Scatter => (self.sent(ROOT), own_part),
                Collective::AllGather | Collective::Gather => (self.sent(peer), 0),
                Collective::AllToAll => (self.sent(peer), own_part),
                Collective::SendRecv => (self.sent(self.case.neighbours(rank).1), 0),
            };
            self.mismatches(part, pattern, start % PERIOD)
        };
        let parts = received.chunks(self.case.part_bytes());
        parts.enumerate().map(wrong_in).sum()
    }

    /// One period of a reduction's exact result.
    pub fn exact_period(&self) -> Vec<f64> {
        self.reduced().bounds.iter().map(|bound| bound.0).collect()
    }

    fn mismatches(&self, part: &[u8], mut pattern: Pattern, start: usize) -> usize {
        let (dtype, size) = (self.case.dtype, self.case.dtype.size());
        pattern.bytes.rotate_left(start * size);
        let is_right = |at: usize, element: &[u8]| {
            let bounds = pattern.bounds.get((start + at) % PERIOD);
            element == &pattern.bytes[at * size..][..size]
                || bounds.is_some_and(|(exact, slack)| {
                    (decode(dtype, element)[0] - exact).abs() <= *slack
                })
        };
        part.chunks(pattern.bytes.len())
            .filter(|period| !pattern.bytes.starts_with(period))
            .flat_map(|period| period.chunks(size).enumerate())
            .filter(|&(at, element)| !is_right(at, element))
            .count()
    }

    fn random(&self, rank: usize) -> fastrand::Rng {
        fastrand::Rng::with_seed((self.seed * self.case.ranks + rank) as u64)
    }

    fn operands(&self, rank: usize) -> Vec<f64> {
        let Case {
            dtype, op, ranks, ..
        } = self.case;
        let mut random = self.random(rank);
        let operand = |at| match op {
            _ if (rank + at) % ranks < CONTRIBUTORS => small_value(dtype, &mut random),
            Op::Prod => 1.0,
            _ => 0.0,
        };
        (0..PERIOD).map(operand).collect()
    }

    fn sent(&self, rank: usize) -> Pattern {
        let bytes = if self.case.collective.reduces() {
            encode(self.case.dtype, self.operands(rank))
        } else {
            let mut bytes = vec![0; PERIOD * self.case.dtype.size()];
            self.random(rank).fill(&mut bytes);
            bytes
        };
        Pattern {
            bytes,
            bounds: Vec::new(),
        }
    }

    fn reduced(&self) -> Pattern {
        let Case {
            dtype, op, ranks, ..
        } = self.case;
        let operands: Vec<_> = (0..ranks).map(|rank| self.operands(rank)).collect();
        let column = |at| Vec::from_iter(operands.iter().map(|rank: &Vec<f64>| rank[at]));
        let bounds: Vec<_> = (0..PERIOD)
            .map(|at| reduce(dtype, op, &column(at)))
            .collect();
        let bytes = encode(dtype, bounds.iter().map(|&(exact, _)| exact));
        Pattern { bytes, bounds }
    }
}

#[cfg(test)]
mod tests {
    use nccl::DType;

    use super::*;

    fn model(collective: Collective, ranks: usize) -> Model {
        Model::new(Case::new(collective, DType::F32, Op::Sum, ranks, 24_000), 0)
    }

    #[test]
    fn each_wrong_sum_is_counted() {
        let model = model(Collective::AllReduce, 11);
        let inputs = Vec::from_iter((0..11).map(|rank| decode(DType::F32, &model.input(rank))));
        let mut sums = Vec::from_iter((0..6000).map(|at| inputs.iter().map(|of| of[at]).sum()));
        assert_eq!(model.count_wrong(3, &encode(DType::F32, sums.clone())), 0);
        sums[0] += 1.0;
        sums[5999] = f64::NAN;
        assert_eq!(model.count_wrong(3, &encode(DType::F32, sums)), 2);
    }

    #[test]
    fn parts_in_the_wrong_order_are_counted() {
        let model = model(Collective::AllGather, 2);
        let joined = |ranks: [usize; 2]| ranks.map(|rank| model.input(rank)).concat();
        assert_eq!(model.count_wrong(1, &joined([0, 1])), 0);
        assert_eq!(model.count_wrong(1, &joined([1, 0])), 6000);
    }
}
