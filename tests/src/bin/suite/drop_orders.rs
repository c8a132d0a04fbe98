//! Whatever a program drops or forgets, and in whichever order, no memory is touched after its end.

use std::any::Any;

use anyhow::Result;
use nccl::{Comm, Op};
use nccl_tests::gpu::stall;

use crate::{rank_sum, twin};

crate::cases!(
    everything_is_dropped_under_its_work,
    two_comms_end_in_different_orders,
    a_comm_is_aborted_under_its_registered_memory,
);

const LEN: usize = 10_000;

fn everything_is_dropped_under_its_work(comm: &Comm) -> Result<()> {
    let rounds = if nccl_tests::gpu::is_simulated() {
        12
    } else {
        2
    };
    for round in 0..rounds {
        let (child, side) = (twin(comm)?, comm.context().new_stream()?);
        let mine = vec![comm.rank() as u32 + 1; LEN];
        let (slice, mut registered, mut window) = (
            side.clone_htod(&mine)?,
            child.upload(&mine)?,
            child.window::<u32>(LEN)?,
        );
        registered.register(&child)?;
        let mut parts = child.alloc::<u32>(2 * LEN)?.split(&[LEN; 2])?;
        let (mut kept, mut between) = (parts.remove(0), parts.remove(0));

        child.all_reduce_in_place(&mut registered, Op::Max)?;
        child.all_reduce_in_place(&mut window, Op::Sum)?;
        stall(&child.stream(), 50);
        child.all_reduce(&slice, &mut between, Op::Sum)?;
        child.on(&side).all_reduce(&between, &mut kept, Op::Max)?;
        side.memcpy_dtod(&registered, &mut window)?;
        let completion = child.on(&side).completion()?;

        let mut all: Vec<Box<dyn Any>> = vec![
            Box::new(child),
            Box::new(side),
            Box::new(slice),
            Box::new(registered),
            Box::new(window),
            Box::new(between),
            Box::new(completion),
        ];
        fastrand::Rng::with_seed(round * 100 + comm.rank() as u64).shuffle(&mut all);
        drop(all);
        assert_eq!(comm.download(&kept)?, vec![rank_sum(comm); LEN]);
        comm.exchange(&[])?;
    }
    Ok(())
}

fn two_comms_end_in_different_orders(comm: &Comm) -> Result<()> {
    for aborts in [false, true] {
        let mut pair = [twin(comm)?, twin(comm)?];
        pair.iter().try_for_each(crate::sums_rightly)?;
        pair.iter().try_for_each(Comm::wait)?;
        comm.exchange(&[])?;
        pair.rotate_left(comm.rank() % 2);
        for each in pair {
            if aborts {
                each.abort();
            }
        }
        comm.exchange(&[])?;
    }
    crate::sums_rightly(comm)
}

/// NCCL crashes if it frees a comm that still has a registration which has been used.
fn a_comm_is_aborted_under_its_registered_memory(comm: &Comm) -> Result<()> {
    let doomed = twin(comm)?;
    let (mut registered, mut window) = (
        doomed.alloc::<u32>(1 << 20)?,
        doomed.window::<u32>(1 << 20)?,
    );
    registered.register(&doomed)?;
    let has_gin = doomed.capabilities()?.gin.is_available();
    let _dev = has_gin
        .then(|| doomed.dev_comm(nccl::Requirements::new().gin()))
        .transpose()?;
    doomed.all_reduce_in_place(&mut registered, Op::Sum)?;
    doomed.broadcast_in_place(&mut window, 0)?;
    doomed.wait()?;
    comm.exchange(&[])?;
    doomed.abort();
    drop((doomed, registered, window, _dev));
    comm.exchange(&[])?;
    crate::sums_rightly(comm)
}
