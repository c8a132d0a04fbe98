//! One operation's use of one buffer.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, DriverError};
use nccl_host::Place;

use super::Access;
use crate::comm::Core;
use crate::{DType, Error, Result, cuda};

/// The comm and stream that a call uses its buffers on. Having one means that the stream is on the
/// comm's GPU, that its context is current, and that it is not being captured.
#[derive(Clone, Copy)]
pub struct Usage<'a> {
    pub(crate) core: &'a Core,
    pub(crate) stream: &'a Arc<CudaStream>,
    pub(crate) call: &'static str,
}

impl<'a> Usage<'a> {
    #[inline]
    pub(crate) fn new(
        call: &'static str,
        core: &'a Core,
        stream: &'a Arc<CudaStream>,
    ) -> Result<Self> {
        core.check()?;
        cuda::require_context(call, "stream", core.context(), stream.context())?;
        cuda::prepare(call, stream)?;
        Ok(Self { core, stream, call })
    }
}

/// A buffer's element type and length.
#[derive(Clone, Copy)]
pub struct Shape {
    pub(crate) dtype: DType,
    pub(crate) len: usize,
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
        }),
    }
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
    pub(super) release: Release<'a>,
}

pub(super) enum Release<'a> {
    Nothing,
    Record(&'a CudaEvent, &'a CudaStream),
    /// See `cudarc_slices`.
    Cudarc {
        event: Option<&'a CudaEvent>,
        stream: &'a CudaStream,
        access: Access,
        home: Option<Arc<CudaStream>>,
    },
    Foreign(
        &'a dyn super::foreign::Released,
        &'a Arc<CudaStream>,
        Access,
    ),
}

impl Lease<'_> {
    /// Stands for an argument that the operation does not have.
    #[inline]
    pub(crate) const fn none() -> Self {
        Self {
            address: 0,
            place: Place::Plain,
            release: Release::Nothing,
        }
    }

    /// Whether the borrow checker may have missed that another argument is the same memory.
    #[inline]
    pub(crate) fn may_alias(&self) -> bool {
        matches!(self.release, Release::Foreign(..))
    }
}

impl Release<'_> {
    fn run(&self) -> Result<(), DriverError> {
        match self {
            Self::Nothing => Ok(()),
            Self::Record(event, stream) => {
                cuda::bind(stream.context())?;
                cuda::record(event, stream)
            }
            Self::Cudarc {
                event,
                stream,
                access,
                home,
            } => super::cudarc_slices::release(*event, stream, *access, home.as_deref()),
            Self::Foreign(memory, stream, access) => {
                memory.released(stream, *access);
                Ok(())
            }
        }
    }
}

impl Drop for Lease<'_> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.release, Release::Nothing)
            && let Err(error) = self.release.run()
        {
            // These calls fail only in a context that has failed for good, where nothing runs.
            tracing::debug!("cannot order a buffer's later uses: {error}");
        }
    }
}
