//! Ranks as the threads of this process.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, anyhow, ensure};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Version};
use nccl_host::Placement;
use nccl_tests::jobs::share_gpu_in_process;

/// Makes this process fit for `ranks` ranks. It may restart it, so call it before any output.
pub fn prepare(ranks: usize) -> Result<()> {
    let missing = missing_variables(ranks)?;
    if missing.is_empty() {
        return Ok(());
    }
    // CUDA read its variables when it counted the GPUs, so setting them here would be too late.
    let mut restart = Command::new(env::current_exe()?);
    Err(restart.args(env::args_os().skip(1)).envs(missing).exec())
        .context("cannot restart with the variables that let ranks share a GPU")
}

/// The variables that a process of `ranks` ranks needs and this one lacks.
pub fn missing_variables(ranks: usize) -> Result<Vec<(OsString, OsString)>> {
    let processes = Placement::from_env()?.size;
    ensure!(
        processes == 1,
        "ranks as threads need a job of one process, but this one has {processes}"
    );
    let gpus = nccl::device_count()?;
    ensure!(gpus > 0, "this process sees no GPU");
    Ok(share_gpu_in_process(&mut Command::new(""))
        .get_envs()
        .filter(|&(name, _)| ranks > gpus && variable(name).is_none())
        .filter_map(|(name, value)| Some((name.into(), value?.into())))
        .collect())
}

/// A variable's value, unless it is unset or blank.
pub fn variable(name: impl AsRef<OsStr>) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

/// Runs `work` on each of `ranks` ranks, which are dealt round the GPUs, and gives rank 0's result.
pub fn run<T: Send>(ranks: usize, work: impl Fn(&Comm) -> Result<T> + Sync) -> Result<T> {
    let gpus = nccl::device_count()?;
    let contexts: Result<Vec<_>, _> = (0..ranks)
        .map(|rank| CudaContext::new(rank % gpus))
        .collect();
    let version = nccl::version()?;
    // One rank calls NCCL too, as several do.
    let config = Config::new().copy_when_alone(false);
    let comms = match Comm::from_contexts(&contexts?, &config) {
        comms if ranks > gpus && version < Version::new(2, 30, 0) => comms.with_context(|| {
            format!("{ranks} ranks as threads need as many GPUs or NCCL 2.30, but this is NCCL {version} on {gpus}")
        })?,
        comms => comms?,
    };
    let result = std::thread::scope(|scope| {
        let work = &work;
        let start = |comm| scope.spawn(move || or_exit(comm, work));
        let mut threads: Vec<_> = comms.iter().map(start).collect();
        threads.swap_remove(0).join().expect("panics are caught")
    });
    comms.into_iter().try_for_each(Comm::finalize)?;
    Ok(result)
}

fn or_exit<T>(comm: &Comm, work: impl Fn(&Comm) -> Result<T>) -> T {
    catch_unwind(AssertUnwindSafe(|| work(comm)))
        .unwrap_or_else(|_| Err(anyhow!("it panicked")))
        .unwrap_or_else(|error| fail(&format!("Error on rank {}: {error:#}", comm.rank())))
}

/// Ends the process, since nothing else frees a rank that waits on raw NCCL.
pub fn fail(message: &str) -> ! {
    static FAILURE: Once = Once::new();
    FAILURE.call_once(|| eprintln!("{message}"));
    exit_now(1)
}

/// Runs no exit handler, which could wait for a kernel or a comm.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(status) }
}
