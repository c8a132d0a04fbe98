//! What runs each collective at each size, and the timings that it rests on.

use std::fmt;

use crate::Options;

/// The sizes that are timed are the powers of two from this one.
const SMALLEST: usize = 1 << 10;
pub(crate) const SIZES: usize = 13;
pub(crate) const LARGEST: usize = size_at(SIZES - 1);

pub(crate) const fn size_at(index: usize) -> usize {
    SMALLEST << index
}

/// How this crate's kernels carry out a collective. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank sends to each other at once, with a flag in every word. It has the least latency.
    Lines,
    /// An all-reduce as a reduce-scatter and an all-gather by `Lines`, in one kernel.
    LinesTwoShot,
    /// Each rank sends plain data, and then one flag.
    Bulk,
    /// An all-reduce as a reduce-scatter and an all-gather by `Bulk`, in one kernel.
    BulkTwoShot,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 4] = [
        Self::Lines,
        Self::LinesTwoShot,
        Self::Bulk,
        Self::BulkTwoShot,
    ];

    pub(crate) fn uses_lines(self) -> bool {
        matches!(self, Self::Lines | Self::LinesTwoShot)
    }

    pub(crate) fn is_two_shot(self) -> bool {
        matches!(self, Self::LinesTwoShot | Self::BulkTwoShot)
    }

    /// Itself, or its one-shot form if `collective` has no other.
    pub(crate) fn for_collective(self, collective: Collective) -> Self {
        match collective {
            Collective::AllReduce => self,
            _ if self.uses_lines() => Self::Lines,
            _ => Self::Bulk,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

impl Collective {
    pub const ALL: [Self; 4] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
    ];

    pub fn name(self) -> &'static str {
        ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"][self as usize]
    }

    pub fn sums(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }

    /// How many times the count `send` and `recv` hold.
    pub fn parts(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllReduce => (1, 1),
            Self::AllGather => (1, ranks),
            Self::ReduceScatter => (ranks, 1),
            Self::AllToAll => (ranks, ranks),
        }
    }

    pub fn algorithms(self) -> impl Iterator<Item = Algorithm> {
        Algorithm::ALL
            .into_iter()
            .filter(move |&algorithm| algorithm.for_collective(self) == algorithm)
    }
}

/// The slowest rank's microseconds at one size; infinite for what was not timed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timings {
    /// From a graph, where the least else hides the differences.
    pub ours: [f32; Algorithm::ALL.len()],
    /// The best of those, queued on a stream.
    pub queued: f32,
    /// Queued likewise: on plain memory, and on windows.
    pub nccl: [f32; 2],
}

impl Timings {
    pub const NONE: Self = Self {
        ours: [f32::INFINITY; Algorithm::ALL.len()],
        queued: f32::INFINITY,
        nccl: [f32::INFINITY; 2],
    };

    pub fn best(&self) -> (Algorithm, f32) {
        let timed = Algorithm::ALL.into_iter().zip(self.ours);
        timed
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .expect("there are algorithms")
    }
}

/// By collective and size.
pub(crate) type Table = [[Timings; SIZES]; Collective::ALL.len()];

/// What a [`Fast`](crate::Fast) uses for each collective, size and kind of memory. It is the same on
/// all ranks. Print it to see the choices, and the timings behind them.
#[derive(Clone, Debug)]
pub struct Choices {
    options: Options,
    basis: Basis,
}

#[derive(Clone, Debug)]
enum Basis {
    Nccl(String),
    Fixed(Algorithm),
    Timed(Box<Table>),
}

impl Choices {
    pub(crate) fn nccl(options: Options, reason: String) -> Self {
        Self {
            options,
            basis: Basis::Nccl(reason),
        }
    }

    pub(crate) fn fixed(options: Options, algorithm: Algorithm) -> Self {
        Self {
            options,
            basis: Basis::Fixed(algorithm),
        }
    }

    pub(crate) fn timed(options: Options, table: Box<Table>) -> Self {
        Self {
            options,
            basis: Basis::Timed(table),
        }
    }

    /// Why every collective goes to NCCL, if this crate's own cannot run on the comm.
    pub fn why_nccl(&self) -> Option<&str> {
        match &self.basis {
            Basis::Nccl(reason) => Some(reason),
            _ => None,
        }
    }

    /// Our algorithm for a call whose larger buffer has `bytes`, or none for NCCL. `in_windows` takes
    /// time, so it is asked only if it matters.
    #[inline]
    pub(crate) fn pick(
        &self,
        collective: Collective,
        bytes: usize,
        in_windows: impl FnOnce() -> bool,
    ) -> Option<Algorithm> {
        let table = match &self.basis {
            Basis::Nccl(_) => return None,
            Basis::Fixed(algorithm) => return Some(algorithm.for_collective(collective)),
            Basis::Timed(table) => table,
        };
        // The nearest size that was timed.
        let index = (bytes.saturating_add(bytes / 3) / SMALLEST).max(1).ilog2() as usize;
        let timings = &table[collective as usize][index.min(SIZES - 1)];

        let wins = timings.nccl.map(|nccl| timings.queued <= nccl);
        let is_faster = || wins[usize::from(wins[0] != wins[1] && in_windows())];
        (self.must_be_ours(collective) || (index < SIZES && is_faster())).then(|| timings.best().0)
    }

    fn must_be_ours(&self, collective: Collective) -> bool {
        self.options.excludes_nccl() || (self.options.exact_sums && collective.sums())
    }

    fn show(&self, table: &Table, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:24}{:>52}{:>39}",
            "GPU time in µs", "from a graph", "queued on a stream"
        )?;
        write!(f, "{:<15}{:>9}", "collective", "bytes")?;
        for algorithm in Algorithm::ALL {
            write!(f, "{:>13}", format!("{algorithm:?}"))?;
        }
        write!(
            f,
            "{:>13}{:>13}{:>13}  choice",
            "the best", "NCCL", "on windows"
        )?;
        let mut holds_back = false;
        for (collective, row) in Collective::ALL.into_iter().zip(table) {
            let choice = |bytes| {
                let [plain, windows] = [false, true].map(|in_windows| {
                    let ours = self.pick(collective, bytes, || in_windows);
                    ours.map_or("NCCL".to_owned(), |algorithm| format!("{algorithm:?}"))
                });
                if plain == windows {
                    plain
                } else {
                    format!("{plain}; on windows {windows}")
                }
            };
            for (index, timings) in row.iter().enumerate() {
                write!(f, "\n{:<15}{:>9}", collective.name(), size_at(index))?;
                for time in timings
                    .ours
                    .iter()
                    .chain([&timings.queued])
                    .chain(&timings.nccl)
                {
                    match time.is_finite() {
                        true => write!(f, "{time:>13.2}")?,
                        false => write!(f, "{:>13}", "-")?,
                    }
                }
                let is_slower = timings.nccl.iter().any(|&nccl| nccl < timings.queued);
                let is_held = is_slower && self.must_be_ours(collective);
                holds_back |= is_held;
                write!(
                    f,
                    "  {}{}",
                    choice(size_at(index)),
                    if is_held { " *" } else { "" }
                )?;
            }
            write!(
                f,
                "\n{:<15}{:>9}{:91}  {}",
                collective.name(),
                "more",
                "",
                choice(usize::MAX)
            )?;
        }
        match (holds_back, self.options.kernels_only) {
            (false, _) => Ok(()),
            (true, true) => write!(f, "\n* NCCL is faster, but `kernels_only` is on"),
            (true, false) => write!(
                f,
                "\n* NCCL is faster, but rounds differently: `exact_sums(false)` allows it"
            ),
        }
    }
}

impl fmt::Display for Choices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.basis {
            Basis::Nccl(reason) => write!(f, "NCCL for everything, because {reason}"),
            Basis::Fixed(algorithm) => write!(f, "{algorithm:?} at every size, as the options ask"),
            Basis::Timed(table) => self.show(table, f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `Lines` wins below 64 KiB and `Bulk` from there on, where NCCL on windows beats both.
    fn choices(options: Options) -> Choices {
        let row = std::array::from_fn(|index| {
            let (lines, windows) = if size_at(index) < 64 << 10 {
                (1.0_f32, 9.0)
            } else {
                (4.0, 2.0)
            };
            Timings {
                ours: [lines, f32::INFINITY, 3.0, f32::INFINITY],
                queued: lines.min(3.0),
                nccl: [9.0, windows],
            }
        });
        Choices::timed(options, Box::new([row; 4]))
    }

    #[test]
    fn a_call_gets_the_winner_at_the_nearest_size() {
        let choices = choices(Options::new());
        let pick = |bytes, in_windows| choices.pick(Collective::AllGather, bytes, || in_windows);
        assert_eq!(pick(2, false), Some(Algorithm::Lines));
        assert_eq!(pick(40 << 10, true), Some(Algorithm::Lines));
        assert_eq!(pick(56 << 10, false), Some(Algorithm::Bulk));
        assert_eq!(pick(56 << 10, true), None);
        assert_eq!(pick(LARGEST, false), Some(Algorithm::Bulk));
        assert_eq!(pick(2 * LARGEST, false), None);
        assert!(choices.to_string().contains("Bulk; on windows NCCL"));
    }

    #[test]
    fn no_timing_hands_an_exact_sum_to_nccl() {
        for bytes in [1 << 20, usize::MAX] {
            let pick = |options| choices(options).pick(Collective::AllReduce, bytes, || true);
            assert_eq!(pick(Options::new()), Some(Algorithm::Bulk));
            assert_eq!(pick(Options::new().exact_sums(false)), None);
            assert_eq!(
                pick(Options::new().exact_sums(false).kernels_only(true)),
                Some(Algorithm::Bulk)
            );
        }
        assert!(
            choices(Options::new())
                .to_string()
                .ends_with("`exact_sums(false)` allows it")
        );
    }
}
