//! Contexts, and each thread's current one.

use super::queue::{self, Stream};
use super::{Error, Status, device};
use crate::ffi::Out;
use crate::handles;
use parking_lot::Mutex;
use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

/// Kept for the life of the process, so that a stale use can be named.
pub struct Context {
    pub handle: usize,
    pub device: usize,
    pub legacy_stream: OnceLock<Arc<Stream>>,
    pub streams: Mutex<Vec<Weak<Stream>>>,
    primary: bool,
    references: AtomicUsize,
    /// NCCL's CUDA runtime never releases a primary context that it has used.
    held_by_runtime: AtomicBool,
}

static CONTEXTS: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

thread_local! {
    static CURRENT: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static BELOW_CURRENT: RefCell<Vec<Option<&'static Context>>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    fn obtain(device: usize, primary: bool) -> &'static Context {
        let mut contexts = CONTEXTS.lock();
        if let Some(context) = contexts
            .iter()
            .find(|known| primary && known.primary && known.device == device)
        {
            return context;
        }
        let context = Box::leak(Box::new(Context {
            handle: handles::fresh(),
            device,
            legacy_stream: OnceLock::new(),
            streams: Mutex::default(),
            primary,
            references: AtomicUsize::new(0),
            held_by_runtime: AtomicBool::new(false),
        }));
        contexts.push(context);
        context
    }

    /// The context that the CUDA runtime uses for a device.
    pub fn of_runtime(device: usize) -> &'static Context {
        let context = Self::obtain(device, true);
        context.held_by_runtime.store(true, SeqCst);
        context
    }

    pub fn from_handle(handle: usize) -> &'static Context {
        let found = CONTEXTS
            .lock()
            .iter()
            .copied()
            .find(|context| context.handle == handle);
        found
            .unwrap_or_else(|| misuse!("use of context {handle:#x}, which was never made"))
            .alive()
    }

    pub fn current(call: &str) -> &'static Context {
        queue::refuse_in_host_function();
        CURRENT
            .get()
            .unwrap_or_else(|| misuse!("{call}: this thread has no current context"))
            .alive()
    }

    pub fn current_if_any() -> Option<&'static Context> {
        CURRENT.get()
    }

    pub fn alive(&self) -> &Self {
        require!(
            self.references.load(SeqCst) > 0 || self.held_by_runtime.load(SeqCst),
            "use of a context of device {} after its release",
            self.device
        );
        self
    }

    pub fn live_streams(&self) -> Vec<Arc<Stream>> {
        self.streams
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub fn synchronize(&self) {
        let tails: Vec<_> = self.live_streams().iter().map(Stream::tail).collect();
        tails.iter().for_each(queue::Mark::wait);
    }

    fn release(&self) {
        let before = self.references.fetch_sub(1, SeqCst);
        require!(
            before > 0,
            "a context of device {} was released more often than retained",
            self.device
        );
    }
}

/// NCCL "restores" the device with `cudaSetDevice`, which makes its primary context current.
pub fn restore_like_runtime() {
    CURRENT.set(
        CURRENT
            .get()
            .map(|context| Context::of_runtime(context.device)),
    );
}

fn retain(out: Out<usize>, device: i32, primary: bool) -> Result<usize, Error> {
    device::physical(device)?;
    let context = Context::obtain(device as usize, primary);
    context.references.fetch_add(1, SeqCst);
    out.set(context.handle);
    Ok(context.handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<usize>, device: i32) -> Status {
    retain(out, device, true).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    device::physical(device).map(|_| Context::obtain(device as usize, true).release())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    out: Out<usize>,
    _parameters: usize,
    _flags: u32,
    device: i32,
) -> Status {
    cuCtxPushCurrent_v2(retain(out, device, false)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    out: Out<usize>,
    _affinities: usize,
    _count: i32,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v4(out, 0, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(out: Out<usize>, flags: u32, device: i32) -> Status {
    cuCtxCreate_v4(out, 0, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(handle: usize) -> Status {
    let context = Context::from_handle(handle);
    require!(!context.primary, "cuCtxDestroy of a primary context");
    context.synchronize();
    context
        .live_streams()
        .iter()
        .for_each(|stream| stream.close());
    context.release();
    if CURRENT
        .get()
        .is_some_and(|current| current.handle == handle)
    {
        cuCtxPopCurrent_v2(Out::null())?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<usize>) -> Status {
    out.set(CURRENT.get().map_or(0, |context| context.handle));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: usize) -> Status {
    CURRENT.set(match handle {
        0 => BELOW_CURRENT.with_borrow_mut(Vec::pop).flatten(),
        _ => Some(Context::from_handle(handle)),
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: usize) -> Status {
    let below = CURRENT.replace(Some(Context::from_handle(handle)));
    BELOW_CURRENT.with_borrow_mut(|stack| stack.push(below));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Out<usize>) -> Status {
    out.set_unless_null(CURRENT.get().ok_or(Error::INVALID_CONTEXT)?.handle);
    cuCtxSetCurrent(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<i32>) -> Status {
    out.set(CURRENT.get().ok_or(Error::INVALID_CONTEXT)?.device as i32);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    Context::current("cuCtxSynchronize").synchronize();
    Ok(())
}

/// The flags choose how the host waits, and here it always sleeps.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(_flags: u32) -> Status {
    Context::current("cuCtxSetFlags");
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    Context::current("cuCtxGetStreamPriorityRange");
    least.set_unless_null(0);
    greatest.set_unless_null(-5);
    Ok(())
}
