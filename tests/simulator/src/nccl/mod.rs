//! libnccl 2.28.7.

/// An error whose text `ncclGetLastError` will give.
macro_rules! warned {
    ($error:ident, $($text:tt)*) => {
        $crate::nccl::Error::$error.with_warning(&format!($($text)*))
    };
}

mod arithmetic;
mod call;
mod collectives;
mod comm;
mod config;
mod devcomm;
mod group;
mod init;
mod kernel;
mod launch;
mod lifecycle;
mod registration;
mod requirements;
mod split;
mod teams;
mod window;

use crate::ffi::Out;
use parking_lot::Mutex;
use std::ffi::c_char;
use std::num::NonZeroI32;

/// An `ncclResult_t` other than success.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Error(NonZeroI32);

/// Has the ABI of `ncclResult_t`: `Ok` is 0.
pub type Status = Result<(), Error>;

static LAST_WARNING: Mutex<[u8; 1024]> = Mutex::new([0; 1024]);

impl Error {
    const CUDA: Self = Self::new(1);
    const INTERNAL: Self = Self::new(3);
    const INVALID_ARGUMENT: Self = Self::new(4);
    const INVALID_USAGE: Self = Self::new(5);
    const REMOTE: Self = Self::new(6);
    const IN_PROGRESS: Self = Self::new(7);

    const fn new(code: i32) -> Self {
        Self(NonZeroI32::new(code).unwrap())
    }

    fn with_warning(self, text: &str) -> Self {
        let mut buffer = LAST_WARNING.lock();
        let len = text.len().min(buffer.len() - 1);
        buffer[..len].copy_from_slice(&text.as_bytes()[..len]);
        buffer[len] = 0;
        if crate::env::text("NCCL_DEBUG").is_some() {
            eprintln!("NCCL WARN {text}");
        }
        self
    }
}

impl From<crate::net::Lost> for Error {
    fn from(_: crate::net::Lost) -> Self {
        warned!(REMOTE, "Connection closed by remote peer")
    }
}

impl From<crate::cuda::Error> for Error {
    fn from(error: crate::cuda::Error) -> Self {
        warned!(CUDA, "Cuda failure {error:?}")
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<i32>) -> Status {
    version.set(22807);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    let text = match code {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"remote process exited or there was a network error",
        7 => c"NCCL operation in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

/// Like NCCL's, this is one buffer that any thread's next warning overwrites.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    LAST_WARNING.data_ptr().cast()
}

/// `NCCL_DEBUG` is read at each warning, so there is nothing to reset.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {}
