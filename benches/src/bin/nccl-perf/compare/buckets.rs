//! The `buckets` suite: a model's gradients in buckets, against a call for each tensor.

use std::cell::RefCell;

use anyhow::{Context, Result};
use cudarc::nccl::{NcclType, ReduceOp};
use nccl::cudarc::driver::{CudaSlice, DevicePtr};
use nccl::half::{bf16, f16};
use nccl::{DType, Element, Op};
use nccl_fast::Buckets;

use super::bench::{Bench, Side, keep, of_cudarc};
use super::report::{Row, all, lowest};
use super::{Description, Mode, Suite, models};
use crate::args::Compare;
use crate::case::{Case, Collective};
use crate::check::{Region, Regions};
use crate::ranks::apart;
use crate::run::{self, Launch};

pub const SUITE: Description = Description {
    method: "Buckets against cudarc's call for each tensor, and against one group of raw calls. A \
             call is a whole step, to completion, with all gradients ready at once.",
    ranks: &[2, 4],
    usual_modes: &[Mode::Eager],
    modes: &[Mode::Eager],
    has_cases: |args, _| !cases(args).is_empty(),
    run,
    verdict: |rows| {
        all([(CUDARC, 2.0), (GROUP, 1.0)].map(|(baseline, target)| {
            let rows = Vec::from_iter(rows.iter().copied().filter(|row| row.baseline == baseline));
            let (words, is_met) = lowest(&rows, target);
            (format!("against {baseline}, {words}"), is_met)
        }))
    },
};

pub const CUDARC: &str = "cudarc per tensor";
pub const GROUP: &str = "one NCCL group";
const MILLISECONDS: usize = 80;
/// A seed shortens each tensor by up to this share of it.
const JITTER: usize = 16;

/// Each model's name, and its gradients' lengths in the order in which a backward pass gives them.
fn cases(args: &Compare) -> Vec<(&'static str, Vec<usize>)> {
    let mut cases = vec![
        ("GPT-2 small", models::gpt2_small()),
        ("ResNet-50", models::resnet50()),
    ];
    for (index, (_, lens)) in cases.iter_mut().enumerate() {
        let mut random = args.random(index);
        lens.reverse();
        for len in lens {
            *len = (args.max_bytes / args.dtype.size()).clamp(1, *len);
            *len -= random
                .as_mut()
                .map_or(0, |random| random.usize(..=*len / JITTER));
        }
    }
    cases.retain(|(name, _)| args.wants(name));
    cases
}

fn run(bench: &Bench, _: Mode) -> Result<()> {
    let theirs = bench.cudarc_comm(&bench.comm.stream())?;
    let race = match bench.args.dtype {
        DType::F16 => race::<f16>,
        DType::BF16 => race::<bf16>,
        _ => race::<f32>,
    };
    for (name, lens) in cases(bench.args) {
        race(bench, theirs, name, &lens).context(name)?;
    }

    Ok(())
}

fn race<T: Element + NcclType>(
    bench: &Bench,
    theirs: &cudarc::nccl::Comm,
    name: &str,
    lens: &[usize],
) -> Result<()> {
    let (comm, stream, fast) = (bench.comm, bench.comm.stream(), bench.fast()?);
    let (buckets, slices) = apart(comm, || {
        let slices: Result<Vec<CudaSlice<T>>, _> =
            lens.iter().map(|&len| stream.alloc_zeros(len)).collect();
        Ok((Buckets::<T>::new(fast, lens, Op::Sum)?, slices?))
    })?;
    let call = |address, len| {
        let bytes = len * size_of::<T>();
        let case = Case::new(Collective::AllReduce, T::DTYPE, Op::Sum, comm.size(), bytes);
        // SAFETY: the tensor is that long, and is never freed.
        let send = unsafe { Region::new(address, bytes) };
        (case, Regions { send, recv: send })
    };
    let in_slices = Vec::from_iter(
        slices
            .iter()
            .map(|slice| call(slice.device_ptr(&stream).0, slice.len())),
    );
    let in_buckets = (0..lens.len())
        .map(|index| Ok(call(buckets.tensor(index)?.address(), lens[index])))
        .collect::<Result<_>>()?;

    let (buckets, slices) = (keep(buckets), &*keep(RefCell::new(slices)));
    let bucketed = run::ours(comm, Launch::Eager, buckets, |_, buckets, steps| {
        (0..steps).try_for_each(|_| {
            (0..lens.len()).try_for_each(|index| buckets.ready(index))?;
            buckets.finish()
        })
    })?;
    let listed = run::ours(comm, Launch::Eager, slices, |_, slices, steps| {
        (0..steps).try_for_each(|_| fast.all_reduce_many(slices.borrow_mut().iter_mut(), Op::Sum))
    })?;
    let one_by_one = bench.raw.run(Launch::Eager, |_| {
        let reduce = |slice| theirs.all_reduce_in_place(slice, &ReduceOp::Sum).map(drop);
        slices
            .borrow_mut()
            .iter_mut()
            .try_for_each(reduce)
            .map_err(of_cudarc)
    })?;
    let grouped = bench.raw.run(Launch::Eager, |stream| {
        // SAFETY: each region is as long as its case, and all ranks have the same tensors.
        let reduce = |(case, regions): &_| unsafe { bench.raw.call(case, *regions, stream) };
        bench.raw.group(|| in_slices.iter().try_for_each(reduce))
    })?;
    let sides = vec![
        Side::new("Buckets", in_buckets, bucketed),
        Side::new("all_reduce_many", in_slices.clone(), listed),
        Side::new(CUDARC, in_slices.clone(), one_by_one),
        Side::new(GROUP, in_slices.clone(), grouped),
    ];
    let timed = bench.race_calls(sides, bench.turns(1, 1, MILLISECONDS))?;
    for baseline in timed[2..].chunks(1) {
        let row = Row::new(
            Suite::Buckets,
            name.to_owned(),
            comm.size(),
            Mode::Eager,
            &timed[..1],
            baseline,
        );
        bench.report(row.showing(&timed[1]));
    }

    Ok(())
}
