//! What can go wrong, carried inside candle's own error type.

use candle_core::{DType, Shape};

/// An error of this crate. Calls return it inside [`candle_core::Error::Cuda`], so that `?` works
/// in a model's `forward`; [`Error::find`] gets it back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The comm refused the call, or has failed.
    #[error(transparent)]
    Nccl(#[from] nccl::Error),
    /// The device is no GPU.
    #[error("a comm needs a CUDA device, but was given {0:?}")]
    NotCuda(candle_core::DeviceLocation),
    /// The comm does not share the device's `CudaContext`, which is what orders their work.
    #[error("the comm was not made for this device: make it with `nccl_candle::config(&device)`")]
    OtherContext,
    /// A tensor is on another `Device` than the comm's, though perhaps on the same GPU.
    #[error("{call}: the tensor must be on the comm's device, {expected}, but is on {actual}")]
    Device {
        call: &'static str,
        expected: String,
        actual: String,
    },
    /// NCCL has no such element type.
    #[error("{call}: NCCL has no element type {dtype:?}")]
    DType { call: &'static str, dtype: DType },
    /// A dimension does not divide among the ranks.
    #[error("{call}: dimension {dim} of {shape:?} must be a multiple of the {size} ranks")]
    Indivisible {
        call: &'static str,
        shape: Shape,
        dim: usize,
        size: usize,
    },
    /// A number of elements does not fit in a `usize`.
    #[error("{call}: the result would have too many elements")]
    Overflow { call: &'static str },
    /// A tensor that is written in place has gaps or repeats.
    #[error("{call}: the tensor must be contiguous; use the form that returns a new one")]
    Strided { call: &'static str },
    /// Backward could not see the call, and so would give wrong gradients.
    #[error("{call}: gradients cannot pass through it, but the tensor tracks them; `detach` it")]
    Tracked { call: &'static str },
    /// Backward came to a collective whose gradient depends on what the ranks did with its result.
    #[error(
        "backward through {call} depends on how the ranks use its result: say so with `with_backward`"
    )]
    Ambiguous { call: &'static str },
    /// Backward came to a collective that has no gradient here.
    #[error("backward through {call} is not supported{detail}")]
    NoGradient {
        call: &'static str,
        detail: &'static str,
    },
    /// Two parameters have one name, so ranks could pair them up wrongly.
    #[error("two parameters are named `{0}`")]
    DuplicateName(String),
    /// The ranks have different models.
    #[error(
        "all ranks need the same parameters, but rank 0 has {first} where rank {rank} has {other}"
    )]
    Parameters {
        first: String,
        rank: usize,
        other: String,
    },
    /// A gradient does not fit its parameter.
    #[error("the gradient of {parameter} is {actual}")]
    Gradient { parameter: String, actual: String },
    /// A peer is in another call, or averages another model.
    #[error("rank {rank} is not averaging the gradients of this model")]
    OutOfStep { rank: usize },
}

impl Error {
    /// The error of this crate that `error` carries, if any.
    pub fn find(error: &candle_core::Error) -> Option<&Self> {
        use candle_core::Error::{Context, Cuda, WithBacktrace, WithPath, WrappedContext};
        match error {
            Cuda(inner) => inner.downcast_ref(),
            Context { inner, .. } | WithPath { inner, .. } | WithBacktrace { inner, .. } => {
                Self::find(inner)
            }
            WrappedContext { wrapped, .. } => Self::find(wrapped.downcast_ref()?),
            _ => None,
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::Cuda(Box::new(error))
    }
}

/// The comm's failure, if that is what `error` reports. The job can then
/// [`recover`](nccl::Comm::recover).
pub fn failure(error: &candle_core::Error) -> Option<&nccl::Failure> {
    match Error::find(error)? {
        Error::Nccl(nccl::Error::Failed(failure)) => Some(failure),
        _ => None,
    }
}

pub(crate) fn from_nccl(error: impl Into<nccl::Error>) -> candle_core::Error {
    Error::Nccl(error.into()).into()
}
