//! Several calls launched as one.

use std::time::Duration;

use anyhow::Result;
use nccl::{Comm, Error, Op};

use crate::{neighbours, rank_sum, refusal, sums_rightly, twin};

crate::cases!(
    a_ring_sends_and_receives_at_once,
    lone_sends_pass_a_value_down_the_line,
    one_group_spans_comms_and_streams,
    a_group_that_fails_or_panics_launches_nothing,
    an_estimate_launches_nothing,
);

fn a_ring_sends_and_receives_at_once(comm: &Comm) -> Result<()> {
    let (next, previous) = neighbours(comm);
    let outgoing = comm.upload(&[comm.rank() as u64; 1000])?;
    let mut incoming = comm.stream().alloc_zeros::<u64>(1000)?;
    nccl::group(|g| {
        g.on(comm).send(&outgoing, next)?;
        g.on(comm).recv(&mut incoming, previous)
    })?;
    assert_eq!(comm.download(&incoming)?, [previous as u64; 1000]);

    let mut passed_on = comm.alloc::<u64>(1000)?;
    let message = refusal(comm.send_recv(&incoming, next, &mut passed_on, comm.size()));
    assert!(message.starts_with("send_recv: `from`"), "{message}");
    comm.exchange(&[])?;
    comm.send_recv(&incoming, next, &mut passed_on, previous)?;
    let origin = (previous + comm.size() - 1) % comm.size();
    assert_eq!(comm.download(&passed_on)?, [origin as u64; 1000]);
    Ok(())
}

fn lone_sends_pass_a_value_down_the_line(comm: &Comm) -> Result<()> {
    let rank = comm.rank();
    let mut value = comm.upload(&[if rank == 0 { 77_i32 } else { 0 }])?;
    if rank > 0 {
        comm.recv(&mut value, rank - 1)?;
    }
    if rank + 1 < comm.size() {
        comm.send(&value, rank + 1)?;
    }
    assert_eq!(comm.download(&value)?, [77]);
    Ok(())
}

fn one_group_spans_comms_and_streams(comm: &Comm) -> Result<()> {
    let (other, side) = (twin(comm)?, comm.context().new_stream()?);
    let mine = comm.upload(&[comm.rank() as u32 + 1; 100])?;
    let mut results = comm.alloc::<u32>(300)?.split(&[100; 3])?;
    let [sum, most, least] = &mut results[..] else {
        unreachable!()
    };
    let done = nccl::Group::with_completion(|g| {
        g.on(comm).all_reduce(&mine, sum, Op::Sum)?;
        g.on(comm.on(&side)).all_reduce(&mine, most, Op::Max)?;
        g.on(&other).all_reduce(&mine, least, Op::Min)
    })?;
    done.wait()?;
    for (result, expected) in results.iter().zip([rank_sum(comm), comm.size() as u32, 1]) {
        assert_eq!(comm.download(result)?, [expected; 100]);
    }
    Ok(())
}

fn a_group_that_fails_or_panics_launches_nothing(comm: &Comm) -> Result<()> {
    let (ones, mut untouched) = (comm.upload(&[1_u32; 8])?, comm.alloc::<u32>(8)?);
    let failed = nccl::group(|g| {
        g.on(comm).all_reduce(&ones, &mut untouched, Op::Sum)?;
        g.on(comm).send(&ones, comm.size())
    });
    assert!(matches!(failed, Err(Error::Rank { .. })));
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        nccl::group::<()>(|g| {
            g.on(comm).all_reduce(&ones, &mut untouched, Op::Sum)?;
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err());
    assert_eq!(comm.download(&untouched)?, [0; 8]);
    sums_rightly(comm)
}

fn an_estimate_launches_nothing(comm: &Comm) -> Result<()> {
    let (ones, mut untouched) = (
        comm.upload(&vec![1_u32; 1 << 18])?,
        comm.alloc::<u32>(1 << 18)?,
    );
    let mut estimate = |len| {
        let (send, mut recv) = (ones.slice(..len)?, untouched.slice_mut(..len)?);
        nccl::estimate(|g| g.on(comm).all_reduce(&send, &mut recv, Op::Sum))
    };
    let (small, large) = (estimate(16)?, estimate(1 << 18)?);
    match comm.size() {
        1 => assert_eq!((small, large), (Duration::ZERO, Duration::ZERO)),
        _ => assert!(
            Duration::ZERO < small && small < large,
            "{small:?} and {large:?}"
        ),
    }
    assert!(
        refusal(nccl::estimate(|g| g.on(comm).send(&ones, 0))).contains("no time model of send")
    );
    assert!(comm.download(&untouched)?.iter().all(|&value| value == 0));
    sums_rightly(comm)
}
