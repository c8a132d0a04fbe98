//! An operation in the making: the checks of each argument, and the leasing of each buffer.

use std::ops::{Deref, DerefMut};

use super::operation::{Operand, Operation};
use crate::memory::{
    Facts, Hold, Lease, Readable, Shape, Usage, Writable, byte_size, require_aligned,
};
use crate::op::Choice;
use crate::{DType, Error, Op, Reduction, Result, Scalar};

/// The holds on an operation's send buffer, receive buffer and scalar.
pub(super) type Holds<'a> = [Hold<'a>; 3];

pub(super) struct Draft<'d, 'a> {
    pub operation: Operation<'a>,
    pub holds: &'d mut Holds<'a>,
}

impl<'a> Deref for Draft<'_, 'a> {
    type Target = Operation<'a>;

    #[inline(always)]
    fn deref(&self) -> &Operation<'a> {
        &self.operation
    }
}

impl DerefMut for Draft<'_, '_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.operation
    }
}

#[inline(always)]
fn operand<'a>(
    usage: Usage<'_>,
    argument: &'static str,
    shape: Shape,
    kept: &mut Hold<'a>,
    lease: impl FnOnce() -> Result<Lease<'a>>,
) -> Result<Operand> {
    let (call, alignment) = (usage.call, shape.dtype.size());
    let bytes = byte_size(call, argument, shape.len, alignment)? as u64;
    let Lease {
        address,
        place,
        hold,
    } = lease()?;
    let is_foreign = hold.is_foreign();
    hold.move_to(kept);
    require_aligned(call, argument, address, alignment)?;
    Ok(Operand {
        address,
        start: address,
        bytes,
        place,
        is_foreign,
    })
}

impl<'a> Draft<'_, 'a> {
    /// Takes the element type from `buffer`, and gives its length.
    #[inline(always)]
    pub fn typed_as(&mut self, buffer: &impl Readable) -> usize {
        let Shape { dtype, len, .. } = buffer.nccl_shape();
        self.dtype = dtype;
        len
    }

    #[inline(always)]
    fn expect(&self, argument: &'static str, actual: Shape, len: usize) -> Result<()> {
        let (dtype, found) = (self.dtype, Facts::of_shape(actual));
        found.require(self.usage.call, argument, Facts { dtype, len })
    }

    /// Makes `buffer`, which must have `len` elements, what NCCL reads.
    #[inline(always)]
    pub fn reads(
        &mut self,
        argument: &'static str,
        buffer: &'a impl Readable,
        len: usize,
    ) -> Result<()> {
        let (shape, usage) = (buffer.nccl_shape(), self.usage);
        self.expect(argument, shape, len)?;
        self.operation.send = operand(usage, argument, shape, &mut self.holds[0], || {
            buffer.nccl_read(usage, argument)
        })?;
        Ok(())
    }

    /// Makes `buffer`, which must have `len` elements, what NCCL writes.
    #[inline(always)]
    pub fn writes(
        &mut self,
        argument: &'static str,
        buffer: &'a mut impl Writable,
        len: usize,
    ) -> Result<()> {
        let (shape, usage) = (buffer.nccl_shape(), self.usage);
        self.expect(argument, shape, len)?;
        self.operation.recv = operand(usage, argument, shape, &mut self.holds[1], || {
            buffer.nccl_write(usage, argument)
        })?;
        Ok(())
    }

    #[inline(always)]
    pub fn with_peer(&mut self, argument: &'static str, actual: usize) -> Result<()> {
        let size = self.usage.core.size;
        if actual >= size {
            return Err(Error::Rank {
                call: self.usage.call,
                argument,
                size,
                actual,
            }
            .unlikely());
        }
        self.peer = actual;
        Ok(())
    }

    #[inline(always)]
    pub fn reduces(&mut self, reduction: Reduction<'a>) -> Result<()> {
        let (usage, dtype) = (self.usage, self.dtype);
        let op = match reduction.0 {
            Choice::Op(op) => op,
            Choice::ScaledOnDevice(scalar) => {
                let shape = scalar.nccl_shape();
                self.expect("scalar", shape, 1)?;
                self.operation.scale = operand(usage, "scalar", shape, &mut self.holds[2], || {
                    scalar.nccl_read(usage, "scalar")
                })?;
                Op::PreMulSum(Scalar { dtype, bits: 0 })
            }
        };
        if let Op::PreMulSum(scalar) = op {
            self.expect("scalar", Shape::plain(scalar.dtype, 1), 1)?;
        }
        if dtype.is_fp8() {
            check_fp8(usage, dtype, op)?;
        }
        self.op = Some(op);
        Ok(())
    }
}

#[cold]
fn check_fp8(Usage { core, call, .. }: Usage<'_>, dtype: DType, op: Op) -> Result<()> {
    let oldest = core.acquaintance.oldest_gpu;
    let reason = match op {
        _ if oldest < 9 => format!(
            "reducing {dtype} needs compute capability 9.0 on all ranks, but one has {oldest}.x"
        ),
        Op::PreMulSum(_) if core.size == 1 && !core.quirks.can_scale_on_one_rank(dtype) => {
            format!("NCCL cannot pre-multiply {dtype} in a comm of one rank")
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(call, reason))
}
