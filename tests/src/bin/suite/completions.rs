//! Handles for queued work.

use std::time::Duration;

use anyhow::Result;
use nccl::{Comm, Op};
use nccl_tests::gpu::stall;

use crate::{rank_sum, refusal, sums_rightly, twin};

crate::cases!(
    a_completion_is_polled_awaited_and_waited_for,
    a_stream_waits_for_a_completion,
    no_completion_succeeds_after_an_abort
);

fn a_completion_is_polled_awaited_and_waited_for(comm: &Comm) -> Result<()> {
    sums_rightly(comm)?;
    let mut values = comm.upload(&[comm.rank() as u32 + 1; 64])?;
    stall(&comm.stream(), 300);
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    let (polled, awaited) = (comm.completion()?, comm.completion()?);
    assert!(!polled.is_done()? && !polled.wait_for(Duration::from_millis(1))?);
    futures_lite::future::block_on(awaited)?;
    polled.wait()?;
    assert!(polled.is_done()?);
    assert_eq!(comm.stream().clone_dtoh(&values)?, [rank_sum(comm); 64]);
    Ok(())
}

fn a_stream_waits_for_a_completion(comm: &Comm) -> Result<()> {
    let side = comm.context().new_stream()?;
    stall(&comm.stream(), 100);
    comm.stream_barrier()?;
    let barrier = comm.stream().record_event(None)?;
    comm.completion()?.order_before(&side)?;
    comm.on(&side).wait()?;
    assert!(barrier.is_complete());
    Ok(())
}

fn no_completion_succeeds_after_an_abort(aside: &Comm) -> Result<()> {
    let comm = twin(aside)?;
    let mut values = comm.alloc::<u32>(64)?;
    sums_rightly(&comm)?;
    aside.exchange(&[])?;
    if comm.rank() == 0 {
        stall(&comm.stream(), 300);
    }
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    let (polled, awaited) = (comm.completion()?, comm.completion()?);
    aside.exchange(&[])?;
    if comm.rank() == 0 {
        comm.abort();
    }
    aside.exchange(&[])?;
    nccl_tests::gpu::eventually("the abort is known", || comm.check().is_err());
    // The stopped kernels have now finished, just as good ones do.
    comm.stream().synchronize()?;
    for error in [
        refusal(futures_lite::future::block_on(awaited)),
        refusal(polled.is_done()),
        refusal(polled.wait_for(Duration::ZERO)),
        refusal(polled.wait()),
    ] {
        assert!(error.contains("aborted it"), "{error}");
    }
    Ok(())
}
