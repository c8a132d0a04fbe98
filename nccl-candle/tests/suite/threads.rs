//! Tensors that move between threads, each of which has a stream of its own in candle.

use std::time::Duration;

use anyhow::Result;
use candle_core::{Device, Tensor};
use nccl_candle::nccl::Comm;
use nccl_candle::{Op, TensorComm};

use crate::{all, expect, mine, total};

crate::cases! {
    another_thread_may_read_and_drop_a_pending_call: Memory,
    a_device_with_its_own_stream_works: Memory,
}

fn another_thread_may_read_and_drop_a_pending_call(comm: &TensorComm) -> Result<()> {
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
        Ok((sum.copy()?, reuse))
    };
    let (sum, _reuse) = std::thread::spawn(reader).join().unwrap()?;
    expect(comm, &sum, &total(&all(comm, LEN))?)
}

fn a_device_with_its_own_stream_works(comm: &TensorComm) -> Result<()> {
    let device = Device::new_cuda_with_stream(comm.nccl().device())?;
    let other = Comm::from_env_with(&nccl_candle::config(&device)?)?;
    let other = TensorComm::new(other, &device)?;
    let sum = other.all_reduce(&mine(&other, 9)?, Op::Sum)?;
    expect(&other, &sum, &total(&all(comm, 9))?)
}
