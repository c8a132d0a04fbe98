//! These fail the job's comm, so they come last.

use anyhow::Result;
use candle_core::Context;
use nccl_candle::{Op, TensorComm};

use crate::{all, expect, mine, total};

crate::cases! {
    a_failure_is_read_back_and_recovered_from: Memory,
}

fn a_failure_is_read_back_and_recovered_from(comm: &TensorComm) -> Result<()> {
    comm.barrier()?;
    comm.nccl().exchange(&[])?;
    let tensor = mine(comm, 8)?;
    if comm.rank() == 0 {
        // The others' kernels wait for this rank's, which never comes.
        std::thread::sleep(std::time::Duration::from_millis(300));
        comm.nccl().revoke();
    }
    let sum = comm.all_reduce(&tensor, Op::Sum);
    let read = sum.and_then(|sum| comm.to_cpu(&sum)).context("in a layer");
    let error = read.expect_err("the sum was never made");
    assert!(nccl_candle::failure(&error).is_some(), "{error}");

    let comm = &TensorComm::new(comm.nccl().recover()?.comm, comm.device())?;
    expect(
        comm,
        &comm.all_reduce(&tensor, Op::Sum)?,
        &total(&all(comm, 8))?,
    )
}
