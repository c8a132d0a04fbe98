//! Jobs whose last rank makes a call that does not match the others'.

use anyhow::Result;
use nccl::{Comm, Op};
use nccl_tests::report::Report;

use crate::{checked_sum, failure_of};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum What {
    Operation,
    Op,
    Count,
    Type,
    Root,
    Order,
    SendCount,
    Registration,
    RegisteredCount,
    Window,
    Offset,
    WindowCount,
    Grouping,
    Captured,
    Replay,
    CaptureEnd,
    InPlace,
}

pub fn run(what: What) -> Result<()> {
    let comm = Comm::from_env()?;
    let (rank, last) = (comm.rank(), comm.size() - 1);
    let odd = usize::from(rank == last);
    let (mut plain, mut registered) = (comm.alloc::<u32>(2048)?, comm.alloc::<u32>(1024 << odd)?);
    let mut other = comm.alloc::<u32>(1024)?;
    registered.register(&comm)?;
    other.register(&comm)?;
    let mut windows = [comm.window::<u32>(2048)?, comm.window::<u32>(2048)?];
    checked_sum(&comm, &mut plain)?;
    // A slow rank may hear of the disagreement here already, and again from its next call.
    let _ = comm.exchange(&[]);

    Report::print(rank, "waiting", "");
    let mut differ = || match (what, rank == last) {
        (What::Operation, true) => comm.broadcast_in_place(&mut plain, 0),
        (What::Op, true) => comm.all_reduce_in_place(&mut plain, Op::Max),
        (What::Count, true) => comm.all_reduce_in_place(&mut plain.slice_mut(..2047)?, Op::Sum),
        (What::Type, true) => comm.all_reduce_in_place(&mut plain.cast_mut::<f32>()?, Op::Sum),
        (What::Root, _) => comm.broadcast_in_place(&mut plain, odd),
        (What::Order, _) => [Op::Max, Op::Sum, Op::Max][odd..][..2]
            .iter()
            .try_for_each(|&op| comm.all_reduce_in_place(&mut plain, op)),
        (What::SendCount, true) => comm.send(&plain.slice(..100)?, 0),
        (What::SendCount, false) if rank == 0 => comm.recv(&mut plain.slice_mut(..200)?, last),
        (What::SendCount, false) => comm.stream_barrier(),
        (What::Registration, true) | (What::RegisteredCount, _) => {
            comm.all_reduce_in_place(&mut registered, Op::Sum)
        }
        (What::Window, _) => comm.all_reduce_in_place(&mut windows[odd], Op::Sum),
        (What::WindowCount, _) => {
            comm.all_reduce_in_place(&mut windows[0].slice_mut(2047 * odd..)?, Op::Sum)
        }
        (What::Offset, _) => comm.all_reduce_in_place(
            &mut windows[0].slice_mut(1024 * odd..1024 * (odd + 1))?,
            Op::Sum,
        ),
        (What::Grouping, true) => {
            let [one, other] = &mut windows;
            nccl::group(|g| {
                g.on(&comm).all_reduce_in_place(one, Op::Sum)?;
                g.on(&comm).all_reduce_in_place(other, Op::Sum)
            })
        }
        (What::Captured, _) => {
            let op = [Op::Sum, Op::Max][odd];
            comm.capture(&mut plain, |on, plain| on.all_reduce_in_place(*plain, op))
                .map(drop)
        }
        (What::Replay, _) => {
            let barrier = || comm.capture((), |on, ()| on.stream_barrier());
            [barrier()?, barrier()?][odd].replay()
        }
        (What::CaptureEnd, true) => {
            comm.capture((), |_, ()| Ok(()))?;
            comm.stream_barrier()
        }
        (What::CaptureEnd, false) => comm.capture((), |on, ()| on.stream_barrier()).map(drop),
        (What::InPlace, true) => {
            comm.all_reduce_in_place(&mut registered.slice_mut(..1024)?, Op::Sum)
        }
        (What::InPlace, false) => comm.all_reduce(&registered, &mut other, Op::Sum),
        (_, false) => comm.all_reduce_in_place(&mut plain, Op::Sum),
    };
    Report::print(
        rank,
        "named",
        failure_of(differ().and_then(|()| comm.wait()).map_err(Into::into))?,
    );
    Ok(())
}
