//! Sums of 16-bit types through NCCL that are still made in `f32`.

use std::sync::Arc;

use nccl::kernel_rt::RawLaunch;
use nccl::{Buffer, Comm, OnStream, Op, Result, Source, Target};
use parking_lot::Mutex;

use crate::abi::Conversion;
use crate::choices::Collective;
use crate::kernels::{Kernel, Kernels};
use crate::shape::Shape;
use crate::work::{Operands, Work, local_call};

const STAGING_LEN: usize = 8 << 20;

pub struct Widening {
    kernels: Arc<Kernels>,
    staging: Mutex<Buffer<f32>>,
}

impl Widening {
    pub fn new(comm: &Comm, kernels: Arc<Kernels>) -> Result<Self> {
        Ok(Self {
            kernels,
            staging: Mutex::new(comm.alloc(STAGING_LEN)?),
        })
    }

    /// Widens as much as there is room for, has NCCL sum it, narrows the result, and so on.
    #[track_caller]
    pub fn sum(
        &self,
        place: OnStream<'_>,
        rank: usize,
        work: Work,
        mut operands: Operands<'_, impl Source, impl Target>,
    ) -> Result<()> {
        let (name, parts) = (work.collective.name(), work.collective.parts(work.ranks).0);
        let mut staging = self.staging.lock();
        let step = STAGING_LEN / parts;
        for start in (0..work.count).step_by(step) {
            let count = step.min(work.count - start);
            let own = if parts > 1 { rank * count } else { 0 };
            let mut convert = |staging: &mut Buffer<f32>, widens: bool| {
                RawLaunch::with(name, place, |launch| {
                    let job = work.job(operands.lease(launch)?);
                    let wide = launch.write("staging", staging)?;
                    let (kernel, call, narrow, wide, parts) = match widens {
                        true => (&self.kernels.widen, work.call(), job.send, wide, parts),
                        false => (
                            &self.kernels.narrow,
                            local_call(work.site),
                            job.recv,
                            wide + 4 * own as u64,
                            1,
                        ),
                    };
                    let conversion = Conversion {
                        narrow: narrow + 2 * start as u64,
                        wide,
                        stride: job.send_stride,
                        count: count as u32,
                        parts: parts as u32,
                        arithmetic: work.arithmetic,
                    };
                    // SAFETY: each part lies within its leased buffer, and all fit in the staging one.
                    unsafe { queue(kernel, launch, &call, &conversion) }
                })
            };
            convert(&mut staging, true)?;
            let mut wide = staging.slice_mut(..count * parts)?;
            match work.collective {
                Collective::ReduceScatter => place.reduce_scatter_in_place(&mut wide, Op::Sum)?,
                _ => place.all_reduce_in_place(&mut wide, Op::Sum)?,
            }
            convert(&mut staging, false)?;
        }
        Ok(())
    }
}

/// # Safety
///
/// `launch` has leased all the memory that `conversion` describes, and `call` is this crate's.
pub unsafe fn queue(
    kernel: &Kernel<Conversion>,
    launch: &mut RawLaunch<'_>,
    call: &nccl_host::Call,
    conversion: &Conversion,
) -> Result<()> {
    let elements = (conversion.count * conversion.parts) as usize;

    // SAFETY: the caller's promise.
    unsafe {
        launch.queue(call, None, |stream| {
            kernel.launch(stream, Shape::for_elements(elements), conversion)
        })
    }
}
