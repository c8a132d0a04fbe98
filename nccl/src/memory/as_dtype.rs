//! Buffers whose element type is chosen at run time.

use super::{Lease, Readable, Shape, Source, Target, Usage, Writable, byte_size};
use crate::{DType, Dynamic, Error, Result};

/// A buffer's bytes, seen as elements of a type that is chosen at run time.
///
/// ```no_run
/// # use nccl::{AsDType, Comm, DType, Op};
/// # let comm = Comm::from_env()?;
/// let mut bytes = comm.alloc::<u8>(4096)?;
/// comm.all_reduce_in_place(&mut AsDType::new_mut(&mut bytes, DType::BF16)?, Op::Sum)?;
/// # Ok::<(), nccl::Error>(())
/// ```
pub struct AsDType<B> {
    memory: B,
    shape: Shape,
}

#[inline]
fn reshape(from: Shape, dtype: DType) -> Result<Shape> {
    const CALL: &str = "AsDType";
    let bytes = byte_size(CALL, "memory", from.len, from.dtype.size())?;
    if !bytes.is_multiple_of(dtype.size()) {
        let multiple = dtype.size() / from.dtype.size();
        return Err(Error::Indivisible {
            call: CALL,
            argument: "memory",
            multiple,
            actual: from.len,
        }
        .unlikely());
    }
    Ok(Shape {
        dtype,
        len: bytes / dtype.size(),
        ..from
    })
}

impl<'a, M: Source> AsDType<&'a M> {
    /// Sees `memory` as elements of `dtype`, to be read.
    #[inline]
    pub fn new(memory: &'a M, dtype: DType) -> Result<Self> {
        Ok(Self {
            shape: reshape(memory.nccl_shape(), dtype)?,
            memory,
        })
    }
}

impl<'a, M: Target> AsDType<&'a mut M> {
    /// Sees `memory` as elements of `dtype`, to be read or written.
    #[inline]
    pub fn new_mut(memory: &'a mut M, dtype: DType) -> Result<Self> {
        Ok(Self {
            shape: reshape(memory.nccl_shape(), dtype)?,
            memory,
        })
    }
}

// Only the two constructors make one, so `B` is always a plain reference.
impl<B: std::ops::Deref<Target: Source>> Source for AsDType<B> {
    type Element = Dynamic;
}

impl<B: std::ops::Deref<Target: Source>> Readable for AsDType<B> {
    #[inline]
    fn nccl_shape(&self) -> Shape {
        self.shape
    }

    #[inline]
    fn nccl_read<'a>(&'a self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
        self.memory.nccl_read(usage, argument)
    }
}

impl<M: Target> Writable for AsDType<&mut M> {
    #[inline]
    fn nccl_write<'a>(&'a mut self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
        self.memory.nccl_write(usage, argument)
    }
}
