//! A buffer's type and length, and the check that they are those that a call needs.

use super::{Shape, Source};
use crate::{DType, Error, Result};

/// What any memory says of itself.
#[derive(Clone, Copy)]
pub struct Facts {
    /// The type of its elements.
    pub dtype: DType,
    /// Their number.
    pub len: usize,
}

impl Facts {
    /// Those of `memory`.
    #[inline]
    pub fn of(memory: &impl Source) -> Self {
        Self::of_shape(memory.nccl_shape())
    }

    #[inline(always)]
    pub(crate) fn of_shape(Shape { dtype, len, .. }: Shape) -> Self {
        Self { dtype, len }
    }

    /// Refuses `argument`, which has these, unless they are the `expected` ones.
    #[inline(always)]
    pub fn require(self, call: &'static str, argument: &'static str, expected: Self) -> Result<()> {
        if self.dtype != expected.dtype {
            return Err(Error::DType {
                call,
                argument,
                expected: expected.dtype,
                actual: self.dtype,
            }
            .unlikely());
        }
        if self.len != expected.len {
            return Err(Error::Length {
                call,
                argument,
                expected: expected.len,
                actual: self.len,
            }
            .unlikely());
        }
        Ok(())
    }
}
