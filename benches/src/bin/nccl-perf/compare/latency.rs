//! The `latency` suite: our low-latency collectives against NCCL's best.

use anyhow::{Context, Result};
use nccl::{AsDType, Symmetric};

use super::bench::{Bench, Side, keep};
use super::race::Turns;
use super::report::{Row, all, geometric_mean, lowest, means};
use super::{Description, Mode, Suite};
use crate::args::Compare;
use crate::buffers::Pair;
use crate::case::{Case, Collective};
use crate::check::Regions;
use crate::run::{self, Run};

pub const SUITE: Description = Description {
    method: "nccl-fast against raw NCCL, each on plain buffers and on windows; the faster of each \
             counts. A batch is 200 calls, or 4 replays of a graph of 50, and one completion.",
    ranks: &[2, 4, 8],
    usual_modes: &[Mode::Eager, Mode::Graph],
    modes: &[Mode::Eager, Mode::Graph],
    has_cases: |args, ranks| !cases(args, ranks).is_empty(),
    run,
    verdict: |rows| all([means(rows, 2.0), lowest(rows, 0.97), on_buffers_alone(rows)]),
};

pub const OURS_ON_BUFFERS: &str = "ours on buffers";
pub const OURS_ON_WINDOWS: &str = "ours on windows";
const COLLECTIVES: [Collective; 4] = [
    Collective::AllReduce,
    Collective::AllGather,
    Collective::ReduceScatter,
    Collective::AllToAll,
];
const LARGEST: usize = 1 << 20;
/// Few enough that the GPU's launch queue never fills.
const CALLS: usize = 200;
const MILLISECONDS: usize = 8;

/// What a program gets that keeps its ordinary buffers. It has no target of its own.
pub fn on_buffers_alone(rows: &[&Row]) -> (String, bool) {
    let speedup = |row: &&Row| {
        let (_, ours_us) = row.sides.iter().find(|side| side.0 == OURS_ON_BUFFERS)?;
        Some(row.baseline_us / ours_us)
    };
    let mean = geometric_mean(rows.iter().filter_map(speedup));
    (format!("mean {mean:.3}x with ours on buffers alone"), true)
}

/// The batches of a suite whose calls take microseconds.
pub fn turns(bench: &Bench, mode: Mode) -> Turns {
    bench.turns(CALLS / mode.launch().calls_in_a_unit(), CALLS, MILLISECONDS)
}

fn cases(args: &Compare, ranks: usize) -> Vec<Case> {
    args.sized_cases(&COLLECTIVES, ranks, [1 << 10, LARGEST], 4)
}

struct Memory {
    plain: Pair,
    windows: Pair<Symmetric>,
    raw_windows: Regions,
}

fn run(bench: &Bench, mode: Mode) -> Result<()> {
    let memory = Memory {
        plain: Pair::new(bench.comm, LARGEST)?,
        windows: Pair::of_windows(bench.comm, LARGEST)?,
        raw_windows: bench.raw_windows(LARGEST)?,
    };
    let memory = keep(memory);
    for case in cases(bench.args, bench.comm.size()) {
        race(bench, memory, case, mode).context(case)?;
    }
    Ok(())
}

fn race(bench: &Bench, memory: &mut Memory, case: Case, mode: Mode) -> Result<()> {
    // SAFETY: the pairs are never freed.
    let (plain, windows) = unsafe { (memory.plain.regions(), memory.windows.regions()) };
    let side = |name, regions, run| Side::new(name, vec![(case, regions)], run);
    let raw = |name, regions| {
        anyhow::Ok(side(
            name,
            regions,
            bench.raw.collective(case, regions, mode.launch())?,
        ))
    };
    let sides = vec![
        side(
            OURS_ON_BUFFERS,
            plain,
            ours(bench, &mut memory.plain, case, mode)?,
        ),
        side(
            OURS_ON_WINDOWS,
            windows,
            ours(bench, &mut memory.windows, case, mode)?,
        ),
        raw("NCCL on buffers", plain)?,
        raw("NCCL on windows", memory.raw_windows)?,
    ];
    let timed = bench.race_calls(sides, turns(bench, mode))?;
    let (ours, raw) = timed.split_at(2);
    bench.report(Row::new(
        Suite::Latency,
        case.to_string(),
        case.ranks,
        mode,
        ours,
        raw,
    ));
    Ok(())
}

fn ours<'a, K>(bench: &'a Bench, pair: &'a mut Pair<K>, case: Case, mode: Mode) -> Result<Run<'a>> {
    let (fast, (send_bytes, recv_bytes)) = (bench.fast()?, case.buffer_bytes());
    run::ours(bench.comm, mode.launch(), pair, move |on, pair, calls| {
        let (send, mut recv) = (
            pair.send.slice(..send_bytes)?,
            pair.recv.slice_mut(..recv_bytes)?,
        );
        let send = &AsDType::new(&send, case.dtype)?;
        let recv = &mut AsDType::new_mut(&mut recv, case.dtype)?;
        (0..calls).try_for_each(|_| match case.collective {
            Collective::AllReduce => fast.on(on).all_reduce(send, recv, case.op),
            Collective::AllGather => fast.on(on).all_gather(send, recv),
            Collective::ReduceScatter => fast.on(on).reduce_scatter(send, recv, case.op),
            Collective::AllToAll => fast.on(on).all_to_all(send, recv),
            other => unreachable!("{other:?} has no low-latency form"),
        })
    })
}
