//! What can go wrong, and how it reads.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::DriverError;
use nccl_host::Failure;
use nccl_sys::ncclResult_t;

use crate::DType;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed.
///
/// After [`Failed`](Self::Failed) or [`Nccl`](Self::Nccl) from a comm, that comm is finished: see
/// [`Comm::recover`](crate::Comm::recover). A refused argument leaves it usable.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// libnccl or the CUDA driver could not be loaded.
    #[error(transparent)]
    Load(#[from] nccl_sys::LoadError),
    /// The CUDA driver returned an error.
    #[error("CUDA failed: {0}")]
    Cuda(#[from] DriverError),
    /// NCCL returned an error.
    #[error(transparent)]
    Nccl(#[from] NcclError),
    /// The ranks could not find each other, or could not agree on going on.
    #[error(transparent)]
    Host(nccl_host::Error),
    /// The comm has failed. Every later call on it returns the same failure.
    #[error(transparent)]
    Failed(Arc<Failure>),
    /// A buffer or a list of counts has the wrong length.
    #[error("{call}: `{argument}` must have {expected} elements, but has {actual}")]
    Length {
        call: &'static str,
        argument: &'static str,
        expected: usize,
        actual: usize,
    },
    /// A buffer does not divide into equal parts.
    #[error("{call}: the length of `{argument}` must be a multiple of {multiple}, but is {actual}")]
    Indivisible {
        call: &'static str,
        argument: &'static str,
        multiple: usize,
        actual: usize,
    },
    /// A range does not lie within its buffer.
    #[error("{call}: the range must lie within 0..{len}, but is {start}..{end}")]
    Range {
        call: &'static str,
        len: usize,
        start: usize,
        end: usize,
    },
    /// A size does not fit in an address.
    #[error(
        "{call}: the size of `{argument}` must be at most {} bytes, but is {bytes}",
        isize::MAX
    )]
    Overflow {
        call: &'static str,
        argument: &'static str,
        bytes: u128,
    },
    /// A root or peer is no rank of the comm.
    #[error("{call}: `{argument}` must be a rank below {size}, but is {actual}")]
    Rank {
        call: &'static str,
        argument: &'static str,
        size: usize,
        actual: usize,
    },
    /// A buffer or stream belongs to another GPU.
    #[error("{call}: `{argument}` must be on GPU {expected}, but is on GPU {actual}")]
    Device {
        call: &'static str,
        argument: &'static str,
        expected: usize,
        actual: usize,
    },
    /// A context, stream or buffer is not in its GPU's primary context, the only one NCCL uses.
    #[error(
        "{call}: `{argument}` must be in the primary context of GPU {device}, but is in another"
    )]
    Context {
        call: &'static str,
        argument: &'static str,
        device: usize,
    },
    /// Element types chosen at run time differ.
    #[error("{call}: `{argument}` must have type {expected}, but has type {actual}")]
    DType {
        call: &'static str,
        argument: &'static str,
        expected: DType,
        actual: DType,
    },
    /// A buffer does not start at a multiple of its element's size.
    #[error(
        "{call}: `{argument}` must be aligned to {alignment} bytes, but starts at {address:#x}"
    )]
    Misaligned {
        call: &'static str,
        argument: &'static str,
        alignment: usize,
        address: u64,
    },
    /// Memory that is written is also used through another argument.
    #[error(
        "{call}: a buffer that is written must overlap no other, but {written:#x?} overlaps \
         {other:#x?}; to work in place, use an `_in_place` call"
    )]
    Overlap {
        call: &'static str,
        written: std::ops::Range<u64>,
        other: std::ops::Range<u64>,
    },
    /// A stream is being captured into a CUDA graph, which could outlive the buffers.
    #[error(
        "{call}: a stream is being captured into a CUDA graph, which could outlive the buffers; see `Comm::capture` and `Capture`"
    )]
    Capturing { call: &'static str },
    /// Ranks passed different values where NCCL needs equal ones.
    #[error("{call}: {what} must be equal on all ranks, but {difference}")]
    Unequal {
        call: &'static str,
        what: &'static str,
        difference: String,
    },
    /// An argument or setting makes no sense.
    #[error("{call}: {reason}")]
    Invalid { call: &'static str, reason: String },
    /// The hardware, the network or this version of NCCL cannot do what was asked.
    #[error("{call}: {reason}")]
    Unsupported { call: &'static str, reason: String },
}

impl Error {
    /// The comm's failure, if that is what this error reports.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// Tells the compiler to keep the code that leads here off the enqueue path.
    #[cold]
    #[inline(never)]
    pub(crate) fn unlikely(self) -> Self {
        self
    }

    #[cold]
    pub(crate) fn invalid(call: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid {
            call,
            reason: reason.into(),
        }
    }

    #[cold]
    pub(crate) fn unsupported(call: &'static str, reason: impl Into<String>) -> Self {
        Self::Unsupported {
            call,
            reason: reason.into(),
        }
    }
}

// `main` and `unwrap` print errors with `Debug`, and people should read the sentence there too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<nccl_host::Error> for Error {
    fn from(error: nccl_host::Error) -> Self {
        match error {
            nccl_host::Error::Failed(failure) => Self::Failed(failure),
            other => Self::Host(other),
        }
    }
}

/// An error that NCCL itself returned.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed{}: {text}", rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default())]
#[doc(
    alias = "ncclResult_t",
    alias = "ncclGetErrorString",
    alias = "ncclGetLastError"
)]
#[non_exhaustive]
pub struct NcclError {
    /// The C function that failed.
    pub call: &'static str,
    /// The rank that called it, if the call was on a comm.
    pub rank: Option<usize>,
    /// What it returned.
    pub code: ncclResult_t,
    /// NCCL's description of the code, and the last warning that it logged in this process.
    pub text: String,
}
