//! The CUDA driver.

mod allocation;
pub mod context;
mod copy;
pub mod device;
mod event;
pub mod graph;
mod mapping;
mod module;
pub mod queue;
mod stream;

use crate::ffi::Out;
use std::ffi::c_char;
use std::num::NonZeroI32;

/// A `CUresult` other than success.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Error(NonZeroI32);

/// Has the ABI of `CUresult`: `Ok` is 0.
pub type Status = Result<(), Error>;

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Error {
            $(pub const $name: Error = Error(NonZeroI32::new($code).unwrap());)*
        }

        /// The code's name and description, each with a terminator.
        fn describe(code: i32) -> Result<[&'static str; 2], Error> {
            match code {
                0 => Ok(["CUDA_SUCCESS\0", "no error\0"]),
                $(_ if code == Error::$name.0.get() => {
                    Ok([concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0")])
                })*
                _ => Err(Error::INVALID_VALUE),
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "initialization error";
    NO_DEVICE = 100, "no CUDA-capable device is detected";
    INVALID_DEVICE = 101, "invalid device ordinal";
    INVALID_CONTEXT = 201, "invalid device context";
    FILE_NOT_FOUND = 301, "file not found";
    INVALID_HANDLE = 400, "invalid resource handle";
    ILLEGAL_STATE = 401, "the operation cannot be performed in the present state";
    NOT_FOUND = 500, "named symbol not found";
    NOT_READY = 600, "device not ready";
    ILLEGAL_ADDRESS = 700, "an illegal memory access was encountered";
    LAUNCH_FAILED = 719, "unspecified launch failure";
    NOT_SUPPORTED = 801, "operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, "operation not permitted when stream is capturing";
    UNKNOWN = 999, "unknown error";
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: i32, name: Out<*const c_char>) -> Status {
    describe(code).map(|[text, _]| name.set(text.as_ptr().cast()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: i32, description: Out<*const c_char>) -> Status {
    describe(code).map(|[_, text]| description.set(text.as_ptr().cast()))
}
