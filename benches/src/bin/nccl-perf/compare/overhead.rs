//! The `overhead` suite: the host time that this crate and cudarc each add to a raw all-reduce.
//!
//! It uses one rank, so that no peer sets the pace. In place NCCL then queues nothing, which leaves
//! pure overhead; out of place it queues a copy.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::nccl::ReduceOp;
use nccl::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use nccl::{AsDType, Buffer, Comm, DType, Op};

use super::bench::{Bench, Side, of_cudarc};
use super::report::{Row, lowest};
use super::{Description, Mode, Suite, allocations, sizes};
use crate::args::Compare;
use crate::case::{Case, Collective};
use crate::check::{Region, Regions};
use crate::run::Run;

pub const SUITE: Description = Description {
    method: "the host time of queueing an all-reduce on one rank, ours on Buffers and cudarc's on \
             its slices, each net of the raw call's.",
    ranks: &[1],
    usual_modes: &[Mode::Eager],
    modes: &[Mode::Eager],
    has_cases: |args, _| !cases(args).is_empty(),
    run,
    verdict: |rows| lowest(rows, 2.0),
};

const LEN: usize = 256;
/// Few enough that the GPU's launch queue never fills.
const CALLS: usize = 200;
/// The most that `nccl::group` holds without allocating.
const CALLS_IN_A_GROUP: usize = 4;
const MILLISECONDS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Typed,
    RunTimeType,
    Grouped,
    SideStream,
}

/// The buffers of one call.
struct Operands<B> {
    send: B,
    recv: B,
}

fn cases(args: &Compare) -> Vec<(String, Form, bool)> {
    let forms = [
        ("typed", Form::Typed),
        ("run-time dtype", Form::RunTimeType),
        ("grouped", Form::Grouped),
        ("side stream", Form::SideStream),
    ];
    let places = |(name, form)| {
        [("in place", true), ("out of place", false)]
            .map(|(place, in_place)| (format!("{name}, {place}"), form, in_place))
    };
    forms
        .into_iter()
        .flat_map(places)
        .filter(|(name, ..)| args.wants(name))
        .collect()
}

fn run(bench: &Bench, _: Mode) -> Result<()> {
    // cudarc's comm is tied to a stream.
    let own = bench.cudarc_comm(&bench.comm.stream())?;
    let side = bench.cudarc_comm(&bench.comm.context().new_stream()?)?;
    let len = bench
        .args
        .random(0)
        .map_or(LEN, |mut random| sizes::odd(random.usize(2..=2 * LEN)));
    for (name, form, in_place) in cases(bench.args) {
        let case = Case::new(
            Collective::AllReduce,
            DType::F32,
            Op::Sum,
            1,
            len * size_of::<f32>(),
        );
        let theirs = if form == Form::SideStream { side } else { own };
        race(bench, theirs, &name, form, Case { in_place, ..case }).context(name)?;
    }
    Ok(())
}

fn race(
    bench: &Bench,
    theirs: &cudarc::nccl::Comm,
    name: &str,
    form: Form,
    case: Case,
) -> Result<()> {
    let (comm, home, stream) = (bench.comm, bench.comm.stream(), theirs.stream());
    let calls = if form == Form::Grouped {
        CALLS_IN_A_GROUP
    } else {
        1
    };
    let mut buffers = operands(calls, || Ok(comm.alloc::<f32>(case.count)?))?;
    let mut slices = operands(calls, || Ok(home.alloc_zeros::<f32>(case.count)?))?;
    let call = |send, recv| {
        // SAFETY: the memory is that long, and lasts until the race has settled.
        let [send, recv] =
            [send, recv].map(|address| unsafe { Region::new(address, case.bytes()) });
        let send = if case.in_place { recv } else { send };
        (case, Regions { send, recv })
    };
    let address = |slice: &CudaSlice<f32>| slice.device_ptr(&home).0;
    let in_buffers = Vec::from_iter(
        buffers
            .iter()
            .map(|o| call(o.send.address(), o.recv.address())),
    );
    let in_slices = Vec::from_iter(
        slices
            .iter()
            .map(|o| call(address(&o.send), address(&o.recv))),
    );
    comm.wait()?;

    let mut ours = ours(comm, &stream, form, case.in_place, &mut buffers);
    // A buffer's first uses on a stream make its events.
    ours(CALLS / calls)?;
    let allocated = Cell::new(0);
    let counted: Run = Box::new(|units| {
        let before = allocations::count();
        ours(units)?;
        allocated.set(allocated.get() + allocations::count() - before);
        Ok(())
    });
    let sides = vec![
        Side::new("ours", in_buffers.clone(), counted),
        Side::new(
            "raw call",
            in_buffers.clone(),
            raw(bench, &stream, &in_buffers),
        ),
        Side::new(
            "cudarc",
            in_slices.clone(),
            cudarc(theirs, case.in_place, &mut slices),
        ),
        // The driver's time depends on the kind of memory, which is not cudarc's doing.
        Side::new(
            "raw call on slices",
            in_slices.clone(),
            raw(bench, &stream, &in_slices),
        ),
    ];
    let timed = bench.race_calls(sides, bench.turns(CALLS / calls, CALLS, MILLISECONDS))?;
    ensure!(
        allocated.get() == 0,
        "our calls made {} allocations",
        allocated.get()
    );
    let net = |side: usize| [(timed[side].0, timed[side].1.net_of(&timed[side + 1].1))];
    let row = Row::new(
        Suite::Overhead,
        name.to_owned(),
        1,
        Mode::Eager,
        &net(0),
        &net(2),
    );
    bench.report(row.showing(&timed[1]));
    Ok(())
}

fn operands<B>(calls: usize, alloc: impl Fn() -> Result<B>) -> Result<Vec<Operands<B>>> {
    (0..calls)
        .map(|_| {
            Ok(Operands {
                send: alloc()?,
                recv: alloc()?,
            })
        })
        .collect()
}

/// A run that waits for nothing.
fn repeat<'a, E: Into<anyhow::Error>>(mut call: impl FnMut() -> Result<(), E> + 'a) -> Run<'a> {
    Box::new(move |units| (0..units).try_for_each(|_| call()).map_err(Into::into))
}

fn ours<'a>(
    comm: &'a Comm,
    stream: &'a Arc<CudaStream>,
    form: Form,
    in_place: bool,
    buffers: &'a mut [Operands<Buffer<f32>>],
) -> Run<'a> {
    if form == Form::Grouped {
        return repeat(move || {
            nccl::group(|g| {
                buffers
                    .iter_mut()
                    .try_for_each(|Operands { send, recv }| match in_place {
                        true => g.on(comm).all_reduce_in_place(recv, Op::Sum),
                        false => g.on(comm).all_reduce(send, recv, Op::Sum),
                    })
            })
        });
    }
    let Operands { send, recv } = &mut buffers[0];
    match (form, in_place) {
        (Form::RunTimeType, true) => repeat(move || {
            comm.all_reduce_in_place(&mut AsDType::new_mut(recv, black_box(DType::F32))?, Op::Sum)
        }),
        (Form::RunTimeType, false) => repeat(move || {
            let dtype = black_box(DType::F32);
            comm.all_reduce(
                &AsDType::new(send, dtype)?,
                &mut AsDType::new_mut(recv, dtype)?,
                Op::Sum,
            )
        }),
        (Form::SideStream, true) => {
            repeat(move || comm.on(stream).all_reduce_in_place(recv, Op::Sum))
        }
        (Form::SideStream, false) => {
            repeat(move || comm.on(stream).all_reduce(send, recv, Op::Sum))
        }
        (_, true) => repeat(move || comm.all_reduce_in_place(recv, Op::Sum)),
        (_, false) => repeat(move || comm.all_reduce(send, recv, Op::Sum)),
    }
}

fn raw<'a>(bench: &'a Bench, stream: &'a CudaStream, calls: &'a [(Case, Regions)]) -> Run<'a> {
    // SAFETY: each region is as long as its case, and there is one rank.
    let call = move |(case, regions): &_| unsafe { bench.raw.call(case, *regions, stream) };
    match calls {
        [only] => repeat(move || call(only)),
        _ => repeat(move || bench.raw.group(|| calls.iter().try_for_each(call))),
    }
}

/// cudarc has no run-time types, so its typed call stands for that case too.
fn cudarc<'a>(
    comm: &'a cudarc::nccl::Comm,
    in_place: bool,
    slices: &'a mut [Operands<CudaSlice<f32>>],
) -> Run<'a> {
    let call = move |Operands { send, recv }: &mut Operands<CudaSlice<f32>>| match in_place {
        true => comm.all_reduce_in_place(recv, &ReduceOp::Sum).map(drop),
        false => comm.all_reduce(send, recv, &ReduceOp::Sum).map(drop),
    };
    match slices {
        [only] => repeat(move || call(only).map_err(of_cudarc)),
        _ => repeat(move || {
            cudarc::nccl::group_start()
                .and_then(|_| slices.iter_mut().try_for_each(call))
                .and_then(|()| cudarc::nccl::group_end().map(drop))
                .map_err(of_cudarc)
        }),
    }
}
