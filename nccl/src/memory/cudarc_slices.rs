//! cudarc's slices and views as buffers.
//!
//! cudarc orders a slice's uses through one read and one write event, and frees it on its home
//! stream. That leaves two gaps, both closed here by making the home stream wait for the operation:
//! a later read overwrites the read event, and a slice of another `CudaContext` object may not be
//! tracked at all.

use std::sync::Arc;

use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
    DriverError, SyncOnDrop,
};
use nccl_host::Place;

use super::lease::Release;
use super::{Access, Lease, Readable, Shape, Source, Usage, Writable};
use crate::{Element, Result, cuda};

/// The slice's home stream, if the operation runs on another.
#[inline]
fn away_from(
    home: &Arc<CudaStream>,
    usage: Usage<'_>,
    argument: &'static str,
) -> Result<Option<Arc<CudaStream>>> {
    cuda::require_context(usage.call, argument, usage.core.context(), home.context())?;
    if home.cu_stream() == usage.stream.cu_stream() {
        return Ok(None);
    }
    cuda::prepare(usage.call, home)?;
    Ok(Some(home.clone()))
}

#[inline]
fn lease<'a>(
    (address, mut guard): (u64, SyncOnDrop<'a>),
    mut home: Option<Arc<CudaStream>>,
    usage: Usage<'a>,
    access: Access,
) -> Result<Lease<'a>> {
    let event = match &mut guard {
        SyncOnDrop::Record(target) => target.take().map(|(event, _)| event),
        SyncOnDrop::Sync(_) => None,
    };
    // An error that was pending in the context has made cudarc skip a wait.
    usage.stream.context().check_err()?;
    if let Some(stream) = &home {
        let tracked = event.is_some()
            && Arc::ptr_eq(stream.context(), usage.core.context())
            && stream.context().is_managing_stream_synchronization();
        if !tracked {
            cuda::wait(usage.stream, &cuda::tail_of(stream)?)?;
        } else if access == Access::Write {
            home = None;
        }
    }
    let release = Release::Cudarc {
        event,
        stream: usage.stream,
        access,
        home,
    };
    Ok(Lease {
        address,
        place: Place::Plain,
        release,
    })
}

pub(super) fn release(
    event: Option<&CudaEvent>,
    stream: &CudaStream,
    access: Access,
    home: Option<&CudaStream>,
) -> Result<(), DriverError> {
    cuda::bind(stream.context())?;
    if let Some(event) = event {
        if access == Access::Read && home.is_some() {
            // The event may stand for a read on another stream, which must not be forgotten.
            cuda::wait(stream, event)?;
        }
        cuda::record(event, stream)?;
    }
    match home {
        None => Ok(()),
        // Another thread's read may already have taken the slice's event over.
        Some(home) => cuda::wait(home, &cuda::tail_of(stream)?),
    }
}

macro_rules! readable {
    ($($slice:ty),*) => {$(
        impl<T: Element> Source for $slice {
            type Element = T;
        }

        impl<T: Element> Readable for $slice {
            #[inline]
            fn nccl_shape(&self) -> Shape {
                Shape { dtype: T::DTYPE, len: DeviceSlice::len(self) }
            }

            #[inline]
            fn nccl_read<'a>(&'a self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
                let home = away_from(DeviceSlice::stream(self), usage, argument)?;
                lease(self.device_ptr(usage.stream), home, usage, Access::Read)
            }
        }
    )*};
}

macro_rules! writable {
    ($($slice:ty),*) => {$(
        impl<T: Element> Writable for $slice {
            #[inline]
            fn nccl_write<'a>(&'a mut self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
                let home = away_from(DeviceSlice::stream(self), usage, argument)?;
                lease(self.device_ptr_mut(usage.stream), home, usage, Access::Write)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
