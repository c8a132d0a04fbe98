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

use super::lease::Release;
use super::{Lease, Readable, Shape, Source, Usage, Writable};
use crate::{Element, Error, Result, cuda};

/// The slice's home stream, if the operation runs on another.
#[inline(always)]
fn away_from(
    home: &Arc<CudaStream>,
    usage: Usage<'_>,
    argument: &'static str,
) -> Result<Option<Arc<CudaStream>>> {
    cuda::require_context(usage.call, argument, usage.core.context(), home.context())?;
    if cuda::is_per_thread(home)
        && home.context().is_event_tracking()
        && !Arc::ptr_eq(home.context(), usage.core.context())
    {
        // Whichever thread drops it would free it on a stream of its own, with nothing to wait for.
        let reason = format!(
            "`{argument}` is on the per-thread stream of another `CudaContext`; make the comm with that one"
        );
        return Err(Error::invalid(usage.call, reason));
    }
    // A capture cannot wait for work outside it.
    if home.cu_stream() == usage.stream.cu_stream() || usage.is_captured {
        return Ok(None);
    }
    cuda::prepare(usage.call, home)?;
    Ok(Some(home.clone()))
}

/// `shares_event` says whether another use that is under way may record the same event.
#[inline(always)]
fn lease<'a>(
    (address, mut guard): (u64, SyncOnDrop<'a>),
    mut home: Option<Arc<CudaStream>>,
    usage: Usage<'a>,
    shares_event: bool,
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
        } else if !shares_event {
            home = None;
        }
    }
    let release = Release::Cudarc {
        event,
        stream: usage.stream,
        shares_event,
        home,
    };
    Ok(Lease::new(address, release))
}

#[inline]
pub(super) fn release(
    event: Option<&CudaEvent>,
    stream: &CudaStream,
    shares_event: bool,
    home: Option<&CudaStream>,
) -> Result<(), DriverError> {
    cuda::bind(stream.context())?;
    if let Some(event) = event {
        if shares_event {
            // The event may stand for work on another stream, which must not be forgotten.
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
                Shape::plain(T::DTYPE, DeviceSlice::len(self))
            }

            #[inline]
            fn nccl_read<'a>(&'a self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
                let _attendance = usage.ready_to_borrow(argument)?;
                let home = away_from(DeviceSlice::stream(self), usage, argument)?;
                // On the home stream this does as cudarc's own reads do, and saves a driver call.
                let is_away = home.is_some();
                lease(self.device_ptr(usage.stream), home, usage, is_away)
            }
        }
    )*};
}

macro_rules! writable {
    ($($slice:ty: $shares_event:literal),*) => {$(
        impl<T: Element> Writable for $slice {
            #[inline]
            fn nccl_write<'a>(&'a mut self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
                let _attendance = usage.ready_to_borrow(argument)?;
                let home = away_from(DeviceSlice::stream(self), usage, argument)?;
                lease(self.device_ptr_mut(usage.stream), home, usage, $shares_event)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
// The views that one slice is split into all record its write event.
writable!(CudaSlice<T>: false, CudaViewMut<'_, T>: true);
