//! One rank of a job in which something goes wrong, or in which nothing must seem to.
//!
//! It reports what happens to it; `tests/faults.rs` judges that.

mod disagreement;
mod endurance;
mod harm;
mod loss;
mod overrun;
mod schedule;
mod timing;

use anyhow::{Result, ensure};
use clap::Parser;
use nccl::{Comm, Config, Op};

#[derive(Parser)]
enum Scenario {
    /// A rank is lost in a loop of all-reduces, and the others recover
    Lose(loss::Lose),
    /// No rank, but a benchmark: starts many `lose` jobs and prints how long they took
    Time(timing::Time),
    /// Rank 0 queues 100,000 collectives against a stopped peer, and another thread aborts it
    Flood,
    /// One thread drives two ranks that disagree
    OneDriver,
    /// The last rank dies while rank 0 is in a cudarc copy, so that no call can return the failure
    Uncollected {
        /// Drops the comm before the copy
        #[arg(long)]
        dropped: bool,
        /// Shares resources with a comm that is idle
        #[arg(long)]
        shared: bool,
    },
    /// Rank 1 dies while rank 0 is blocked on a full stream, after `phase` other calls
    FullStream { phase: usize },
    /// Rank 1 dies while rank 0 is long busy on the host
    Checkpoint,
    /// The same with stuck work, on a comm that is set not to end the process for that
    Unheeded,
    /// A 2 by 2 mesh loses a rank, recovers and splits again
    Mesh,
    /// Ranks that are threads use windows, and one stalls
    StalledThread { ranks: usize },
    /// The last rank makes a call that differs
    Disagree { what: disagreement::What },
    /// Two ranks that are threads disagree on a call that writes straight into the other's memory
    Overrun {
        call: overrun::Call,
        /// They agree, but one runs its calls only after the other has been aborted
        #[arg(long)]
        late: bool,
    },
    /// Like a late `overrun`, on a comm and a child of it that share their connections
    SharedOverrun,
    /// Two ranks that are threads recover while one has yet to run a call that writes into the other
    LateWriter {
        /// The call is on a child of the comm that recovers
        #[arg(long)]
        child: bool,
    },
    /// A seeded fault at a seeded moment
    Schedule { seed: u64 },
    /// Healthy work that must raise no alarm and leak nothing
    Endure {
        work: endurance::Work,
        rounds: usize,
    },
}

fn main() -> Result<()> {
    match Scenario::parse() {
        Scenario::Lose(lose) => lose.run(),
        Scenario::Time(time) => time.run(),
        Scenario::Flood => loss::flood(),
        Scenario::Uncollected { dropped, shared } => loss::uncollected(dropped, shared),
        Scenario::OneDriver => loss::one_driver(),
        Scenario::FullStream { phase } => loss::full_stream(phase),
        Scenario::Checkpoint => loss::checkpoint(),
        Scenario::Unheeded => loss::unheeded(),
        Scenario::Mesh => loss::mesh(),
        Scenario::StalledThread { ranks } => loss::stalled_thread(ranks),
        Scenario::Disagree { what } => disagreement::run(what),
        Scenario::Overrun { call, late } => overrun::run(call, late),
        Scenario::SharedOverrun => overrun::shared(),
        Scenario::LateWriter { child } => overrun::late_writer(child),
        Scenario::Schedule { seed } => schedule::run(seed),
        Scenario::Endure { work, rounds } => endurance::run(work, rounds),
    }
}

/// A number that `nccl run` has given this process, for use before there is a comm.
fn launched(variable: &str) -> usize {
    std::env::var(variable).unwrap().parse().unwrap()
}

fn job_rank() -> usize {
    launched("NCCL_RS_RANK")
}

/// Runs a job whose ranks are threads of this process.
fn on_threads(
    ranks: usize,
    config: &Config,
    run: impl Fn(&Comm) -> Result<()> + Sync,
) -> Result<()> {
    let comms = nccl_tests::gpu::in_process(ranks, config)?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(|| run(comm))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

/// Sums the ranks' numbers in `values`. A wrong sum that is passed off as right is no `nccl::Error`.
fn checked_sum<K>(comm: &Comm, values: &mut nccl::Buffer<u32, K>) -> Result<()> {
    comm.stream()
        .memcpy_htod(&vec![comm.rank() as u32 + 1; values.len()], values)?;
    comm.all_reduce_in_place(values, Op::Sum)?;
    let sum: u32 = (1..=comm.size() as u32).sum();
    ensure!(
        comm.download(values)?.iter().all(|&value| value == sum),
        "WRONG RESULT"
    );
    Ok(())
}

/// The comm's failure that `result` must be.
fn failure_of<T>(result: Result<T>) -> Result<nccl::Error> {
    result
        .err()
        .ok_or_else(|| anyhow::anyhow!("WRONG RESULT: the call succeeded"))?
        .downcast()
}
