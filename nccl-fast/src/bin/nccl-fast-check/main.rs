//! Checks `nccl-fast` on this machine, under any launcher or with ranks as threads.

mod cases;
mod plan;
mod refusals;
mod stress;

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config};
use nccl_fast::Fast;

/// Checks the results of nccl-fast's collectives on this machine
#[derive(Parser)]
struct Args {
    /// Run this many ranks as threads, which take the GPUs in turn
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    threads: Option<u8>,
    /// Draw other sizes
    #[arg(long, global = true, default_value_t = 1)]
    seed: u64,
    #[command(subcommand)]
    check: Check,
}

#[derive(Subcommand)]
enum Check {
    /// Print what is chosen for each collective and size, and the timings
    Choices,
    /// Compare each call with the host's arithmetic, and try bad arguments and a disagreement
    Cases,
    /// Leave a rank out of a call, and wait for the timeout to end the kernels
    Absent,
    /// Make calls of each kernel back to back, with random delays, sizes and data, eager and from a graph
    Stress {
        /// How many of each, in each mode
        #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
        calls: u32,
    },
}

fn main() -> Result<()> {
    let args = Args::parse();
    let run = |comm: &Comm| match args.check {
        Check::Choices => Ok(say(comm, Fast::new(comm)?.choices())?),
        Check::Cases => cases::run(comm, args.seed),
        Check::Absent => refusals::absent_rank(comm),
        Check::Stress { calls } => stress::run(comm, args.seed, calls),
    };
    let Some(threads) = args.threads else {
        return run(&Comm::from_env()?);
    };
    let gpus = (0..nccl::device_count()?.min(threads.into())).map(CudaContext::new);
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    let contexts: Vec<_> = gpus.into_iter().cycle().take(threads.into()).collect();
    let comms = Comm::from_contexts(&contexts, &Config::new())?;
    std::thread::scope(|scope| {
        let rank = |comm: Comm| {
            // The first to fail makes the others fail too, so each says why.
            scope.spawn(move || {
                run(&comm).inspect_err(|error| eprintln!("rank {}: {error:#}", comm.rank()))
            })
        };
        let ranks: Vec<_> = comms.into_iter().map(rank).collect();
        ranks
            .into_iter()
            .try_for_each(|rank| rank.join().map_err(|_| anyhow!("a rank panicked"))?)
    })
}

/// Keeps one rank's allocations and copies apart from another's kernels, which on a shared GPU they
/// would wait for.
fn meet(comm: &Comm) -> nccl::Result<()> {
    comm.exchange(&[]).map(drop)
}

/// Prints once all ranks have come this far.
fn say(comm: &Comm, text: impl std::fmt::Display) -> nccl::Result<()> {
    meet(comm)?;
    if comm.rank() == 0 {
        println!("{text}");
    }
    Ok(())
}
