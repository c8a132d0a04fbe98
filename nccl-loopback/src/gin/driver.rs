//! The few CUDA driver calls that GIN needs, looked up at first use.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use crate::abi::Status;
use crate::error::{Error, Result};

const RTLD_NOW: c_int = 2;
const NOT_READY: c_int = 600;

/// A context or a stream.
pub type Object = *mut c_void;

/// One side of a [`RowCopy`].
#[repr(C)]
#[derive(Default)]
pub struct Rows {
    origin: [usize; 2],
    kind: c_uint,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

impl Rows {
    pub fn on_host(start: *const u8, pitch: usize) -> Self {
        let (kind, host) = (1, start.expose_provenance());
        Self {
            kind,
            host,
            pitch,
            ..Self::default()
        }
    }

    pub fn on_device(device: u64, pitch: usize) -> Self {
        Self {
            kind: 2,
            device,
            pitch,
            ..Self::default()
        }
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct RowCopy {
    pub from: Rows,
    pub to: Rows,
    pub row_bytes: usize,
    pub rows: usize,
}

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
        pub unsafe fn $function($($argument: $type),*) -> Result<bool> {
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
    current_device = c"cuCtxGetDevice"(device: *mut c_int);
    create_context = c"cuCtxCreate_v2"(context: *mut Object, flags: c_uint, device: c_int);
    destroy_context = c"cuCtxDestroy_v2"(context: Object);
    push_context = c"cuCtxPushCurrent_v2"(context: Object);
    pop_context = c"cuCtxPopCurrent_v2"(context: *mut Object);
    swap_capture_mode = c"cuThreadExchangeStreamCaptureMode"(mode: *mut c_int);
    allocate_pinned = c"cuMemHostAlloc"(memory: *mut *mut u8, bytes: usize, flags: c_uint);
    free_pinned = c"cuMemFreeHost"(memory: *mut u8);
    create_stream = c"cuStreamCreate"(stream: *mut Object, flags: c_uint);
    destroy_stream = c"cuStreamDestroy_v2"(stream: Object);
    query_stream = c"cuStreamQuery"(stream: Object);
    wait_for_stream = c"cuStreamSynchronize"(stream: Object);
    upload = c"cuMemcpyHtoDAsync_v2"(to: u64, from: *const u8, bytes: usize, stream: Object);
    upload_rows = c"cuMemcpy2DAsync_v2"(copy: *const RowCopy, stream: Object);
    write_word = c"cuStreamWriteValue64_v2"(stream: Object, to: u64, value: u64, flags: c_uint);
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
