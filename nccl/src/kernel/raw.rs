//! Launches without a generated launcher, for `nccl-fast`, whose kernels stand in for collectives.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{DriverError, result, sys};
use nccl_host::{Call, Place};
use smallvec::SmallVec;

use super::signature::Module;
use crate::comm::Attendance;
use crate::enqueue::{check_ranges, launch_kernel};
use crate::memory::{Hold, Lease, Readable, Shape, Usage, Writable, byte_size, require_aligned};
use crate::{Buffer, Comm, DevComm, Element, Error, OnStream, Result, Source, Target};

/// Whether `memory` lies in a window of the comm of `place`. The ranks of a call agree on that, but
/// not on what their memory is to other comms. What cannot be leased lies in none.
pub fn lies_in_window(place: OnStream<'_>, memory: &impl Source) -> bool {
    let core = &place.comm.core;
    memory.nccl_shape().is_tied && {
        let _attendance = core.attend();
        Usage::new("window", core, place.stream)
            .and_then(|usage| memory.nccl_read(usage, "memory"))
            .is_ok_and(|lease| matches!(lease.place, Place::Window { .. }))
    }
}

/// Where the LSA team has a window.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// The window's number, the same on all ranks.
    pub id: u32,
    /// Its address on the team's first rank.
    pub first: u64,
    /// The distance from there to each next rank's.
    pub stride: u64,
}

/// Like [`Comm::window`], as a buffer of the usual type.
#[track_caller]
pub fn mapped_window<T: Element>(comm: &Comm, len: usize) -> Result<(Buffer<T>, Mapping)> {
    let (window, handle) = comm.window_as(len)?;
    let usage = Usage::new("window", &comm.core, comm.stream_ref())?;
    let Place::Window { id, .. } = window.nccl_read(usage, "window")?.place else {
        unreachable!("it has just been made one");
    };
    let (first, stride) = (handle.first, u64::from(handle.stride_4g) << 32);
    Ok((window, Mapping { id, first, stride }))
}

/// Another reference that keeps the comm alive.
pub fn share(comm: &Comm) -> Comm {
    comm.share()
}

/// Whether `place` is one of `comm`'s.
#[inline]
pub fn belongs_to(place: OnStream<'_>, comm: &Comm) -> bool {
    Arc::ptr_eq(&place.comm.core, &comm.core)
}

/// How many of the comm's ranks have this rank's GPU.
pub fn ranks_on_gpu(comm: &Comm) -> u32 {
    comm.core.acquaintance.ranks_on_gpu
}

/// A kernel of a module that has one image for every NCCL. It stays valid until the process ends.
///
/// # Safety
///
/// The image is a fat binary.
pub unsafe fn function(
    call: &'static str,
    comm: &Comm,
    module: &'static Module,
    symbol: &CStr,
) -> Result<sys::CUfunction> {
    // SAFETY: the caller's promise. Modules are never unloaded.
    unsafe {
        let module = module.load(call, &module.images[0], comm.context())?;
        Ok(result::module::get_function(module, symbol.to_owned())?)
    }
}

/// Work of a comm's in the making, and the leases of its memory.
pub struct RawLaunch<'a> {
    usage: Usage<'a>,
    holds: SmallVec<[Hold<'a>; 6]>,
    /// Each with whether it is written.
    ranges: SmallVec<[(Range<u64>, bool); 6]>,
    may_alias: bool,
}

impl<'a> RawLaunch<'a> {
    /// Has `work` lease memory and queue kernels on `place`, under the watchdog's eye.
    #[inline]
    pub fn with(
        call: &'static str,
        place: OnStream<'a>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let core = &place.comm.core;
        let attendance: Attendance<'_> = core.attend();
        let launched = Usage::new(call, core, place.stream).and_then(|usage| {
            work(&mut Self {
                usage,
                holds: SmallVec::new(),
                ranges: SmallVec::new(),
                may_alias: false,
            })
        });
        attendance.end(launched)
    }

    /// Refuses the memory that `lease` leases, if a launch would. Work of several launches calls it
    /// first, so that a bad argument changes nothing.
    pub fn rehearse(
        call: &'static str,
        place: OnStream<'a>,
        lease: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        Self::with(call, place, |launch| {
            lease(launch).and_then(|()| launch.require_apart())
        })
    }

    #[inline]
    fn require_apart(&mut self) -> Result<()> {
        match self.may_alias {
            true => check_ranges(self.usage.call, &mut self.ranges),
            false => Ok(()),
        }
    }

    /// Whether the work goes into a graph.
    #[inline]
    pub fn is_captured(&self) -> bool {
        self.usage.is_captured
    }

    /// Leases `memory` to be read, and gives its address.
    #[inline]
    pub fn read(&mut self, argument: &'static str, memory: &'a impl Source) -> Result<u64> {
        let shape = memory.nccl_shape();
        self.keep(
            argument,
            shape,
            false,
            memory.nccl_read(self.usage, argument)?,
        )
    }

    /// Leases `memory` to be read and written, and gives its address.
    #[inline]
    pub fn write(&mut self, argument: &'static str, memory: &'a mut impl Target) -> Result<u64> {
        let shape = memory.nccl_shape();
        self.keep(
            argument,
            shape,
            true,
            memory.nccl_write(self.usage, argument)?,
        )
    }

    #[inline]
    fn keep(
        &mut self,
        argument: &'static str,
        shape: Shape,
        written: bool,
        lease: Lease<'a>,
    ) -> Result<u64> {
        let (call, address, alignment) = (self.usage.call, lease.address, shape.dtype.size());
        self.may_alias |= lease.hold.is_foreign();
        self.holds.push(lease.hold);
        require_aligned(call, argument, address, alignment)?;
        let bytes = byte_size(call, argument, shape.len, alignment)? as u64;
        if bytes > 0 {
            self.ranges
                .push((address..address.saturating_add(bytes), written));
        }
        Ok(address)
    }

    /// Records `call`, and has `launch` queue its kernels: after all earlier ones on `dev`, if given.
    ///
    /// # Safety
    ///
    /// `call` is of the kind `Kernel`, or of a low-latency one. A peer that finds its own NCCL call
    /// matched lets NCCL write straight into this rank's memory.
    #[inline]
    pub unsafe fn queue(
        &mut self,
        call: &Call,
        dev: Option<&DevComm>,
        launch: impl FnOnce(sys::CUstream) -> Result<(), DriverError>,
    ) -> Result<()> {
        let usage = self.usage;
        self.require_apart()?;
        let mut order = dev.map(DevComm::order);
        let in_order = order.as_mut().map(|order| order.nccl_write(usage, "dev"));
        let _in_order = in_order.transpose()?;
        let launched = launch_kernel(usage, call, || launch(usage.stream.cu_stream()));
        launched.map_err(|error| match error {
            // The peers have been told of the call, and would wait for it.
            Error::Cuda(_) if call.kind != nccl_host::CallKind::Kernel => {
                usage.core.fail_with(error)
            }
            error => error,
        })
    }
}

/// Refuses `values`, one from each rank, unless they are equal.
pub fn require_equal<T: PartialEq + std::fmt::Display>(
    call: &'static str,
    what: &'static str,
    values: impl IntoIterator<Item = T>,
) -> Result<()> {
    crate::comm::require_equal(call, what, values)
}
