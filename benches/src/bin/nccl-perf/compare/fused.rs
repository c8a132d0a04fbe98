//! The `fused` suite: all-reduce, residual add and RMSNorm as one call, against NCCL and then a kernel.

use anyhow::{Context, Result};
use nccl::half::bf16;
use nccl::{Buffer, Comm, Symmetric};

use super::bench::{Bench, Side, keep};
use super::latency::{self, OURS_ON_BUFFERS, OURS_ON_WINDOWS, on_buffers_alone};
use super::norm::{self, EPSILON, Kernel, Operands, Shape};
use super::report::{Row, all, means};
use super::{Description, Mode, Suite, sizes};
use crate::args::Compare;
use crate::buffers::Pair;
use crate::check::{Region, Regions};
use crate::ranks::apart;
use crate::run;

pub const SUITE: Description = Description {
    method: "all_reduce_rms_norm against a raw all-reduce and then a norm kernel, each on plain \
             buffers and on windows; the faster of each counts. Batches are those of latency.",
    ranks: &[2, 4, 8],
    usual_modes: &[Mode::Eager],
    modes: &[Mode::Eager, Mode::Graph],
    has_cases: |args, _| !cases(args).is_empty(),
    run,
    verdict: |rows| all([means(rows, 2.0), on_buffers_alone(rows)]),
};

const WIDTHS: [usize; 2] = [4096, 8192];
const LARGEST: Shape = Shape {
    rows: 64,
    width: WIDTHS[1],
};

fn cases(args: &Compare) -> Vec<Shape> {
    let mut shapes = Vec::new();
    for width in WIDTHS {
        for (rows, is_odd) in sizes::steps(1, LARGEST.rows, 2, args.random(width)) {
            let rows = if is_odd { sizes::odd(rows) } else { rows };
            shapes.push(Shape { rows, width });
        }
    }
    shapes.dedup();
    shapes.retain(|shape| args.wants(&shape.to_string()));
    shapes
}

/// One side's input and output, residual and weights.
struct Layer<K> {
    pair: Pair<K>,
    residual: Buffer<bf16>,
    weight: Buffer<bf16>,
}

impl<K> Layer<K> {
    fn new(comm: &Comm, pair: Pair<K>) -> Result<Self> {
        let (residual, weight) = apart(comm, || {
            Ok((
                comm.alloc(LARGEST.rows * LARGEST.width)?,
                comm.alloc(LARGEST.width)?,
            ))
        })?;
        Ok(Self {
            pair,
            residual,
            weight,
        })
    }

    /// # Safety
    ///
    /// The layer outlives them, and the work that is queued on them.
    unsafe fn operands(&self) -> Operands {
        // SAFETY: the caller's promise.
        unsafe {
            let of = |buffer: &Buffer<bf16>| {
                Region::new(buffer.address(), buffer.len() * size_of::<bf16>())
            };
            let Regions { send, recv: out } = self.pair.regions();
            Operands {
                send,
                residual: of(&self.residual),
                weight: of(&self.weight),
                out,
            }
        }
    }
}

struct Memory {
    plain: Layer<nccl::Local>,
    windows: Layer<Symmetric>,
    /// The baseline's input and sum.
    raw_plain: Pair,
    raw_windows: Regions,
    kernel: Kernel,
}

fn run(bench: &Bench, mode: Mode) -> Result<()> {
    let (comm, bytes) = (bench.comm, LARGEST.bytes());
    let memory = Memory {
        plain: Layer::new(comm, Pair::new(comm, bytes)?)?,
        windows: Layer::new(comm, Pair::of_windows(comm, bytes)?)?,
        raw_plain: Pair::new(comm, bytes)?,
        raw_windows: bench.raw_windows(bytes)?,
        kernel: apart(comm, || Kernel::load(comm))?,
    };
    let memory = keep(memory);
    for shape in cases(bench.args) {
        race(bench, memory, shape, mode).context(shape)?;
    }
    Ok(())
}

fn race(bench: &Bench, memory: &mut Memory, shape: Shape, mode: Mode) -> Result<()> {
    let (comm, launch, kernel) = (bench.comm, mode.launch(), &memory.kernel);
    // SAFETY: the memory is never freed.
    let (plain, windows, raw_plain) = unsafe {
        (
            memory.plain.operands(),
            memory.windows.operands(),
            memory.raw_plain.regions(),
        )
    };
    let raw = |name, regions: Regions| {
        let (case, operands) = (
            shape.all_reduce(comm.size()),
            Operands {
                send: regions.send,
                ..plain
            },
        );
        let run = bench.raw.run(launch, move |stream| {
            // SAFETY: the regions hold the largest shape, and all ranks have the same cases.
            unsafe { bench.raw.call(&case, regions, stream) }?;
            kernel.launch(stream, shape, regions.recv, &operands)
        });
        anyhow::Ok(Side::new(name, operands, run?))
    };
    let sides = vec![
        Side::new(
            OURS_ON_BUFFERS,
            plain,
            ours(bench, &mut memory.plain, shape, mode)?,
        ),
        Side::new(
            OURS_ON_WINDOWS,
            windows,
            ours(bench, &mut memory.windows, shape, mode)?,
        ),
        raw("NCCL on buffers, then a norm", raw_plain)?,
        raw("NCCL on windows, then a norm", memory.raw_windows)?,
    ];
    let timed = bench.race(sides, latency::turns(bench, mode), |operands, seed, run| {
        norm::count_wrong(
            comm,
            shape,
            operands,
            launch.calls_in_a_unit(),
            seed,
            || run(1),
        )
    })?;
    let (ours, raw) = timed.split_at(2);
    bench.report(Row::new(
        Suite::Fused,
        shape.to_string(),
        comm.size(),
        mode,
        ours,
        raw,
    ));
    Ok(())
}

fn ours<'a, K>(
    bench: &'a Bench,
    layer: &'a mut Layer<K>,
    shape: Shape,
    mode: Mode,
) -> Result<run::Run<'a>> {
    let (fast, len) = (bench.fast()?, shape.rows * shape.width);
    run::ours(bench.comm, mode.launch(), layer, move |on, layer, calls| {
        let (send, mut out) = (
            layer.pair.send.cast::<bf16>()?,
            layer.pair.recv.cast_mut::<bf16>()?,
        );
        let (send, mut out) = (send.slice(..len)?, out.slice_mut(..len)?);
        let (mut residual, weight) = (
            layer.residual.slice_mut(..len)?,
            layer.weight.slice(..shape.width)?,
        );
        (0..calls).try_for_each(|_| {
            fast.on(on)
                .all_reduce_rms_norm(&send, &mut residual, &weight, &mut out, EPSILON)
        })
    })
}
