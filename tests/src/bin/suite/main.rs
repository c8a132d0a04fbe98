//! The cases that every rank of a job runs together, all in one job since a real one starts slowly.

mod collectives;
mod completions;
mod drop_orders;
mod graphs;
mod groups;
mod lifecycle;
mod memory;
mod model;
mod refusals;
mod registered;
mod symmetric;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use nccl::{Comm, Config};
use nccl_tests::errors::refusal;
use nccl_tests::gpu::{eventually, in_process, is_simulated, simulated_objects};

/// A case's name, and what each rank does in it.
type Case = (&'static str, fn(&Comm) -> Result<()>);

/// Lists a module's cases.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((concat!(module_path!(), "::", stringify!($case)), $case)),*];
    };
}
use cases;

/// Runs the suite as one rank of the job that started it, or as all ranks of a job of its own.
#[derive(Parser)]
struct Args {
    /// Makes this many ranks in this process, each on a thread
    #[arg(long)]
    threads: Option<usize>,
    /// Runs only the cases whose names contain one of these
    filters: Vec<String>,
}

fn run(comm: &Comm, filters: &[String]) -> Result<()> {
    let modules = [
        collectives::CASES,
        groups::CASES,
        refusals::CASES,
        memory::CASES,
        registered::CASES,
        completions::CASES,
        graphs::CASES,
        symmetric::CASES,
        lifecycle::CASES,
        drop_orders::CASES,
    ];
    let is_chosen = |(name, _): &&Case| {
        filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
    };
    let chosen: Vec<_> = modules.into_iter().flatten().filter(is_chosen).collect();
    ensure!(!chosen.is_empty(), "no case matches {filters:?}");
    let mut passed = chosen.len();
    for (name, case) in &chosen {
        let start = Instant::now();
        let outcome = match case(comm).and_then(|()| Ok(comm.wait()?)) {
            Ok(()) => format!("ok ({:.2?})", start.elapsed()),
            Err(error) if is_for_want_of_gin(comm, &error)? => {
                passed -= 1;
                "NOT RUN: from NCCL 2.29, windows across nodes need GIN".to_owned()
            }
            Err(error) => return Err(error.context(format!("{name} on {comm:?}"))),
        };
        comm.exchange(&[])?;
        if comm.rank() == 0 {
            println!("{name} ... {outcome}");
        }
    }
    if comm.rank() == 0 {
        println!(
            "{passed} cases passed on {} ranks with NCCL {}",
            comm.size(),
            nccl::version()?
        );
    }
    Ok(())
}

fn is_for_want_of_gin(comm: &Comm, error: &anyhow::Error) -> Result<bool> {
    let is_no_window = matches!(
        error.downcast_ref(),
        Some(nccl::Error::Unsupported { call: "window", .. })
    );
    Ok(is_no_window
        && nccl::version()? >= nccl::Version::new(2, 29, 0)
        && comm.lsa_team()?.size() < comm.size())
}

fn main() -> Result<()> {
    let Args { threads, filters } = Args::parse();
    let comms = match threads {
        None => vec![Comm::from_env()?],
        Some(ranks) => in_process(ranks, &Config::new())?,
    };
    std::thread::scope(|scope| {
        for comm in &comms {
            // The other ranks of this process would wait for one that failed until the timeout.
            scope.spawn(|| {
                match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    run(comm, &filters).unwrap()
                })) {
                    Ok(()) => {}
                    Err(_) => std::process::abort(),
                }
            });
        }
    });
    // One after another from one thread, which NCCL must not deadlock on.
    comms.into_iter().try_for_each(Comm::finalize)?;

    if is_simulated() {
        for kind in [
            c"comm",
            c"redop",
            c"registration",
            c"window",
            c"devcomm",
            c"empty group",
            c"graph",
            c"stream",
            c"event",
        ] {
            eventually(&format!("no {kind:?} is left"), || {
                simulated_objects(kind) == Some(0)
            });
        }
    }
    Ok(())
}

/// A comm of the same ranks, for a case that ends or spoils one.
fn twin(comm: &Comm) -> Result<Comm> {
    Ok(comm.split(Some(0), 0)?.expect("it has a color"))
}

/// The sum of all ranks' numbers, counted from 1.
fn rank_sum(comm: &Comm) -> u32 {
    (1..=comm.size() as u32).sum()
}

/// Shows that `comm` works.
fn sums_rightly(comm: &Comm) -> Result<()> {
    let mut values = comm.stream().clone_htod(&[comm.rank() as u32 + 1; 64])?;
    comm.all_reduce_in_place(&mut values, nccl::Op::Sum)?;
    assert_eq!(comm.download(&values)?, [rank_sum(comm); 64]);
    Ok(())
}

/// The next rank round the ring, and the previous one.
fn neighbours(comm: &Comm) -> (usize, usize) {
    (
        (comm.rank() + 1) % comm.size(),
        (comm.rank() + comm.size() - 1) % comm.size(),
    )
}
