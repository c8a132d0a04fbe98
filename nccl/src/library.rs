//! Loading libnccl and the CUDA driver, and reading NCCL's result codes.

use std::ffi::CStr;

use nccl_sys::{Library, Version, later, ncclResult_t};

use crate::{Error, NcclError, Result};

/// cudarc panics on a missing symbol, so the newest ones that this crate reaches are looked up first.
const DRIVER_SYMBOLS: &[&str] = &[
    "cuDevicePrimaryCtxRetain",
    "cuDeviceGetUuid_v2",
    "cuEventRecord",
    "cuMemAllocAsync",
    "cuMemFreeAsync",
    "cuStreamIsCapturing",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
];

/// The version of the libnccl in use, which is loaded if need be.
#[doc(alias = "ncclGetVersion")]
pub fn version() -> Result<Version> {
    Ok(nccl_sys::load()?.version())
}

/// How many GPUs this process sees. Unlike cudarc's, it gives an error where there is no driver.
pub fn device_count() -> Result<usize> {
    let driver = nccl_sys::probe_driver()?;
    driver.require(DRIVER_SYMBOLS)?;
    Ok(driver.device_count())
}

/// Loads the driver and NCCL. Nothing may call cudarc before this has succeeded.
pub(crate) fn load() -> Result<&'static Library> {
    if device_count()? == 0 {
        let reason = "this process sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
        return Err(Error::unsupported("init", reason));
    }
    Ok(nccl_sys::load()?)
}

/// The functions of newer releases, or an error that names the first to have them.
pub(crate) fn later(call: &'static str, nccl: &'static Library) -> Result<later::Functions> {
    later::Functions::new(nccl).map_err(|error| Error::unsupported(call, error.to_string()))
}

/// A C function's name and the error code that it returned.
#[derive(Clone, Copy)]
pub(crate) struct Refusal(pub &'static str, pub ncclResult_t);

impl Refusal {
    #[cold]
    pub fn explain(self, nccl: &Library, rank: Option<usize>) -> NcclError {
        let Self(call, code) = self;
        // SAFETY: NCCL returns a static string for every code.
        let meaning = unsafe { CStr::from_ptr(nccl.ncclGetErrorString(code)) }.to_string_lossy();
        let text = match last_warning(nccl) {
            warning if warning.is_empty() => meaning.into_owned(),
            warning => format!("{meaning}; NCCL's last warning: {warning}"),
        };
        NcclError {
            call,
            rank,
            code,
            text,
        }
    }
}

/// Any thread's warning overwrites NCCL's buffer, so it is copied bytewise and never borrowed.
fn last_warning(nccl: &Library) -> String {
    const BUFFER_BYTES: usize = 1024;
    // SAFETY: NCCL ignores the comm argument.
    let start = unsafe { nccl.ncclGetLastError(std::ptr::null_mut()) }.cast::<u8>();
    let bytes: Vec<u8> = (0..BUFFER_BYTES)
        // SAFETY: the buffer is static and `BUFFER_BYTES` long, and reading stops at its first NUL.
        .map(|at| unsafe { start.add(at).read_volatile() })
        .take_while(|&byte| byte != 0)
        .collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

/// Calls a C function of NCCL, giving a `Result<(), Refusal>`. Must stand in an `unsafe` block.
macro_rules! call {
    ($nccl:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $nccl.$function($($argument),*) {
            nccl_sys::ncclResult_t::ncclSuccess => Ok(()),
            code => Err($crate::library::Refusal(stringify!($function), code)),
        }
    };
}
pub(crate) use call;
