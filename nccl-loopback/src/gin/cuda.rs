//! Copies between pinned memory and the GPU that run beside the application's kernels.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use crate::abi::Status;
use crate::error::{Error, Result};

const RTLD_NOW: c_int = 2;
const NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_MODE_RELAXED: c_int = 2;
/// The driver clamps this to the highest priority there is.
const HIGHEST_PRIORITY: c_int = -100;

type Object = *mut c_void;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Object;
    fn dlsym(library: Object, name: *const c_char) -> Object;
}

fn find(name: &CStr) -> Result<Object> {
    // SAFETY: both names are terminated. The driver is never closed.
    let symbol = unsafe {
        let library = dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW);
        (!library.is_null()).then(|| dlsym(library, name.as_ptr()))
    };
    symbol.filter(|symbol| !symbol.is_null()).ok_or_else(|| {
        let message = format!("GIN needs {name:?} from the CUDA driver, libcuda.so.1");
        Error::new(Status::CudaError, message)
    })
}

/// Declares driver functions. Each returns whether its work is ready, or the driver's error.
macro_rules! driver {
    ($($function:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {$(
        unsafe fn $function($($argument: $type),*) -> Result<bool> {
            type Function = unsafe extern "C" fn($($type),*) -> c_int;
            static FUNCTION: OnceLock<Result<Function>> = OnceLock::new();
            // SAFETY: the declaration repeats the one in cuda.h.
            let typed = |symbol| unsafe { std::mem::transmute::<Object, Function>(symbol) };
            let function = FUNCTION.get_or_init(|| find($symbol).map(typed)).clone()?;
            // SAFETY: the caller keeps the driver's rules for this function.
            outcome($symbol, unsafe { function($($argument),*) })
        }
    )*};
}

driver! {
    current_context = c"cuCtxGetCurrent"(context: *mut Object);
    push_context = c"cuCtxPushCurrent_v2"(context: Object);
    pop_context = c"cuCtxPopCurrent_v2"(context: *mut Object);
    swap_capture_mode = c"cuThreadExchangeStreamCaptureMode"(mode: *mut c_int);
    allocate_pinned = c"cuMemHostAlloc"(memory: *mut *mut u8, bytes: usize, flags: c_uint);
    free_pinned = c"cuMemFreeHost"(memory: *mut u8);
    create_stream = c"cuStreamCreateWithPriority"(out: *mut Object, flags: c_uint, priority: c_int);
    destroy_stream = c"cuStreamDestroy_v2"(stream: Object);
    query_stream = c"cuStreamQuery"(stream: Object);
    wait_for_stream = c"cuStreamSynchronize"(stream: Object);
    upload = c"cuMemcpyHtoDAsync_v2"(to: u64, from: *const u8, bytes: usize, stream: Object);
    download = c"cuMemcpyDtoHAsync_v2"(to: *mut u8, from: u64, bytes: usize, stream: Object);
}

fn outcome(function: &CStr, code: c_int) -> Result<bool> {
    match code {
        0 => Ok(true),
        NOT_READY => Ok(false),
        _ => {
            let message = format!("{function:?} failed with CUDA error {code}");
            Err(Error::new(Status::CudaError, message))
        }
    }
}

/// A stream of the application's context, and the pinned memory that its copies use.
pub struct Copier {
    context: Object,
    stream: Object,
    pinned: *mut u8,
    busy: bool,
}

// SAFETY: driver objects may be used from any thread on which their context is current.
unsafe impl Send for Copier {}

impl Copier {
    /// Binds to the calling thread's context.
    pub fn new(pinned_bytes: usize) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the result has a place.
        unsafe { current_context(&mut context) }?;
        if context.is_null() {
            let message = "GIN was started on a thread with no CUDA context";
            return Err(Error::new(Status::CudaError, message));
        }
        let (mut stream, mut pinned) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both results have a place.
        let made = inside(context, || unsafe {
            create_stream(&mut stream, STREAM_NON_BLOCKING, HIGHEST_PRIORITY)?;
            allocate_pinned(&mut pinned, pinned_bytes, 0)
        });
        let copier = Self {
            context,
            stream,
            pinned,
            busy: false,
        };
        made.map(|_| copier)
    }

    pub fn pinned(&self) -> *mut u8 {
        self.pinned
    }

    /// # Safety
    /// Both ranges stay valid, and `from` unchanged, until the copier is idle.
    pub unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: usize) -> Result {
        self.busy = true;
        // SAFETY: the caller's promise.
        inside(self.context, || unsafe {
            upload(to, from, bytes, self.stream)
        })
        .map(drop)
    }

    /// # Safety
    /// Both ranges stay valid, and `to` unused, until the copier is idle.
    pub unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: usize) -> Result {
        self.busy = true;
        // SAFETY: the caller's promise.
        inside(self.context, || unsafe {
            download(to, from, bytes, self.stream)
        })
        .map(drop)
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.busy = self.busy && !inside(self.context, || unsafe { query_stream(self.stream) })?;
        Ok(!self.busy)
    }

    /// Waits for this stream's copies, and for nothing else on the GPU.
    pub fn wait(&mut self) -> Result {
        if std::mem::take(&mut self.busy) {
            // SAFETY: the stream is alive.
            inside(self.context, || unsafe { wait_for_stream(self.stream) })?;
        }
        Ok(())
    }
}

impl Drop for Copier {
    // Freeing pinned memory waits for the whole GPU. NCCL frees its own in the same call.
    fn drop(&mut self) {
        let waited = self.wait();
        // SAFETY: both objects are ours, and no copy is running.
        let freed = inside(self.context, || unsafe {
            if !self.stream.is_null() {
                destroy_stream(self.stream)?;
            }
            Ok(self.pinned.is_null() || free_pinned(self.pinned)?)
        });
        if let Err(error) = waited.and(freed) {
            error.log();
        }
    }
}

/// Runs driver calls in `context`, which NCCL's GIN thread lacks, and in relaxed capture mode,
/// without which they would spoil a graph that another thread is capturing.
fn inside(mut context: Object, calls: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let mut mode = CAPTURE_MODE_RELAXED;
    // SAFETY: the context outlives NCCL's communicator, and both changes are undone here.
    unsafe {
        push_context(context)?;
        let result = swap_capture_mode(&mut mode).and_then(|_| {
            let result = calls();
            swap_capture_mode(&mut mode).and(result)
        });
        pop_context(&mut context).and(result)
    }
}
