//! What a typed launch costs over `cuLaunchKernel`, and our device helpers over NCCL's bare API.
//!
//! With no argument it is one rank, which times launches, and puts to itself if it has GIN. With a
//! number it makes that many ranks as threads on GPU 0, which time an all-reduce by loads and
//! stores; that takes NCCL 2.32.7 and the variables in `docs/kernels.md`.

use std::ffi::c_void;
use std::time::Instant;

use anyhow::{Context, Result};
use nccl::cudarc::driver::{CudaContext, result};
use nccl::{Comm, Config, Requirements, Support};

nccl::include_kernels!(unsafe mod pairs);

/// Times the two sides in turn, and prints their medians in microseconds.
fn compare(
    comm: &Comm,
    case: &str,
    turns: usize,
    mut time: impl FnMut(bool) -> Result<f64>,
) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..turns {
        for ours in [turn % 2 == 0, turn % 2 == 1] {
            times[usize::from(ours)].push(time(ours)?);
        }
    }
    let [bare, ours] =
        times.map(|mut times| *times.select_nth_unstable_by(turns / 2, f64::total_cmp).1);
    if comm.rank() == 0 {
        println!(
            "{case:<36} bare {bare:9.3} µs  ours {ours:9.3} µs  {:+8.3} µs  {:+6.1}%",
            ours - bare,
            (ours / bare - 1.0) * 100.0
        );
    }
    Ok(())
}

fn launches(comm: &Comm) -> Result<()> {
    const BATCH: u32 = 200;
    let (send, mut recv) = (comm.window(1)?, comm.window(1)?);
    let empty = pairs::Empty::load(&comm.dev_comm(Requirements::new())?)?;
    let (stream, mut zeros) = (comm.stream(), [0_u64; 64]);
    let mut parameters = [zeros.as_mut_ptr().cast::<c_void>(); 3];
    compare(comm, "launch: a devcomm and two windows", 101, |ours| {
        let start = Instant::now();
        for _ in 0..BATCH {
            if ours {
                empty.launch((1, 32), &send, &mut recv)?;
            } else {
                // SAFETY: no parameter is larger than `zeros`, and given those the kernel touches nothing.
                unsafe {
                    result::launch_kernel(
                        empty.function(),
                        (1, 1, 1),
                        (32, 1, 1),
                        0,
                        stream.cu_stream(),
                        &mut parameters,
                    )
                }?;
            }
        }
        let elapsed = start.elapsed();
        comm.wait()?;
        Ok(elapsed.as_secs_f64() * 1e6 / f64::from(BATCH))
    })
}

fn puts(comm: &Comm) -> Result<()> {
    const ROUNDS: u32 = 20;
    if let Support::Missing(why) = comm.capabilities()?.gin {
        println!("puts were not timed: {why}");
        return Ok(());
    }
    let (mut send, mut recv, mut ns) =
        (comm.window(1 << 18)?, comm.window(1 << 18)?, comm.alloc(1)?);
    let dev = comm.dev_comm(Requirements::new().gin_signals(1))?;
    let (on_helpers, bare) = (
        pairs::PutsOnHelpers::load(&dev)?,
        pairs::PutsBare::load(&dev)?,
    );
    for (count, burst) in [(1, 1), (1, 16), (1 << 18, 1)] {
        compare(
            comm,
            &format!("{burst} put(s) of {} B to self", count * 4),
            61,
            |ours| {
                if ours {
                    on_helpers.launch(
                        (1, 128),
                        &send.slice(..count)?,
                        &mut recv,
                        ROUNDS,
                        burst,
                        &mut ns,
                    )?;
                } else {
                    // SAFETY: both windows have `count` elements.
                    unsafe {
                        bare.launch(
                            (1, 128),
                            &mut send,
                            &mut recv,
                            count,
                            ROUNDS,
                            burst,
                            &mut ns,
                        )
                    }?;
                }
                Ok(comm.download(&ns)?[0] as f64 / 1e3 / f64::from(ROUNDS))
            },
        )?;
    }
    Ok(())
}

fn sums(comm: &Comm) -> Result<()> {
    const ROUNDS: u32 = 200;
    let (mut send, mut recv, mut ns) =
        (comm.window(1 << 18)?, comm.window(1 << 18)?, comm.alloc(1)?);
    let dev = comm.dev_comm(Requirements::new().lsa_barriers(16))?;
    let (on_helpers, bare) = (
        pairs::SumsOnHelpers::load(&dev)?,
        pairs::SumsBare::load(&dev)?,
    );
    for (count, grid) in [
        (1 << 8, (1, 256)),
        (1 << 14, (16, 1024)),
        (1 << 18, (16, 1024)),
    ] {
        compare(
            comm,
            &format!("all-reduce of {} KiB, {} ranks", count / 256, comm.size()),
            15,
            |ours| {
                if ours {
                    on_helpers.launch(grid, &send.slice(..count)?, &mut recv, ROUNDS, &mut ns)?;
                } else {
                    // SAFETY: both windows have `count` elements.
                    unsafe { bare.launch(grid, &mut send, &mut recv, count, ROUNDS, &mut ns) }?;
                }
                Ok(comm.download(&ns)?[0] as f64 / 1e3 / f64::from(ROUNDS))
            },
        )?;
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("NCCL {}", nccl::version()?);
    let Some(ranks) = std::env::args().nth(1) else {
        let comm = Comm::from_env()?;
        anyhow::ensure!(
            comm.size() == 1,
            "run one process: ranks that take turns on a GPU cannot be timed"
        );
        return launches(&comm).and_then(|()| puts(&comm));
    };
    let ranks = ranks
        .trim()
        .parse()
        .ok()
        .filter(|ranks| (1..=8).contains(ranks))
        .context("the argument is a number of ranks from 1 to 8")?;
    nccl::device_count()?;
    let comms = Comm::from_contexts(&vec![CudaContext::new(0)?; ranks], &Config::new())?;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(
            comms
                .iter()
                .map(|comm| scope.spawn(|| sums(comm).inspect_err(|_| comm.abort()))),
        );
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}
