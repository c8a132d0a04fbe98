//! The `parity` suite: every collective to completion, through this crate and through raw NCCL.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nccl::{DType, Op};

use crate::args::Compare;
use crate::case::{Case, Collective};
use crate::compare::{Row, Table};
use crate::rank::Rank;
use crate::raw::{self, RawComm};
use crate::threads;

pub const METHOD: &str = "\
Buffers against raw NCCL, on the same ranks, memory and stream; f32, out of place.
The sides take turns. Each times a batch of calls and then one completion: comm.wait() for
ours, a stream synchronise for raw. Times are for one call: medians of the slowest rank.";

const SMALLEST: usize = 8;
const STEP: usize = 8;
/// A batch moves about this much, so that it takes milliseconds.
const BATCH_BYTES: usize = 256 << 20;
/// Few enough that the GPU's launch queue never fills.
const MOST_CALLS: usize = 100;
const FEWEST_BATCHES: usize = 6;
/// A case gets more batches until both sides together have taken this long.
const CASE_TIME: Duration = Duration::from_millis(80);
/// Checking larger cases would take longer than timing them.
const LARGEST_CHECKED: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
enum Side {
    Ours,
    Raw,
}

pub fn run(args: &Compare, table: &Table) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for &ranks in &args.ranks {
        let (id, clock) = (raw::unique_id()?, Clock::new(ranks));
        rows.extend(threads::run(ranks, args.max_bytes, |rank| {
            let raw = RawComm::beside(rank.comm, id)?;
            let mut rows = Vec::new();
            for (name, collective) in Collective::ALL {
                for case in cases(args, collective, ranks) {
                    let name = format!("{name} {} B", case.bytes());
                    let row = race(rank, &raw, &clock, &case, &name).context(name)?;
                    if rank.comm.rank() == 0 {
                        table.row(&row);
                    }
                    rows.push(row);
                }
            }
            raw.destroy()?;
            Ok(rows)
        })?);
    }
    Ok(rows)
}

/// Each step from the smallest size to the largest or, with a seed, a size between it and the last.
fn cases(args: &Compare, collective: Collective, ranks: usize) -> Vec<Case> {
    let steps = std::iter::successors(Some(SMALLEST), |bytes| Some(bytes * STEP))
        .take_while(|&bytes| bytes < args.max_bytes)
        .chain([args.max_bytes]);
    let case = |bytes| Case::new(collective, DType::F32, Op::Sum, ranks, bytes);
    let mut random = args.seed.map(|seed| fastrand::Rng::with_seed(seed as u64));
    let (mut cases, mut below) = (Vec::new(), SMALLEST.min(args.max_bytes));
    for (index, step) in steps.enumerate() {
        let bytes = random
            .as_mut()
            .map_or(step, |random| random.usize(below..=step));
        let mut case = case(bytes);
        if random.is_some() && index % 2 == 1 && case.count.is_multiple_of(2) {
            case.count -= 1;
        }
        cases.push(case);
        below = step;
    }
    cases.dedup();
    cases
}

fn race(rank: &mut Rank, raw: &RawComm, clock: &Clock, case: &Case, name: &str) -> Result<Row> {
    let run = |rank: &mut Rank, side, calls| match side {
        Side::Ours => rank.run(case, calls),
        // SAFETY: `raw` was made beside this rank's comm. All ranks have the same cases, and
        // decide when to stop by the same times.
        Side::Raw => unsafe { raw.run(rank, case, calls) },
    };
    let me = rank.comm.rank();
    for side in [Side::Ours, Side::Raw] {
        // NCCL connects, and so allocates, in a first call. No kernel may be queued then.
        clock.slowest(me, || run(rank, side, 1))?;
        if case.bytes() <= LARGEST_CHECKED {
            let wrong = rank.check(case, 0, |rank| run(rank, side, 1))?;
            ensure!(wrong == 0, "{side:?} gave {wrong} wrong elements");
        }
    }

    let calls = (BATCH_BYTES / case.bytes()).clamp(1, MOST_CALLS);
    let mut times = [Vec::new(), Vec::new()];
    while times[0].len() < FEWEST_BATCHES || times.iter().flatten().sum::<Duration>() < CASE_TIME {
        // Each side follows itself as often as it follows the other.
        for side in [Side::Ours, Side::Raw, Side::Raw, Side::Ours] {
            times[side as usize].push(clock.slowest(me, || run(rank, side, calls))?);
        }
    }
    let batches = times[0].len();
    let [ours_us, baseline_us] = times.map(|mut times| {
        times.sort();
        let median = (times[batches / 2 - 1] + times[batches / 2]) / 2;
        median.as_secs_f64() * 1e6 / calls as f64
    });
    Ok(Row {
        suite: "parity",
        case: name.to_owned(),
        ranks: case.ranks,
        mode: "eager",
        ours_us,
        baseline: "raw NCCL",
        baseline_us,
        calls,
        batches,
    })
}

/// Starts the ranks together, and tells all of them how long the slowest took.
struct Clock {
    arrivals: AtomicUsize,
    nanoseconds: Vec<AtomicU64>,
}

impl Clock {
    fn new(ranks: usize) -> Self {
        Self {
            arrivals: AtomicUsize::new(0),
            nanoseconds: (0..ranks).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// A barrier that does not sleep, since waking a thread takes as long as several calls.
    fn meet(&self) {
        let arrived = self.arrivals.fetch_add(1, SeqCst) + 1;
        let complete = arrived.next_multiple_of(self.nanoseconds.len());
        while self.arrivals.load(SeqCst) < complete {
            std::thread::yield_now();
        }
    }

    fn slowest(&self, rank: usize, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.meet();
        let start = Instant::now();
        work()?;
        self.nanoseconds[rank].store(start.elapsed().as_nanos() as u64, SeqCst);
        self.meet();
        let times = self.nanoseconds.iter().map(|time| time.load(SeqCst));
        Ok(Duration::from_nanos(times.fold(0, u64::max)))
    }
}
