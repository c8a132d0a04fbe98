//! Tensors that move between threads while a collective on them is pending.

use std::time::Duration;

use anyhow::Result;
use candle_core::Tensor;
use nccl_candle::{Op, TensorComm};

use crate::{all, expect, mine, total};

crate::cases! {
    with_a_stream_for_each_thread: Memory,
    with_one_stream_a_thread_may_end_first: Memory,
}

fn with_a_stream_for_each_thread(comm: &TensorComm) -> Result<()> {
    read_and_drop_elsewhere(comm, TensorComm::wait)
}

fn with_one_stream_a_thread_may_end_first(_: &TensorComm) -> Result<()> {
    read_and_drop_elsewhere(&TensorComm::from_env()?, |_| Ok(()))
}

fn read_and_drop_elsewhere(
    comm: &TensorComm,
    before_ending: fn(&TensorComm) -> candle_core::Result<()>,
) -> Result<()> {
    const LEN: usize = 1 << 16;
    let input = mine(comm, LEN)?;
    // The first call connects the ranks, which would make them wait for each other.
    comm.all_reduce(&input, Op::Sum)?;
    comm.barrier()?;
    if comm.rank() == 0 {
        // The others' calls stay pending meanwhile.
        std::thread::sleep(Duration::from_millis(300));
    }
    let sum = comm.all_reduce(&input, Op::Sum)?;
    let reader = move || -> Result<_> {
        // After this later read, cudarc alone would let the memory go.
        input.copy()?;
        drop(input);
        let reuse = Tensor::zeros(LEN, sum.dtype(), sum.device())?;
        let sum = sum.copy()?;
        before_ending(comm)?;
        Ok((sum, reuse))
    };
    let (sum, _reuse) = std::thread::scope(|scope| scope.spawn(reader).join().unwrap())?;
    expect(comm, &sum, &total(&all(comm, LEN))?)
}
