//! One operation's use of one buffer.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use nccl_host::Place;

use super::Access;
use crate::comm::{Attendance, Core};
use crate::{DType, Error, Result, cuda, graph};

/// The comm and stream that a call uses its buffers on. Having one means that the stream is on the
/// comm's GPU, that its context is current, and that it is not being captured, unless into a graph of ours.
#[derive(Clone, Copy)]
pub struct Usage<'a> {
    pub(crate) core: &'a Core,
    pub(crate) stream: &'a Arc<CudaStream>,
    pub(crate) call: &'static str,
    /// The work goes into the graph that this thread is recording.
    pub(crate) is_captured: bool,
    /// The driver has not been asked yet: see [`Usage::deferred`].
    is_deferred: bool,
}

impl<'a> Usage<'a> {
    #[inline(always)]
    pub(crate) fn new(
        call: &'static str,
        core: &'a Core,
        stream: &'a Arc<CudaStream>,
    ) -> Result<Self> {
        core.check()?;
        cuda::require_context(call, "stream", core.context(), stream.context())?;
        cuda::bind(stream.context())?;
        let is_captured = cuda::is_capturing(stream)?;
        if is_captured {
            graph::admit(call, core, stream)?;
        }
        Ok(Self {
            core,
            stream,
            call,
            is_captured,
            is_deferred: false,
        })
    }

    /// For a call of a group, which must check its stream again when it is launched. So the driver is
    /// asked before that only by a lease that has work to do. Check the comm after the leases.
    #[inline(always)]
    pub(crate) fn deferred(
        call: &'static str,
        core: &'a Core,
        stream: &'a Arc<CudaStream>,
    ) -> Result<Self> {
        let is_captured =
            core.handle.graphs.has_had_any() && Self::new(call, core, stream)?.is_captured;
        cuda::require_context(call, "stream", core.context(), stream.context())?;
        Ok(Self {
            core,
            stream,
            call,
            is_captured,
            is_deferred: !is_captured,
        })
    }

    /// Call before a lease uses the stream, and keep the result meanwhile, since that can block.
    #[inline(always)]
    pub(super) fn ready(self) -> Result<Option<Attendance<'a>>> {
        if !self.is_deferred {
            return Ok(None);
        }
        self.core.check()?;
        cuda::prepare(self.call, self.stream)?;
        Ok(Some(self.core.attend()))
    }

    /// Refuses a call that cannot go into a graph.
    pub(crate) fn eager(self) -> Result<Self> {
        match self.is_captured {
            true => Err(Error::invalid(self.call, "it cannot be part of a graph")),
            false => Ok(self),
        }
    }

    /// Like `ready`, for memory that a graph cannot keep alive unless the program has vouched for it.
    #[inline(always)]
    pub(super) fn ready_to_borrow(self, argument: &'static str) -> Result<Option<Attendance<'a>>> {
        if self.is_captured {
            graph::admit_borrowed(self.call, argument)?;
        }
        self.ready()
    }
}

/// A buffer's element type and length.
#[derive(Clone, Copy)]
pub struct Shape {
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    /// It is registered with some comm, or lies in a window.
    pub(crate) is_tied: bool,
}

impl Shape {
    #[inline]
    pub(crate) fn plain(dtype: DType, len: usize) -> Self {
        Self {
            dtype,
            len,
            is_tied: false,
        }
    }
}

/// The size of `len` items of `size` bytes, unless no allocation could be so large.
#[inline]
pub(crate) fn byte_size(
    call: &'static str,
    argument: &'static str,
    len: usize,
    size: usize,
) -> Result<usize> {
    match len as u128 * size as u128 {
        bytes if bytes <= isize::MAX as u128 => Ok(bytes as usize),
        bytes => Err(Error::Overflow {
            call,
            argument,
            bytes,
        }
        .unlikely()),
    }
}

/// Refuses an address that is no multiple of `alignment`, which is a power of two.
#[inline(always)]
pub(crate) fn require_aligned(
    call: &'static str,
    argument: &'static str,
    address: u64,
    alignment: usize,
) -> Result<()> {
    if address & (alignment as u64 - 1) != 0 {
        return Err(Error::Misaligned {
            call,
            argument,
            alignment,
            address,
        }
        .unlikely());
    }
    Ok(())
}

/// The private half of [`Source`](super::Source). Soundness rests on it, so users cannot implement it.
pub trait Readable {
    #[doc(hidden)]
    fn nccl_shape(&self) -> Shape;

    /// Orders the stream after the last write.
    #[doc(hidden)]
    fn nccl_read<'a>(&'a self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>>;
}

/// The private half of [`Target`](super::Target).
pub trait Writable: Readable {
    /// Orders the stream after every earlier use.
    #[doc(hidden)]
    fn nccl_write<'a>(&'a mut self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>>;
}

/// Permission to queue work on a buffer. Drop it after queueing: that orders later uses, and the
/// freeing of the memory, behind the work.
pub struct Lease<'a> {
    pub(crate) address: u64,
    pub(crate) place: Place,
    pub(crate) hold: Hold<'a>,
}

/// The part of a lease that acts when it is dropped. It drops its field by hand, so that dropping
/// one with nothing to do is one comparison.
pub(crate) struct Hold<'a>(ManuallyDrop<Release<'a>>);

pub(super) enum Release<'a> {
    Nothing,
    Record(&'a CudaEvent, &'a CudaStream),
    /// See `cudarc_slices`.
    Cudarc {
        event: Option<&'a CudaEvent>,
        stream: &'a CudaStream,
        shares_event: bool,
        home: Option<Arc<CudaStream>>,
    },
    Foreign(
        &'a dyn super::foreign::Released,
        &'a Arc<CudaStream>,
        Access,
    ),
}

impl<'a> Lease<'a> {
    #[inline]
    pub(super) const fn new(address: u64, release: Release<'a>) -> Self {
        Self {
            address,
            place: Place::Plain,
            hold: Hold(ManuallyDrop::new(release)),
        }
    }
}

impl Default for Hold<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self(ManuallyDrop::new(Release::Nothing))
    }
}

impl Hold<'_> {
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !matches!(*self.0, Release::Nothing)
    }

    /// Whether the borrow checker may have missed that another argument is the same memory.
    #[inline(always)]
    pub fn is_foreign(&self) -> bool {
        matches!(*self.0, Release::Foreign(..))
    }

    /// Fills an empty hold, at no cost if there is nothing to keep.
    #[inline(always)]
    pub fn move_to(self, empty: &mut Self) {
        let unneeded = if self.has_work() {
            std::mem::replace(empty, self)
        } else {
            self
        };
        std::mem::forget(unneeded);
    }
}

impl Release<'_> {
    #[inline(never)]
    fn with_events(self) {
        let ordered = match self {
            Self::Record(event, stream) => {
                cuda::bind(stream.context()).and_then(|()| cuda::record(event, stream))
            }
            Self::Cudarc {
                event,
                stream,
                shares_event,
                home,
            } => super::cudarc_slices::release(event, stream, shares_event, home.as_deref()),
            Self::Nothing | Self::Foreign(..) => Ok(()),
        };
        if let Err(error) = ordered {
            // These calls fail only in a context that has failed for good, where nothing runs.
            tracing::debug!("cannot order a buffer's later uses: {error}");
        }
    }
}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match *self.0 {
            Release::Nothing => {}
            Release::Foreign(memory, stream, access) => memory.released(stream, access),
            _ => std::mem::replace(&mut *self.0, Release::Nothing).with_events(),
        }
    }
}
