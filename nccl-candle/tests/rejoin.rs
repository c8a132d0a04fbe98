//! Rank 0 dies and comes back, and its fresh weights must not replace the trained ones.
//! Start it with `nccl run --restarts 1 -n 2`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::Var;
use nccl_candle::{DataParallel, TensorComm};

const TRAINED: [f32; 3] = [1.0, 2.0, 3.0];

fn lose_rank_0_and_take_it_back(comm: &TensorComm) -> Result<TensorComm> {
    ensure!(comm.size() == 2, "it needs `nccl run --restarts 1 -n 2`");
    // The death may be heard of before this has returned.
    let _ = comm.barrier();
    if comm.rank() == 0 {
        std::process::abort();
    }
    comm.barrier().expect_err("rank 0 is dead");
    let alone = comm.nccl().recover()?.comm;
    let larger = (0..1200).find_map(|_| {
        std::thread::sleep(Duration::from_millis(50));
        alone.admit().transpose()
    });
    let larger = larger.context("rank 0 was not restarted")??;
    Ok(TensorComm::new(larger, comm.device())?)
}

fn main() -> Result<()> {
    let comm = TensorComm::from_env()?;
    let (comm, weights) = match comm.nccl().newcomers() {
        [] => (lose_rank_0_and_take_it_back(&comm)?, TRAINED),
        _ => (comm, [0.0; 3]),
    };
    let weights = Var::new(&weights, comm.device())?;
    DataParallel::new(&comm, [("weights", weights.clone())])?;
    assert_eq!(comm.to_cpu(&weights)?.to_vec1::<f32>()?, TRAINED);
    println!("rank {} has the trained weights", comm.rank());
    Ok(())
}
