//! The few driver calls that this crate makes itself.
//!
//! cudarc's own wrappers bind the context on every call and skip their work when an unrelated error
//! is pending in it. Ordering must be neither slow nor skipped.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result, sys};
use parking_lot::Mutex;

use crate::{Error, Result};

/// The context of comms whose user gave none. They share it, because a context's first stream
/// waits for the whole GPU, and so that cudarc orders one comm's slices on another's stream.
pub(crate) fn own_context(device: usize) -> Result<Arc<CudaContext>> {
    static CONTEXTS: Mutex<BTreeMap<usize, Weak<CudaContext>>> = Mutex::new(BTreeMap::new());
    let mut contexts = CONTEXTS.lock();
    let known = contexts.entry(device).or_default();
    let context = known
        .upgrade()
        .map_or_else(|| CudaContext::new(device), Ok)?;
    *known = Arc::downgrade(&context);
    Ok(context)
}

/// Makes `context` current on this thread.
#[inline(always)]
pub(crate) fn bind(context: &CudaContext) -> Result<(), DriverError> {
    let mut current = std::ptr::null_mut();
    // SAFETY: it writes the one pointer.
    unsafe { sys::cuCtxGetCurrent(&mut current) }.result()?;
    if current != context.cu_ctx() {
        // SAFETY: the borrow keeps the context alive.
        unsafe { result::ctx::set_current(context.cu_ctx()) }?;
    }
    Ok(())
}

/// The context that is current on this thread, if it is not `expected`.
pub(crate) fn other_current_context(expected: &CudaContext) -> Option<Result<Arc<CudaContext>>> {
    let current = result::ctx::get_current()
        .ok()?
        .filter(|&current| current != expected.cu_ctx())?;
    let identify = || {
        let mut device = 0;
        // SAFETY: it writes the one number.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result()?;
        let primary = own_context(device as usize)?;
        if primary.cu_ctx() != current {
            return Err(Error::Context {
                call: "copy",
                argument: "destination",
                device: device as usize,
            });
        }
        Ok(primary)
    };
    Some(identify())
}

/// Whether this handle means a different stream on each thread.
#[inline]
pub(crate) fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream() as usize == 2
}

/// Whether work queued on `stream` would go into a graph. Its context must be current.
#[inline(always)]
pub(crate) fn is_capturing(stream: &CudaStream) -> Result<bool, DriverError> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the borrow keeps the stream alive.
    match unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) } {
        sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
        code => code
            .result()
            .map(|()| status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
    }
}

/// Binds the stream's context, and refuses a stream that is being captured.
#[inline(always)]
pub(crate) fn prepare(call: &'static str, stream: &CudaStream) -> Result<()> {
    bind(stream.context())?;
    if is_capturing(stream)? {
        return Err(Error::Capturing { call }.unlikely());
    }
    Ok(())
}

/// Records `event` on `stream`, whose context must be current.
#[inline]
pub(crate) fn record(event: &CudaEvent, stream: &CudaStream) -> Result<(), DriverError> {
    // SAFETY: the borrows keep both alive.
    unsafe { result::event::record(event.cu_event(), stream.cu_stream()) }
}

/// Makes `stream`, whose context must be current, wait for `event`.
#[inline]
pub(crate) fn wait(stream: &CudaStream, event: &CudaEvent) -> Result<(), DriverError> {
    let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
    // SAFETY: the borrows keep both alive.
    unsafe { result::stream::wait_event(stream.cu_stream(), event.cu_event(), flags) }
}

/// An event that completes with everything queued on `stream` so far.
pub(crate) fn tail_of(stream: &CudaStream) -> Result<CudaEvent, DriverError> {
    let event = stream.context().new_event(None)?;
    record(&event, stream)?;
    Ok(event)
}

/// Whether the work before `event` has finished.
pub(crate) fn is_complete(event: &CudaEvent) -> Result<bool, DriverError> {
    let _polling = Polling::begin();
    // SAFETY: the borrow keeps the event alive.
    readiness(unsafe { sys::cuEventQuery(event.cu_event()) })
}

/// Whether no work before `events` can still run. An error has ended the context, and that work with it.
pub(crate) fn have_ended(events: &[Arc<CudaEvent>]) -> bool {
    events.iter().all(|event| is_complete(event) != Ok(false))
}

/// Whether `stream`, whose context must be current, has nothing left to do.
pub(crate) fn is_idle(stream: &CudaStream) -> Result<bool, DriverError> {
    let _polling = Polling::begin();
    // SAFETY: the borrow keeps the stream alive.
    readiness(unsafe { sys::cuStreamQuery(stream.cu_stream()) })
}

fn readiness(code: sys::CUresult) -> Result<bool, DriverError> {
    match code {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        code => code.result().map(|()| true),
    }
}

/// While one lives, this thread's queries and frees do not spoil a capture on some other stream.
pub(crate) struct Polling(Option<sys::CUstreamCaptureMode>);

thread_local! {
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
}

impl Polling {
    /// Inside another it does nothing.
    pub fn begin() -> Self {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        Self((!IS_POLLING.replace(true)).then(|| exchange_capture_mode(relaxed)))
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            exchange_capture_mode(earlier);
            IS_POLLING.set(false);
        }
    }
}

fn exchange_capture_mode(mut mode: sys::CUstreamCaptureMode) -> sys::CUstreamCaptureMode {
    // SAFETY: the pointer is to a valid mode, which is the only way for the call to fail.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    mode
}

/// Refuses a stream or buffer whose context is not `expected`.
#[inline]
pub(crate) fn require_context(
    call: &'static str,
    argument: &'static str,
    expected: &CudaContext,
    actual: &CudaContext,
) -> Result<()> {
    if expected.cu_ctx() == actual.cu_ctx() {
        return Ok(());
    }
    Err(misplaced(
        call,
        argument,
        expected.ordinal(),
        actual.ordinal(),
    ))
}

#[cold]
fn misplaced(call: &'static str, argument: &'static str, expected: usize, actual: usize) -> Error {
    if expected == actual {
        return Error::Context {
            call,
            argument,
            device: actual,
        };
    }
    Error::Device {
        call,
        argument,
        expected,
        actual,
    }
}

/// NCCL works through the CUDA runtime, which switches to a GPU's primary context as it pleases.
pub(crate) fn require_primary(call: &'static str, context: &Arc<CudaContext>) -> Result<()> {
    if context.is_primary() {
        return Ok(());
    }
    require_context(
        call,
        "context",
        &*CudaContext::new(context.ordinal())?,
        context,
    )
}
