//! What the kernel examples share.

#![allow(dead_code, reason = "each example uses a part")]

use anyhow::{Result, bail, ensure};
use clap::Parser;
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, DevComm, Requirements, Symmetric, View, ViewMut};

/// Counts of 4-byte elements, from 4 bytes to 64 MiB. Some divide by nothing.
pub const COUNTS: [usize; 5] = [1, 257, 16 << 10, (1 << 20) + 3, 16 << 20];

#[derive(Parser)]
struct Args {
    /// Run this many ranks as threads that share GPU 0, which takes NCCL 2.32.7
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8))]
    threads: Option<u8>,
}

/// Runs `work` as this process's rank, or on each of `--threads`. Call it first thing in `main`.
pub fn on_each_rank(work: impl Fn(&Comm) -> Result<()> + Sync) -> Result<()> {
    let Some(threads) = Args::parse().threads else {
        return work(&Comm::from_env()?);
    };
    for (name, value) in nccl::SHARED_GPU_VARIABLES {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    // Unlike cudarc, this explains a missing driver.
    nccl::device_count()?;
    let comms = Comm::from_contexts(&vec![CudaContext::new(0)?; threads.into()], &Config::new())?;
    std::thread::scope(|scope| {
        let work = &work;
        let ranks: Vec<_> = comms
            .into_iter()
            .map(|comm| scope.spawn(move || work(&comm)))
            .collect();
        ranks
            .into_iter()
            .try_for_each(|rank| rank.join().unwrap_or_else(|_| bail!("a rank panicked")))
    })
}

/// The elements that `rank` sends in case number `case`, from the `start`th on.
pub fn pattern(rank: usize, case: usize, start: usize) -> impl Iterator<Item = u32> {
    let seed =
        (rank as u32 + 1).wrapping_mul(0x9e37_79b9) ^ (case as u32).wrapping_mul(0x85eb_ca6b);
    (start..).map(move |index| seed.wrapping_add(index as u32))
}

pub fn expect<T: PartialEq + std::fmt::Debug>(
    what: &str,
    actual: &[T],
    expected: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut expected = expected.into_iter();
    for (index, actual) in actual.iter().enumerate() {
        let expected = expected.next();
        ensure!(
            Some(actual) == expected.as_ref(),
            "element {index} of {what} is {actual:?}, not {expected:?}"
        );
    }
    Ok(())
}

/// The grid of the all-to-all kernels.
pub const ALL_TO_ALL_GRID: (u32, u32) = (8, 512);

/// Checks an all-to-all kernel at each size, up to 64 MiB a rank.
pub fn check_all_to_all<K>(
    comm: &Comm,
    requirements: Requirements,
    load: impl Fn(&DevComm) -> nccl::Result<K>,
    launch: impl Fn(&K, &View<u32, Symmetric>, &mut ViewMut<u32, Symmetric>) -> nccl::Result<()>,
) -> Result<()> {
    let chunks = COUNTS.map(|count| count.div_ceil(comm.size()));
    let most = chunks[chunks.len() - 1] * comm.size();
    let (mut send, mut recv) = (comm.window::<u32>(most)?, comm.window::<u32>(most)?);
    let kernel = load(&comm.dev_comm(requirements)?)?;
    for (case, chunk) in chunks.into_iter().enumerate() {
        let len = chunk * comm.size();
        let mine: Vec<u32> = pattern(comm.rank(), case, 0).take(len).collect();
        comm.stream()
            .memcpy_htod(&mine, &mut send.slice_mut(..len)?)?;
        launch(&kernel, &send.slice(..len)?, &mut recv.slice_mut(..len)?)?;
        let expected =
            (0..comm.size()).flat_map(|peer| pattern(peer, case, comm.rank() * chunk).take(chunk));
        expect("the result", &comm.download(&recv.slice(..len)?)?, expected)?;
        if comm.rank() == 0 {
            println!(
                "{} bytes to each of {} ranks: right",
                chunk * 4,
                comm.size()
            );
        }
    }
    Ok(())
}
