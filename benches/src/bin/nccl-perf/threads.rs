//! Ranks as the threads of this process.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Version};
use nccl_host::Placement;
use nccl_tests::jobs::share_gpu_in_process;

/// The only name of NCCL's that cudarc's wrapper looks for, which NVIDIA's wheels lack.
const CUDARC_NAME: &str = "libnccl.so";
/// Tells the restarted process which folder holds a link of that name.
const LINK_FOLDER: &str = "NCCL_PERF_LINK_FOLDER";
/// On in raw NCCL, but this crate turns it off for the whole process unless it is set.
const GRAPH_REGISTER: &str = "NCCL_GRAPH_REGISTER";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

/// The baselines that need the process to be set up for them.
#[derive(Default)]
pub struct Baselines {
    pub cudarc: bool,
    pub graphs: bool,
}

/// Makes this process fit for up to `ranks` ranks. It may restart it, so call it before any output.
pub fn prepare(ranks: usize, baselines: Baselines) -> Result<()> {
    let processes = Placement::from_env()?.size;
    ensure!(
        processes == 1,
        "ranks as threads need a job of one process, but this one has {processes}"
    );
    let gpus = nccl::device_count()?;
    ensure!(gpus > 0, "this process sees no GPU");

    let mut missing = Vec::new();
    if ranks > gpus {
        missing.extend(variables_for_sharing());
    }
    if baselines.graphs && variable(GRAPH_REGISTER).is_none() {
        missing.push((GRAPH_REGISTER.into(), "1".into()));
    }
    if baselines.cudarc {
        match variable(LINK_FOLDER) {
            Some(folder) => load_for_cudarc(folder.as_ref())?,
            None => missing.extend(link_for_cudarc()?),
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    // CUDA and the loader have read their variables, so setting them here would be too late.
    let mut restart = Command::new(env::current_exe()?);
    Err(restart.args(env::args_os().skip(1)).envs(missing).exec()).context("cannot restart")
}

fn variable(name: impl AsRef<std::ffi::OsStr>) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

fn variables_for_sharing() -> Vec<(OsString, OsString)> {
    share_gpu_in_process(&mut Command::new(""))
        .get_envs()
        .filter(|&(name, _)| variable(name).is_none())
        .filter_map(|(name, value)| Some((name.into(), value?.into())))
        .collect()
}

/// The variables that lead cudarc to the library that this crate has loaded.
fn link_for_cudarc() -> Result<[(OsString, OsString); 2]> {
    let library = std::path::absolute(nccl::sys::load()?.path())?;
    let folder = tempfile::tempdir()?.keep();
    std::os::unix::fs::symlink(library, folder.join(CUDARC_NAME))?;
    let inherited = variable(SEARCH_PATH);
    let folders = inherited.iter().flat_map(env::split_paths);
    let path = env::join_paths(std::iter::once(folder.clone()).chain(folders))?;
    Ok([
        (SEARCH_PATH.into(), path),
        (LINK_FOLDER.into(), folder.into()),
    ])
}

fn load_for_cudarc(folder: &Path) -> Result<()> {
    let ours = nccl::version()?;
    let theirs = cudarc::nccl::result::get_nccl_version();
    fs::remove_file(folder.join(CUDARC_NAME))?;
    fs::remove_dir(folder)?;
    ensure!(
        theirs == Ok(ours.code()),
        "cudarc has loaded another NCCL than {ours}: {theirs:?}"
    );
    Ok(())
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
        .unwrap_or_else(|error| exit(&format!("Error on rank {}: {error:#}", comm.rank())))
}

/// Ends the process, since nothing else frees a rank that waits on raw NCCL.
pub fn exit(message: &str) -> ! {
    static EXIT: Once = Once::new();
    EXIT.call_once(|| {
        eprintln!("{message}");
        // SAFETY: it takes no pointer. Exit handlers could wait for a kernel that never ends.
        unsafe { libc::_exit(1) }
    });
    unreachable!("the first to fail exits")
}
