//! A random batch of calls, where each has its memory, and what it must leave there.

use std::ops::Range;

use fastrand::Rng;
use nccl::{DType, Op};

/// Three buffers hold all the calls' memory: inputs, outputs and residuals.
pub const ARENAS: usize = 3;
pub const ARENA_BYTES: usize = 48 << 20;
pub const MOST_ROW_LEN: usize = 10_000;
const USUAL_BYTES: usize = 256 << 10;
/// More than 16 blocks take in one round.
const LARGE_BYTES: usize = 5 << 20;
/// Left untouched between two calls' memory.
const GAP_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    RmsNorm,
    Many,
}

pub struct Call {
    pub collective: Collective,
    pub dtype: DType,
    pub op: Op,
    /// Bytes of each arena. An all-reduce with none of the first is in place.
    pub ranges: [Range<usize>; ARENAS],
    pub row_len: usize,
}

/// `Kind` in `check.cu` lists the same.
#[derive(Clone, Copy)]
pub enum Kind {
    Sum,
    Average,
    Gather,
    Residual,
    Norm,
}

/// What some elements must be. Places are an arena and a byte in it.
#[derive(Clone, Copy)]
pub struct Expectation {
    pub kind: Kind,
    pub dtype: DType,
    pub len: usize,
    /// The length of a rank's part, or of a row.
    pub part: usize,
    pub from: (usize, usize),
    pub to: (usize, usize),
    pub residual: usize,
}

impl Expectation {
    pub const WORDS: usize = 9;

    pub fn in_place(dtype: DType, op: Op, len: usize, place: (usize, usize)) -> Self {
        let kind = if op == Op::Avg {
            Kind::Average
        } else {
            Kind::Sum
        };
        Self {
            kind,
            dtype,
            len,
            part: len,
            from: place,
            to: place,
            residual: 0,
        }
    }

    pub fn words(&self) -> [u32; Self::WORDS] {
        let Self {
            kind,
            dtype,
            len,
            part,
            from,
            to,
            residual,
        } = *self;
        [
            kind as usize,
            dtype as usize,
            len,
            part,
            from.0,
            from.1 / 2,
            to.0,
            to.1 / 2,
            residual / 2,
        ]
        .map(|word| word as u32)
    }
}

/// Even on a log scale, from 1 to `most`.
pub fn any_size(rng: &mut Rng, most: usize) -> usize {
    (most.max(1) as f64).powf(rng.f64()).round() as usize
}

pub fn any_op(rng: &mut Rng) -> Op {
    if rng.bool() { Op::Sum } else { Op::Avg }
}

/// The same on all ranks, but for the expectations.
pub struct Plan {
    pub calls: Vec<Call>,
    pub expectations: Vec<Expectation>,
    /// How much of each arena is used.
    pub ends: [usize; ARENAS],
}

impl Plan {
    pub fn draw(
        rng: &mut Rng,
        collectives: &[Collective],
        calls: usize,
        rank: usize,
        ranks: usize,
    ) -> Self {
        // The norm's weights are the start of the inputs.
        let mut plan = Self {
            calls: Vec::new(),
            expectations: Vec::new(),
            ends: [4 * MOST_ROW_LEN, 0, 0],
        };
        for _ in 0..calls {
            let collective = collectives[rng.usize(..collectives.len())];
            plan.add(rng, collective, rank, ranks);
        }
        plan
    }

    fn take(&mut self, rng: &mut Rng, arena: usize, dtype: DType, len: usize) -> Range<usize> {
        let skew = if rng.bool() {
            0
        } else {
            rng.usize(..8) * dtype.size()
        };
        let start = (self.ends[arena] + GAP_BYTES).next_multiple_of(16) + skew;
        let range = start..start + len * dtype.size();
        self.ends[arena] = (range.end + GAP_BYTES).next_multiple_of(16);
        range
    }

    fn add(&mut self, rng: &mut Rng, collective: Collective, rank: usize, ranks: usize) {
        let dtype = [DType::F32, DType::F16, DType::BF16][rng.usize(..3)];
        let has_room = self.ends.iter().all(|&end| end < ARENA_BYTES / 2);
        let bytes = match rng.usize(..100) {
            0 if has_room => rng.usize(USUAL_BYTES..LARGE_BYTES),
            _ => any_size(rng, USUAL_BYTES),
        };
        let round = if rng.bool() { 8 } else { 1 };
        let len = bytes.div_ceil(dtype.size()).next_multiple_of(round);
        let count = len.div_ceil(ranks).next_multiple_of(round);
        let row_len = rng
            .usize(len.div_ceil(4000)..=len.min(MOST_ROW_LEN))
            .next_multiple_of(round);
        let lens = match collective {
            Collective::AllReduce => [if rng.bool() { len } else { 0 }, len, 0],
            Collective::AllGather => [count, count * ranks, 0],
            Collective::ReduceScatter => [count * ranks, count, 0],
            Collective::AllToAll => [count * ranks, count * ranks, 0],
            Collective::RmsNorm => [len.next_multiple_of(row_len); ARENAS],
            Collective::Many => [any_size(rng, len), len, any_size(rng, len) - 1],
        };
        let ranges: [_; ARENAS] =
            std::array::from_fn(|arena| self.take(rng, arena, dtype, lens[arena]));
        let op = any_op(rng);
        let in_place = |arena: usize| {
            Expectation::in_place(dtype, op, lens[arena], (arena, ranges[arena].start))
        };
        let whole = Expectation {
            from: (0, ranges[0].start),
            part: count,
            ..in_place(1)
        };
        let own = Expectation {
            from: (0, ranges[0].start + rank * count * dtype.size()),
            ..whole
        };
        let norm = Expectation {
            kind: Kind::Norm,
            part: row_len,
            residual: ranges[2].start,
            ..whole
        };
        self.expectations.extend(match collective {
            Collective::AllReduce if lens[0] == 0 => vec![in_place(1)],
            Collective::AllReduce => vec![whole],
            Collective::AllGather => vec![Expectation {
                kind: Kind::Gather,
                ..whole
            }],
            Collective::ReduceScatter => vec![own],
            Collective::AllToAll => vec![Expectation {
                kind: Kind::Gather,
                ..own
            }],
            Collective::RmsNorm => vec![
                norm,
                Expectation {
                    kind: Kind::Residual,
                    to: (2, norm.residual),
                    ..norm
                },
            ],
            Collective::Many => (0..ARENAS).map(in_place).collect(),
        });
        self.calls.push(Call {
            collective,
            dtype,
            op,
            ranges,
            row_len,
        });
    }
}
