//! The `parity` suite: every collective to completion, through this crate and through raw NCCL.

use anyhow::{Context, Result};

use super::bench::{Bench, Side, keep};
use super::report::{Row, all, geometric_mean, lowest};
use super::{Description, Mode, Suite};
use crate::args::Compare;
use crate::buffers::Pair;
use crate::case::{Case, Collective};
use crate::check::count_wrong;
use crate::run::Launch;

pub const SUITE: Description = Description {
    method: "Comm against raw NCCL, on the same memory and stream. A batch of calls ends with \
             comm.wait() for ours, and a stream synchronise for raw.",
    ranks: &[2, 4],
    usual_modes: &[Mode::Eager],
    modes: &[Mode::Eager],
    has_cases: |args, ranks| !cases(args, ranks).is_empty(),
    run,
    verdict: |rows| {
        let mean = geometric_mean(rows.iter().map(|row| row.speedup()));
        all([(format!("mean {mean:.3}x"), true), lowest(rows, 1.0 / 1.03)])
    },
};

/// A batch moves about this much, so that it takes milliseconds.
const BATCH_BYTES: usize = 256 << 20;
/// Few enough that the GPU's launch queue never fills.
const MOST_CALLS: usize = 100;
/// Where the host sets the pace, batches differ by more than the target allows, so it takes many.
const MILLISECONDS_IF_SMALL: usize = 60;
const MILLISECONDS_IF_LARGE: usize = 15;
/// Checking larger cases would take longer than timing them.
const LARGEST_CHECKED: usize = 16 << 20;

fn cases(args: &Compare, ranks: usize) -> Vec<Case> {
    args.sized_cases(
        &Collective::ALL.map(|(_, collective)| collective),
        ranks,
        [8, 1 << 30],
        8,
    )
}

fn run(bench: &Bench, _: Mode) -> Result<()> {
    let cases = cases(bench.args, bench.comm.size());
    let pair = Pair::new(
        bench.comm,
        cases.iter().map(Case::bytes).fold(0, usize::max),
    )?;
    let pair = keep(pair);
    for case in cases {
        race(bench, pair, case).context(case)?;
    }
    Ok(())
}

fn race(bench: &Bench, pair: &mut Pair, case: Case) -> Result<()> {
    // SAFETY: the pair is never freed.
    let regions = unsafe { pair.regions() };
    let sides = vec![
        Side::new("ours", (), pair.run(bench.comm, case, Launch::Eager)?),
        Side::new(
            "raw NCCL",
            (),
            bench.raw.collective(case, regions, Launch::Eager)?,
        ),
    ];
    let calls = (BATCH_BYTES / case.bytes()).clamp(1, MOST_CALLS);
    let milliseconds = if calls == MOST_CALLS {
        MILLISECONDS_IF_SMALL
    } else {
        MILLISECONDS_IF_LARGE
    };
    let timed = bench.race(
        sides,
        bench.turns(calls, calls, milliseconds),
        |(), seed, run| match case.bytes() <= LARGEST_CHECKED {
            true => count_wrong(bench.comm, &[(case, regions)], seed, || run(1)),
            false => Ok(0),
        },
    )?;
    let (ours, raw) = timed.split_at(1);
    bench.report(Row::new(
        Suite::Parity,
        case.to_string(),
        case.ranks,
        Mode::Eager,
        ours,
        raw,
    ));
    Ok(())
}
