//! How a reduction combines the ranks' values.

use nccl_sys::ncclRedOp_t;

use crate::memory::Readable;
use crate::{DType, Element, Source};

/// A reduction operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ncclRedOp_t")]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    #[doc(alias = "ncclSum")]
    Sum,
    /// The product. Integers wrap.
    #[doc(alias = "ncclProd")]
    Prod,
    /// The greatest value.
    #[doc(alias = "ncclMax")]
    Max,
    /// The least value.
    #[doc(alias = "ncclMin")]
    Min,
    /// The mean. Integers are summed in their own type and then divided; floats are first scaled
    /// by `1 / size`, rounded to their type.
    #[doc(alias = "ncclAvg")]
    Avg,
    /// The sum, after each rank has multiplied its values by a scalar of its own.
    PreMulSum(Scalar),
}

impl Op {
    /// A sum in which this rank's values are first multiplied by `scalar`.
    #[doc(alias = "ncclRedOpCreatePreMulSum", alias = "ncclRedOpDestroy")]
    pub fn pre_mul_sum<T: Element>(scalar: T) -> Self {
        let mut bits = 0_u64;
        // SAFETY: no element is larger or more aligned than a `u64`, and none has padding.
        unsafe { (&raw mut bits).cast::<T>().write(scalar) };
        Self::PreMulSum(Scalar {
            dtype: T::DTYPE,
            bits,
        })
    }

    /// Like [`pre_mul_sum`](Self::pre_mul_sum), with the scalar in a one-element buffer that is
    /// read when the collective runs, so an earlier kernel may compute it.
    pub fn pre_mul_sum_on_device(scalar: &impl Source) -> Reduction<'_> {
        Reduction(Choice::ScaledOnDevice(scalar))
    }

    /// NCCL's number for it. Pre-multiplied sums, which NCCL numbers as they are made, get the first free one.
    #[inline]
    pub(crate) fn raw(self) -> ncclRedOp_t {
        match self {
            Self::Sum => ncclRedOp_t::ncclSum,
            Self::Prod => ncclRedOp_t::ncclProd,
            Self::Max => ncclRedOp_t::ncclMax,
            Self::Min => ncclRedOp_t::ncclMin,
            Self::Avg => ncclRedOp_t::ncclAvg,
            Self::PreMulSum(_) => ncclRedOp_t::ncclNumOps,
        }
    }
}

/// One value of any element type, made by [`Op::pre_mul_sum`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    pub(crate) dtype: DType,
    /// The value's bytes, first in memory.
    pub(crate) bits: u64,
}

/// What a reducing collective takes: an [`Op`], or the result of [`Op::pre_mul_sum_on_device`].
#[derive(Clone, Copy)]
pub struct Reduction<'a>(pub(crate) Choice<'a>);

#[derive(Clone, Copy)]
pub(crate) enum Choice<'a> {
    Op(Op),
    ScaledOnDevice(&'a dyn Readable),
}

impl From<Op> for Reduction<'_> {
    #[inline]
    fn from(op: Op) -> Self {
        Self(Choice::Op(op))
    }
}
