//! Errors, and how they reach NCCL: a status, and a warning in its log.

use std::ffi::{CString, c_int, c_ulong};
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use crate::abi::{Logger, Status};

static LOGGER: OnceLock<Logger> = OnceLock::new();

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    message: String,
}

impl Error {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Status::InvalidArgument, message)
    }

    pub fn peer_gone() -> Self {
        let message = "the peer has exited or closed its communicator";
        Self::new(Status::RemoteError, message)
    }

    pub fn log(&self) {
        warn(&self.message);
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Self::peer_gone(),
            ErrorKind::ConnectionRefused => Self::new(
                Status::RemoteError,
                "the peer has exited, or is on another host or in another network namespace",
            ),
            _ => Self::new(Status::SystemError, format!("socket call failed: {error}")),
        }
    }
}

pub fn set_logger(logger: Option<Logger>) {
    if let Some(logger) = logger {
        LOGGER.get_or_init(|| logger);
    }
}

pub fn warn(message: &str) {
    const WARNING: c_int = 2;
    const EVERY_SUBSYSTEM: c_ulong = !0;
    if let (Some(log), Ok(text)) = (LOGGER.get(), CString::new(message)) {
        let (file, format) = (c"nccl-loopback".as_ptr(), c"NET/Loopback: %s".as_ptr());
        // SAFETY: all three strings are terminated, and the format takes one string.
        unsafe { log(WARNING, EVERY_SUBSYSTEM, file, 0, format, text.as_ptr()) };
    }
}

/// Runs the body of an entry point, and logs its error.
pub fn entry(body: impl FnOnce() -> Result) -> Status {
    polled_entry(|| body().inspect_err(Error::log))
}

/// Runs the body of an entry point that NCCL keeps calling after it fails, so logs nothing.
pub fn polled_entry(body: impl FnOnce() -> Result) -> Status {
    // A panic poisons the lock of the object it was using, so broken state is never seen again.
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Success,
        Ok(Err(error)) => error.status,
        Err(_) => Status::InternalError,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(entry(|| panic!("a bug")), Status::InternalError);
    }
}
