//! Ranks as the threads of this process.

use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, anyhow, ensure};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Version};
use nccl_host::Placement;
use nccl_tests::jobs::share_gpu_in_process;

use crate::rank::Rank;

/// Makes this process fit for up to `ranks` ranks. It may restart it, so call it before any output.
pub fn prepare(ranks: usize) -> Result<()> {
    let processes = Placement::from_env()?.size;
    ensure!(
        processes == 1,
        "ranks as threads need a job of one process, but this one has {processes}"
    );
    let gpus = nccl::device_count()?;
    ensure!(gpus > 0, "this process sees no GPU");
    if ranks <= gpus {
        return Ok(());
    }

    let program = std::env::current_exe()?;
    let mut sharing = Command::new(&program);
    let is_unset = |name| {
        std::env::var_os(name).is_none_or(|value| value.as_encoded_bytes().trim_ascii().is_empty())
    };
    let missing: Vec<_> = share_gpu_in_process(&mut sharing)
        .get_envs()
        .filter_map(|(name, value)| Some((name, value?)))
        .filter(|&(name, _)| is_unset(name))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    // CUDA read its variables when it counted the GPUs, so setting them here would be too late.
    let arguments = std::env::args_os().skip(1);
    Err(Command::new(program).args(arguments).envs(missing).exec())
        .context("cannot restart with the variables that let ranks share a GPU")
}

/// Runs `work` on each of `ranks` ranks, which are dealt round the GPUs, and gives rank 0's result.
pub fn run<T: Send>(
    ranks: usize,
    max_bytes: usize,
    work: impl Fn(&mut Rank) -> Result<T> + Sync,
) -> Result<T> {
    let gpus = nccl::device_count()?;
    let contexts: Result<Vec<_>, _> = (0..ranks)
        .map(|rank| CudaContext::new(rank % gpus))
        .collect();
    let version = nccl::version()?;
    let comms = match Comm::from_contexts(&contexts?, &Config::new()) {
        comms if ranks > gpus && version < Version::new(2, 30, 0) => comms.with_context(|| {
            format!("{ranks} ranks as threads need as many GPUs or NCCL 2.30, but this is NCCL {version} on {gpus}")
        })?,
        comms => comms?,
    };
    // On a shared GPU, allocating or freeing can wait for a kernel that waits for this rank. So
    // both happen here, while none runs.
    let mut ranks: Vec<_> = comms
        .iter()
        .map(|comm| Rank::new(comm, max_bytes))
        .collect::<Result<_>>()?;
    let result = std::thread::scope(|scope| {
        let start = |rank| scope.spawn(|| or_exit(rank, &work));
        let mut threads: Vec<_> = ranks.iter_mut().map(start).collect();
        threads.swap_remove(0).join().expect("panics are caught")
    });
    drop(ranks);
    comms.into_iter().try_for_each(Comm::finalize)?;
    Ok(result)
}

/// Ends the process if `work` fails, since nothing else frees a peer that waits on raw NCCL.
fn or_exit<T>(rank: &mut Rank, work: impl Fn(&mut Rank) -> Result<T>) -> T {
    static EXIT: Once = Once::new();
    catch_unwind(AssertUnwindSafe(|| work(rank)))
        .unwrap_or_else(|_| Err(anyhow!("it panicked")))
        .unwrap_or_else(|error| {
            EXIT.call_once(|| {
                eprintln!("Error on rank {}: {error:#}", rank.comm.rank());
                std::process::exit(1)
            });
            unreachable!("the first rank to fail exits")
        })
}
