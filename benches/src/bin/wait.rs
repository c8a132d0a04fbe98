//! What `Comm::wait` costs over a bare stream synchronisation, after one all-reduce.
//!
//! The ranks are threads of this process; the argument says how many. On one GPU that takes NCCL
//! 2.30 or later and `NCCL_MULTI_RANK_GPU_ENABLE=1`.

use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Context, Result};
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Op};

const CALLS: usize = 100;
const ROUNDS: usize = 21;

/// The median microseconds of a call and its wait: with a bare synchronisation, and with `wait`.
fn time(comm: &Comm, together: &Barrier, len: usize) -> Result<[f64; 2]> {
    let (stream, mut values) = (comm.stream(), comm.alloc::<f32>(len)?);
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        together.wait();
        let start = Instant::now();
        for _ in 0..CALLS {
            comm.all_reduce_in_place(&mut values, Op::Sum)?;
            if round % 2 == 0 {
                stream.synchronize()?
            } else {
                comm.wait()?
            }
        }
        times[round % 2].push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    }))
}

fn main() -> Result<()> {
    let ranks: usize = std::env::args()
        .nth(1)
        .context("give the number of ranks")?
        .parse()?;
    let gpus = nccl::device_count()?;
    let contexts: Vec<_> = (0..ranks)
        .map(|rank| CudaContext::new(rank % gpus))
        .collect::<Result<_, _>>()?;
    let (comms, together) = (
        Comm::from_contexts(&contexts, &Config::new())?,
        Barrier::new(ranks),
    );
    for len in [256, 1 << 20] {
        let times = std::thread::scope(|scope| {
            let threads: Vec<_> = comms
                .iter()
                .map(|comm| scope.spawn(|| time(comm, &together, len)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("it does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let [bare, checked] =
            [0, 1].map(|side| times.iter().map(|rank| rank[side]).fold(0.0, f64::max));
        println!(
            "{ranks} ranks, {:>4} KiB: synchronize {bare:.1} µs, wait {checked:.1} µs ({:+.1})",
            len / 256,
            checked - bare
        );
    }
    Ok(())
}
