//! NCCL's allocator, and registered buffers.

use super::Status;
use super::comm::Comm;
use crate::cuda::context::Context;
use crate::env;
use crate::ffi::Out;
use crate::handles::{self, Live};
use crate::memory::{self, Origin, Span};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Set in a window's handle, it stands for the plain registration under that window.
const UNDER_WINDOW: usize = 1;

/// Forbids freeing its memory. Work that uses the memory holds a reference until it has run.
pub struct Registration {
    pub span: Span,
    pub is_window: bool,
    live: Mutex<Option<Live>>,
    /// References to the plain registration that NCCL makes along with a window.
    plain_references: AtomicUsize,
}

impl Registration {
    pub fn pin(comm: &Comm, span: Span, is_window: bool) -> Arc<Self> {
        span.check_on(comm.context.device);
        span.allocation().registrations.fetch_add(1, SeqCst);
        let live = Mutex::new(Some(Live::new(if is_window {
            "window"
        } else {
            "registration"
        })));
        Arc::new(Self {
            span,
            is_window,
            live,
            plain_references: AtomicUsize::new(is_window.into()),
        })
    }

    /// Lets the memory be freed. A window that ends this way, with its comm, stays counted: NCCL leaks it.
    pub fn unpin(&self) {
        self.span.allocation().registrations.fetch_sub(1, SeqCst);
        let live = self.live.lock().take();
        if self.is_window {
            std::mem::forget(live);
        }
    }
}

pub fn is_enabled() -> bool {
    env::nccl_number("NCCL_LOCAL_REGISTER", 1) != 0
}

pub fn covering(comm: &Comm, buffers: [Span; 2]) -> Vec<Arc<Registration>> {
    let state = comm.state.lock();
    let in_use = |registration: &&Arc<Registration>| {
        buffers
            .iter()
            .any(|buffer| buffer.overlaps(registration.span))
    };
    state
        .registrations
        .values()
        .filter(in_use)
        .cloned()
        .collect()
}

/// Gives a handle that, like NCCL's, is not a device address.
pub fn register(comm: &Comm, span: Span, is_window: bool) -> usize {
    let (handle, registration) = (handles::fresh(), Registration::pin(comm, span, is_window));
    comm.state.lock().registrations.insert(handle, registration);
    handle
}

pub fn deregister(call: &str, comm: &Comm, handle: usize, is_window: bool) {
    let found = comm
        .state
        .lock()
        .registrations
        .remove(&handle)
        .filter(|found| found.is_window == is_window);
    let registration =
        found.unwrap_or_else(|| misuse!("{call}: {handle:#x} is not registered with this comm"));
    require!(
        Arc::strong_count(&registration) == 1,
        "{call}: queued work still uses the memory at {:#x}",
        registration.span.address
    );
    registration.live.lock().take();
    registration.unpin();
}

/// Another reference to the plain registration under the window that has this very memory.
fn share_window(comm: &Comm, span: Span) -> Option<usize> {
    let state = comm.state.lock();
    let mut windows = state
        .registrations
        .iter()
        .filter(|(_, found)| found.is_window);
    let (handle, window) = windows
        .find(|(_, found)| (found.span.address, found.span.len) == (span.address, span.len))?;
    window.plain_references.fetch_add(1, SeqCst);
    Some(handle | UNDER_WINDOW)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(comm: usize, address: u64, len: usize, out: Out<usize>) -> Status {
    let comm = Comm::entered("ncclCommRegister", comm)?;
    out.set(if is_enabled() && len > 0 {
        let span = Span::new("ncclCommRegister", address, len);
        share_window(&comm, span).unwrap_or_else(|| register(&comm, span, false))
    } else {
        0
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: usize, handle: usize) -> Status {
    let comm = Comm::entered("ncclCommDeregister", comm)?;
    if handle & UNDER_WINDOW != 0 {
        let window = comm
            .state
            .lock()
            .registrations
            .get(&(handle ^ UNDER_WINDOW))
            .cloned();
        require!(
            window.is_some_and(|window| window.plain_references.fetch_sub(1, SeqCst) > 0),
            "ncclCommDeregister: {handle:#x} is not registered with this comm"
        );
    } else if handle != 0 {
        deregister("ncclCommDeregister", &comm, handle, false);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(out: Out<u64>, len: usize) -> Status {
    let address = memory::allocate(
        Origin::NcclAllocator,
        Context::current("ncclMemAlloc").device,
        len,
    );
    out.set(address.ok_or_else(|| warned!(CUDA, "Cuda failure 2 'out of memory'"))?);
    Ok(())
}

/// Waits for nothing.
#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(base: u64) -> Status {
    memory::free(Origin::NcclAllocator, base);
    Ok(())
}
