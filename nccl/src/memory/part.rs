//! A separately tracked piece of an allocation: what a buffer owns and a view borrows.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::lease::Release;
use super::tracker::Tracker;
use super::{Access, Allocation, Kept, Lease, Usage, require_aligned};
use crate::{Error, Result, cuda, graph};

pub(super) struct Part {
    pub tracker: Tracker,
    /// Whether the allocation has ties.
    pub is_tied: bool,
    pub home: Arc<CudaStream>,
    pub allocation: Arc<Allocation>,
}

impl Part {
    /// A part whose last write is the work now queued on `home`.
    pub fn new(allocation: Arc<Allocation>, home: &Arc<CudaStream>) -> Result<Arc<Self>> {
        let tracker = Tracker::written_on(home).inspect_err(|error| allocation.leak(error))?;
        Ok(Arc::new(Self {
            tracker,
            is_tied: !allocation.ties.is_empty(),
            home: home.clone(),
            allocation,
        }))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.allocation.outlive(self.tracker.take_uses());
    }
}

/// A range of elements in a part.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub part: &'a Arc<Part>,
    pub address: u64,
    pub len: usize,
}

impl<'a> Span<'a> {
    pub fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(Error::Range {
                call: "slice",
                len: self.len,
                start,
                end,
            });
        }
        Ok(Self {
            address: self.address + (start * size_of::<T>()) as u64,
            len: end - start,
            ..self
        })
    }

    pub fn cast<T, U>(self) -> Result<Self> {
        let (call, argument, size) = ("cast", "self", size_of::<U>());
        let bytes = self.len * size_of::<T>();
        if !bytes.is_multiple_of(size) {
            return Err(Error::Indivisible {
                call,
                argument,
                multiple: size / size_of::<T>(),
                actual: self.len,
            });
        }
        require_aligned(call, argument, self.address, size)?;
        Ok(Self {
            len: bytes / size,
            ..self
        })
    }

    /// # Safety
    ///
    /// For a write, the part is borrowed exclusively for `'a`.
    #[inline(always)]
    pub unsafe fn lease(
        self,
        usage: Usage<'a>,
        argument: &'static str,
        access: Access,
    ) -> Result<Lease<'a>> {
        // The stream has been checked before, so this spares reading the allocation.
        let is_free = self.part.tracker.is_free(usage.stream, access);
        if is_free && !self.part.is_tied && !usage.is_captured {
            return Ok(Lease::new(self.address, Release::Nothing));
        }
        // SAFETY: the caller's promise.
        unsafe { self.lease_with_care(usage, argument, access) }
    }

    /// # Safety
    ///
    /// As for [`lease`](Self::lease).
    #[cold]
    unsafe fn lease_with_care(
        self,
        usage: Usage<'a>,
        argument: &'static str,
        access: Access,
    ) -> Result<Lease<'a>> {
        let (allocation, _attendance) = (&self.part.allocation, usage.ready()?);
        cuda::require_context(
            usage.call,
            argument,
            usage.core.context(),
            &allocation.context,
        )?;
        let mut lease = if usage.is_captured {
            graph::keep(Kept::new(self.part, access));
            Lease::new(self.address, Release::Nothing)
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.lease_on(usage.call, usage.stream, access) }?
        };
        lease.place = allocation.place(usage.core, self.address);
        Ok(lease)
    }

    /// A lease for work that no comm takes part in. The stream must have been through `cuda::prepare`.
    ///
    /// # Safety
    ///
    /// As for [`lease`](Self::lease).
    pub unsafe fn lease_on(
        self,
        call: &'static str,
        stream: &'a Arc<CudaStream>,
        access: Access,
    ) -> Result<Lease<'a>> {
        // SAFETY: the caller's promise.
        let event = unsafe { self.part.tracker.begin(call, stream, Some(stream), access) }?;
        let release = event.map_or(Release::Nothing, |event| Release::Record(event, stream));
        Ok(Lease::new(self.address, release))
    }
}
