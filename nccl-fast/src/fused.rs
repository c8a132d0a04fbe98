//! An all-reduce with a residual add and an RMSNorm.

use std::panic::Location;

use nccl::kernel_rt::{Facts, RawLaunch};
use nccl::{Error, Op, Result, Source, Target};
use nccl_host::{Call, CallKind};

use crate::FastOn;
use crate::abi::{Arithmetic, Norm};
use crate::calls::Route;
use crate::choices::Collective;
use crate::limits::{GROUP_BYTES, MOST_GROUPS};
use crate::shape::Shape;
use crate::work::{Operands, Work, local_call};

const CALL: &str = "all_reduce_rms_norm";
const MOST_ROW_BYTES: usize = MOST_GROUPS * GROUP_BYTES;

impl FastOn<'_> {
    #[inline]
    #[track_caller]
    pub(crate) fn fused<S: Source>(
        &self,
        send: &S,
        residual: &mut impl Target,
        weight: &impl Source,
        recv: &mut impl Target<Element = S::Element>,
        epsilon: f32,
    ) -> Result<()> {
        let (input, output, comm) = (Facts::of(send), Facts::of(recv), self.fast.comm());
        let row_bytes = check(
            input,
            Facts::of(residual),
            Facts::of(weight),
            output,
            epsilon,
        )?;
        let Some(work) = Work::of(
            Collective::AllReduce,
            (input, output),
            Some(Op::Sum),
            comm.size(),
        ) else {
            // There are no rows.
            return self.place.all_reduce(send, recv, Op::Sum);
        };
        let kernels = self
            .fast
            .0
            .kernels
            .as_ref()
            .map_err(|reason| Error::Unsupported {
                call: CALL,
                reason: format!("the norm needs a kernel, but {reason}"),
            })?;
        let operands = Operands {
            send: Some(send),
            recv,
        };
        let route = self.route(&work, work.bytes(), || operands.lie_in_windows(self.place));
        let site = Location::caller();
        if !matches!(route, Route::Ours(..)) {
            RawLaunch::rehearse(CALL, self.place, |launch| {
                lease(launch, send, recv, residual, weight).map(drop)
            })?;
            self.all_reduce(send, recv, Op::Sum)?;
        }
        RawLaunch::with(CALL, self.place, |launch| {
            let [send, recv, residual, weight] = lease(launch, send, recv, residual, weight)?;
            let mut job = work.job((send, recv));
            job.norm = Norm {
                residual,
                weight,
                rows: job.bytes / u64::from(row_bytes),
                row_bytes,
                per_element: work.dtype.size() as f32 / row_bytes as f32,
                epsilon,
                ..Norm::default()
            };
            if let Route::Ours(engine, algorithm) = route {
                let call = Call {
                    kind: CallKind::FastAllReduceRmsNorm,
                    peer: row_bytes,
                    ..work.call()
                };
                // SAFETY: `check` has checked the lengths of what was just leased.
                return unsafe { engine.collective(launch, call, algorithm, job) };
            }
            let shape = Shape::for_norm_alone(&mut job);
            // SAFETY: as above.
            unsafe {
                launch.queue(&local_call(site), None, |stream| {
                    kernels.norm.launch(stream, shape, &job)
                })
            }
        })
    }
}

/// The addresses of all four, in this order.
#[inline]
fn lease<'l>(
    launch: &mut RawLaunch<'l>,
    send: &'l impl Source,
    recv: &'l mut impl Target,
    residual: &'l mut impl Target,
    weight: &'l impl Source,
) -> Result<[u64; 4]> {
    Ok([
        launch.read("send", send)?,
        launch.write("recv", recv)?,
        launch.write("residual", residual)?,
        launch.read("weight", weight)?,
    ])
}

/// Refuses bad arguments, and gives the size of a row.
#[inline]
fn check(send: Facts, residual: Facts, weight: Facts, recv: Facts, epsilon: f32) -> Result<u32> {
    let (call, dtype) = (CALL, send.dtype);
    let invalid = |reason| Err(Error::Invalid { call, reason });
    if Arithmetic::of(dtype, Op::Sum, 1).is_none() {
        return invalid(format!("the type must be f32, f16 or bf16, but is {dtype}"));
    }
    for (argument, facts, len) in [
        ("residual", residual, send.len),
        ("weight", weight, weight.len),
        ("recv", recv, send.len),
    ] {
        facts.require(call, argument, Facts { dtype, len })?;
    }
    let most = MOST_ROW_BYTES / dtype.size();
    if !(1..=most).contains(&weight.len) {
        return invalid(format!(
            "`weight` must have from 1 to {most} elements, but has {}",
            weight.len
        ));
    }
    if !send.len.is_multiple_of(weight.len) {
        return Err(Error::Indivisible {
            call,
            argument: "send",
            multiple: weight.len,
            actual: send.len,
        });
    }
    if !(0.0..f32::INFINITY).contains(&epsilon) {
        return invalid(format!(
            "`epsilon` must be finite and not negative, but is {epsilon}"
        ));
    }
    Ok((weight.len * dtype.size()) as u32)
}
