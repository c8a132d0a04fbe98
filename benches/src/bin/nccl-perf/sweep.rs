//! The table of nccl-tests: each collective's time, bandwidth and wrong elements at each size.

use std::time::Instant;

use anyhow::{Result, ensure};
use nccl::{Comm, DType, Op};

use crate::args::Sweep;
use crate::buffers::Pair;
use crate::case::{Case, Collective, ROOT};
use crate::check::count_wrong;
use crate::ranks::{meet, total};
use crate::run::Launch;
use crate::threads;

/// nccl-tests rounds each rank's part down to a multiple of this, and NCCL is slower on others.
const PART_ALIGNMENT: usize = 16;
const ABSENT: &str = "N/A";

pub fn run(args: &Sweep) -> Result<()> {
    let Sweep {
        min_bytes,
        max_bytes,
        ..
    } = *args;
    ensure!(
        min_bytes <= max_bytes,
        "-b is {min_bytes} bytes, which is more than -e's {max_bytes}"
    );
    let wrong = if args.threads > 1 {
        threads::prepare(args.threads)?;
        threads::run(args.threads, |comm| all_tables(comm, args))?
    } else {
        let comm = Comm::from_env()?;
        let wrong = all_tables(&comm, args).inspect_err(|_| comm.abort())?;
        comm.finalize()?;
        wrong
    };
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(())
}

fn say(comm: &Comm, line: String) {
    if comm.rank() == 0 {
        println!("{line}");
    }
}

/// Gives the number of wrong elements.
fn all_tables(comm: &Comm, args: &Sweep) -> Result<u64> {
    let mut pair = Pair::new(comm, args.max_bytes)?;
    let Sweep {
        calls,
        warmups,
        checks,
        replays,
        ..
    } = args;
    say(
        comm,
        format!(
            "# NCCL {}, {} ranks; at each size {warmups} warm-up, {calls} timed and {checks} checked calls",
            nccl::version()?,
            comm.size(),
        ),
    );
    if *replays > 0 {
        say(
            comm,
            format!("# The timed calls are a graph, replayed {replays} time(s)"),
        );
    }
    let gpu = format!("GPU {}, {}", comm.device(), comm.context().name()?);
    for (peer, gpu) in comm.exchange(gpu.as_bytes())?.iter().enumerate() {
        say(
            comm,
            format!("# Rank {peer}: {}", String::from_utf8_lossy(gpu)),
        );
    }
    args.collective
        .iter()
        .map(|&(name, collective)| table(comm, &mut pair, args, name, collective))
        .sum()
}

fn table(
    comm: &Comm,
    pair: &mut Pair,
    args: &Sweep,
    name: &str,
    collective: Collective,
) -> Result<u64> {
    say(
        comm,
        format!("#\n# {name:<46}{:^38}{:^38}", "out-of-place", "in-place")
            .trim_end()
            .to_owned(),
    );
    for (case, side) in [
        (
            ["size", "count", "type", "redop", "root"],
            ["time", "algbw", "busbw", "#wrong"],
        ),
        (
            ["(B)", "(elements)", "", "", ""],
            ["(us)", "(GB/s)", "(GB/s)", ""],
        ),
    ] {
        say(
            comm,
            line(
                '#',
                case.map(String::from),
                [side.map(String::from), side.map(String::from)],
            ),
        );
    }

    let ops = if collective.reduces() {
        &args.ops[..]
    } else {
        &[("none", Op::Sum)]
    };
    let root = if collective.has_root() {
        ROOT as isize
    } else {
        -1
    };
    let mut totals = Totals::default();
    for &(dtype_name, dtype) in &args.dtypes {
        for &(op_name, op) in ops {
            for case in cases(args, collective, dtype, op, comm.size()) {
                let out_of_place = measure(comm, pair, args, case, &mut totals)?;
                let in_place = match collective.works_in_place() {
                    true => measure(
                        comm,
                        pair,
                        args,
                        Case {
                            in_place: true,
                            ..case
                        },
                        &mut totals,
                    )?,
                    false => [ABSENT; 4].map(String::from),
                };
                let case = [
                    case.bytes().to_string(),
                    case.count.to_string(),
                    dtype_name.to_owned(),
                    op_name.to_owned(),
                    root.to_string(),
                ];
                say(comm, line(' ', case, [out_of_place, in_place]));
            }
        }
    }

    let verdict = match totals.wrong {
        _ if args.checks == 0 => "not checked".to_owned(),
        0 => "0 OK".to_owned(),
        wrong => format!("{wrong} FAILED"),
    };
    let mean = totals.buses.iter().sum::<f64>() / totals.buses.len() as f64;
    say(
        comm,
        format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {mean:.4}"),
    );
    Ok(totals.wrong)
}

fn line(first: char, case: [String; 5], sides: [[String; 4]; 2]) -> String {
    let [size, count, dtype, op, root] = case;
    let sides = sides.map(|[time, algorithm, bus, wrong]| {
        format!(" {time:>11} {algorithm:>8} {bus:>8} {wrong:>7}")
    });
    let line = format!(
        "{first}{size:>12} {count:>12} {dtype:>9} {op:>6} {root:>4}{}",
        sides.concat()
    );
    line.trim_end().to_owned()
}

fn cases(args: &Sweep, collective: Collective, dtype: DType, op: Op, ranks: usize) -> Vec<Case> {
    let case = |bytes| {
        let mut case = Case::new(collective, dtype, op, ranks, bytes);
        if collective.is_divided() && case.part_bytes() > PART_ALIGNMENT {
            case.count -= case.count % (PART_ALIGNMENT / dtype.size());
        }
        case
    };
    let mut cases: Vec<_> =
        std::iter::successors(Some(args.min_bytes), |bytes| bytes.checked_mul(args.factor))
            .take_while(|&bytes| bytes <= args.max_bytes)
            .map(case)
            .collect();
    cases.dedup();
    cases
}

#[derive(Default)]
struct Totals {
    wrong: u64,
    buses: Vec<f64>,
}

/// The four cells of one case. Its time is the mean over the ranks.
fn measure(
    comm: &Comm,
    pair: &mut Pair,
    args: &Sweep,
    case: Case,
    totals: &mut Totals,
) -> Result<[String; 4]> {
    // SAFETY: the pair is borrowed for longer, and each run waits for its work.
    let checked = [(case, unsafe { pair.regions() })];
    let (launch, units) = match args.replays {
        0 => (Launch::Eager, args.calls),
        replays => (Launch::Graph(args.calls), replays),
    };
    let mut run = pair.run(comm, case, launch)?;
    run(args.warmups)?;
    meet(comm)?;
    let start = Instant::now();
    run(units)?;
    let nanoseconds = total(comm, start.elapsed().as_nanos() as u64)?;
    let calls = units as f64 * launch.calls_in_a_unit() as f64;
    let microseconds = nanoseconds as f64 / 1e3 / case.ranks as f64 / calls;
    let (algorithm, bus) = case.bandwidths(microseconds);

    // Several calls in place would feed each other, so the graph that is checked has one.
    if case.in_place && launch != Launch::Eager {
        drop(run);
        run = pair.run(comm, case, Launch::Graph(1))?;
    }
    let wrong = (0..args.checks)
        .map(|seed| count_wrong(comm, &checked, seed, || run(1)))
        .sum::<Result<u64>>()?;
    totals.wrong += wrong;
    totals.buses.push(bus);
    Ok([
        format!("{microseconds:.2}"),
        format!("{algorithm:.2}"),
        format!("{bus:.2}"),
        if args.checks == 0 {
            ABSENT.to_owned()
        } else {
            wrong.to_string()
        },
    ])
}
