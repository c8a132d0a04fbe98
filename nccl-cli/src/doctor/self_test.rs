//! The checks that make a comm, with a rank for each GPU and a thread for each rank.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Op, Support};

use super::child::{doing, failed, found};
use super::report::{Finding, counted, size};

/// Elements in an all-reduce, and how many calls are timed.
const ROUNDS: [(usize, u32); 2] = [(1 << 8, 100), (1 << 20, 5)];

pub fn check_device_api() -> Result<()> {
    let comms = start()?;
    doing("asking what the comm's kernels can use");
    let capabilities = on_each(&comms, |comm| Ok(comm.capabilities()?))?.remove(0);
    let ranks = counted(comms.len(), "rank");
    for (feature, support) in [
        ("LSA", capabilities.lsa),
        ("multimem", capabilities.multimem),
        ("GIN", capabilities.gin),
    ] {
        found(match support {
            Support::Available => Finding::ok(format!("{feature} is available to {ranks}")),
            Support::Missing(why) => Finding::note(format!("{feature} is not available: {why}")),
        });
    }
    finish(comms)
}

pub fn check() -> Result<()> {
    let began = Instant::now();
    let comms = start()?;
    found(Finding::ok(format!(
        "started a comm of {} in {:.2?}",
        counted(comms.len(), "rank"),
        began.elapsed()
    )));
    for (count, calls) in ROUNDS {
        let bytes = size((count * size_of::<u32>()) as u64);
        doing(format!("all-reducing {bytes}"));
        let times = on_each(&comms, |comm| all_reduce(comm, count, calls))?;
        found(Finding::ok(format!(
            "all-reduce of {bytes}: right on every rank, {:.1?} a call (mean of {calls})",
            times.into_iter().max().unwrap_or_default()
        )));
    }
    if comms.len() == 1 {
        found(Finding::note(
            "with one GPU an all-reduce is a copy, so no link was tested",
        ));
    }
    finish(comms)
}

fn start() -> Result<Vec<Comm>> {
    doing("making a CUDA context on each GPU");
    let contexts = (0..nccl::device_count()?).map(CudaContext::new);
    let contexts = contexts.collect::<Result<Vec<_>, _>>()?;
    doing("starting NCCL");
    // It is NCCL that is on trial, so even a lone rank's calls go to it.
    let config = Config::new().name("doctor").copy_when_alone(false);
    Ok(Comm::from_contexts(&contexts, &config)?)
}

fn finish(comms: Vec<Comm>) -> Result<()> {
    doing("ending the comm");
    on_each(comms, |comm| Ok(comm.finalize()?)).map(drop)
}

fn on_each<C: Send, T: Send>(
    comms: impl IntoIterator<Item = C>,
    work: impl Fn(C) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let start = |comm| {
            scope.spawn(move || {
                // Said at once, since the other ranks may now wait until the check is killed.
                work(comm).inspect_err(failed)
            })
        };
        let threads: Vec<_> = comms.into_iter().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a rank panicked"))?)
            .collect()
    })
}

/// Gives the mean time of a call.
fn all_reduce(comm: &Comm, count: usize, calls: u32) -> Result<Duration> {
    let term = |rank: usize, index: usize| (rank as u32 + 1) * (index as u32 % 1021 + 1);
    let mine = Vec::from_iter((0..count).map(|index| term(comm.rank(), index)));
    let mine = comm.upload(&mine)?;
    let zeros = vec![0u32; count];
    let (mut warm_up, mut sum) = (comm.upload(&zeros)?, comm.upload(&zeros)?);
    // The first call connects the ranks.
    comm.all_reduce(&mine, &mut warm_up, Op::Sum)?;
    comm.wait()?;
    let began = Instant::now();
    for _ in 0..calls {
        comm.all_reduce(&mine, &mut sum, Op::Sum)?;
    }
    comm.wait()?;
    let time = began.elapsed() / calls;

    for (index, got) in comm.download(&sum)?.into_iter().enumerate() {
        let expected: u32 = (0..comm.size()).map(|rank| term(rank, index)).sum();
        ensure!(
            got == expected,
            "wrong result: element {index} on rank {} is {got}, not {expected}",
            comm.rank()
        );
    }
    Ok(time)
}
