//! What each collective should give, worked out on the CPU.

use std::ops::Range;

use nccl::{DType, Op};
use nccl_tests::numbers::{decode, encode, pre_mul_sum, reduce, small_value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    AllGatherUneven,
    ReduceScatterUneven,
    AllToAllUneven,
}
use Kind::*;

pub const KINDS: [Kind; 11] = [
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    AllGatherUneven,
    ReduceScatterUneven,
    AllToAllUneven,
];

/// Stands for a sum in which each rank has a factor of its own.
const SCALED: Option<Op> = None;
pub const OPS: [Option<Op>; 6] = [
    Some(Op::Sum),
    Some(Op::Prod),
    Some(Op::Max),
    Some(Op::Min),
    Some(Op::Avg),
    SCALED,
];

/// One collective, as all ranks see it.
#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    pub kind: Kind,
    pub in_place: bool,
    pub dtype: DType,
    pub op: Option<Op>,
    pub count: usize,
    pub root: usize,
    pub ranks: usize,
}

impl Plan {
    pub fn draw(seed: u64, kind: Kind, in_place: bool, ranks: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let most = [3, 100, 5_000, 70_000][random.usize(..4)];
        let (dtype, op) = (
            DType::ALL[random.usize(..DType::ALL.len())],
            OPS[random.usize(..OPS.len())],
        );
        Self {
            seed,
            kind,
            in_place,
            dtype,
            op,
            count: random.usize(..most),
            root: random.usize(..ranks),
            ranks,
        }
        .supported()
    }

    /// NCCL cannot scale FP8 on one rank.
    pub fn supported(self) -> Self {
        let is_refused = self.ranks == 1 && matches!(self.dtype, DType::F8E4M3 | DType::F8E5M2);
        Self {
            op: self.op.or(is_refused.then_some(Op::Avg)),
            ..self
        }
    }

    fn reduces(&self) -> bool {
        matches!(
            self.kind,
            AllReduce | Reduce | ReduceScatter | ReduceScatterUneven
        )
    }

    fn factor(&self, rank: usize) -> f64 {
        if self.op == SCALED && rank == self.root {
            2.0
        } else {
            1.0
        }
    }

    pub fn op(&self, rank: usize) -> Op {
        self.op
            .unwrap_or_else(|| pre_mul_sum(self.dtype, self.factor(rank)))
    }

    /// The lengths of the parts of `rank`'s divided buffer: for an all-to-all, of the one it sends.
    pub fn counts(&self, rank: usize) -> Vec<usize> {
        let salt = if self.kind == AllToAllUneven {
            rank as u64
        } else {
            0
        };
        let mut random = fastrand::Rng::with_seed(self.seed ^ salt << 32);
        let is_uneven = matches!(
            self.kind,
            AllGatherUneven | ReduceScatterUneven | AllToAllUneven
        );
        let mut count = || {
            if is_uneven {
                random.usize(..=self.count) * random.usize(..4).min(1)
            } else {
                self.count
            }
        };
        (0..self.ranks).map(|_| count()).collect()
    }

    /// The bytes of `owner`'s divided buffer that are the part of `rank`.
    pub fn part(&self, owner: usize, rank: usize) -> Range<usize> {
        let counts = self.counts(owner);
        let start = counts[..rank].iter().sum::<usize>() * self.dtype.size();
        start..start + counts[rank] * self.dtype.size()
    }

    pub fn input(&self, rank: usize) -> Vec<u8> {
        let len = match self.kind {
            AllReduce | Broadcast | Reduce => self.count,
            AllGather | Gather | AllGatherUneven => self.counts(rank)[rank],
            _ => self.counts(rank).iter().sum(),
        };
        let mut random = fastrand::Rng::with_seed(self.seed * 1000 + rank as u64);
        if self.reduces() {
            return encode(
                self.dtype,
                (0..len).map(|_| small_value(self.dtype, &mut random)),
            );
        }
        let mut bytes = vec![0; len * self.dtype.size()];
        random.fill(&mut bytes);
        bytes
    }

    /// The bytes of each rank's input that go into the output of `rank`; none if it has no output.
    fn sources(&self, rank: usize) -> Vec<Vec<u8>> {
        let senders = match self.kind {
            Reduce | Gather if rank != self.root => 0..0,
            Broadcast | Scatter => self.root..self.root + 1,
            _ => 0..self.ranks,
        };
        let is_divided = matches!(
            self.kind,
            ReduceScatter | ReduceScatterUneven | Scatter | AllToAll | AllToAllUneven
        );
        senders
            .map(|sender| {
                if is_divided {
                    self.input(sender)[self.part(sender, rank)].to_vec()
                } else {
                    self.input(sender)
                }
            })
            .collect()
    }

    pub fn output_bytes(&self, rank: usize) -> usize {
        self.sources(rank)
            .iter()
            .take(if self.reduces() { 1 } else { self.ranks })
            .map(Vec::len)
            .sum()
    }

    #[track_caller]
    pub fn check(&self, rank: usize, output: &[u8]) {
        let sources = self.sources(rank);
        if !self.reduces() {
            return assert!(
                output == sources.concat(),
                "rank {rank} has wrong bytes after {self:?}"
            );
        }
        assert_eq!(output.len(), self.output_bytes(rank));
        let sources: Vec<_> = sources
            .iter()
            .map(|bytes| decode(self.dtype, bytes))
            .collect();
        let mut values = vec![0.0; self.ranks];
        for (at, actual) in decode(self.dtype, output).into_iter().enumerate() {
            for (sender, value) in values.iter_mut().enumerate() {
                *value = sources[sender][at] * self.factor(sender);
            }
            let (expected, slack) = reduce(self.dtype, self.op.unwrap_or(Op::Sum), &values);
            assert!(
                (actual - expected).abs() <= slack,
                "rank {rank} has {actual} at {at}, not {expected}, from {values:?} after {self:?}"
            );
        }
    }
}
