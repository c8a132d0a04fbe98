//! A checked call, ready for NCCL.

use std::ops::Range;
use std::panic::Location;

use nccl_host::{Call, CallKind, Memory, Place, Recorder};

use crate::memory::{Lease, Readable, Shape, Usage, Writable, byte_size};
use crate::op::Choice;
use crate::symmetric::WINDOW_SLACK;
use crate::{DType, Error, Op, Reduction, Result};

/// One of an operation's buffers.
pub(super) struct Operand<'a> {
    pub lease: Lease<'a>,
    /// What NCCL is given. In place, it points into the other operand.
    pub address: u64,
    /// The size of the leased memory.
    pub bytes: u64,
}

impl<'a> Operand<'a> {
    const NONE: Self = Self {
        lease: Lease::none(),
        address: 0,
        bytes: 0,
    };

    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.lease.address..self.lease.address.saturating_add(self.bytes)
    }

    #[inline(always)]
    fn fill(
        &mut self,
        call: &'static str,
        argument: &'static str,
        shape: Shape,
        lease: impl FnOnce() -> Result<Lease<'a>>,
    ) -> Result<()> {
        let alignment = shape.dtype.size();
        self.bytes = byte_size(call, argument, shape.len, alignment)? as u64;
        self.lease = lease()?;
        self.address = self.lease.address;
        // Element sizes are powers of two.
        if self.address & (alignment as u64 - 1) != 0 {
            return Err(Error::Misaligned {
                call,
                argument,
                alignment,
                address: self.address,
            }
            .unlikely());
        }
        Ok(())
    }
}

pub(super) struct Operation<'a> {
    pub usage: Usage<'a>,
    site: &'static Location<'static>,
    pub kind: CallKind,
    pub dtype: DType,
    /// NCCL's count: per rank, for the collectives that divide a buffer.
    pub count: usize,
    /// The root, or the other end of a send or receive.
    pub peer: usize,
    pub op: Option<Op>,
    pub send: Operand<'a>,
    pub recv: Operand<'a>,
    /// The scalar of a pre-multiplied sum, if it is on the device.
    pub scale: Option<Operand<'a>>,
    /// An uneven collective's counts. Only an all-to-all has separate ones for sending.
    pub counts: &'a [usize],
    pub send_counts: &'a [usize],
}

impl<'a> Operation<'a> {
    #[inline]
    pub fn new(usage: Usage<'a>, kind: CallKind, site: &'static Location<'static>) -> Self {
        let (send, recv) = (Operand::NONE, Operand::NONE);
        Self {
            usage,
            site,
            kind,
            dtype: DType::U8,
            count: 0,
            peer: 0,
            op: None,
            send,
            recv,
            scale: None,
            counts: &[],
            send_counts: &[],
        }
    }

    /// Takes the element type from `buffer`, and gives its length.
    #[inline]
    pub fn typed_as(&mut self, buffer: &impl Readable) -> usize {
        let Shape { dtype, len, .. } = buffer.nccl_shape();
        self.dtype = dtype;
        len
    }

    #[inline(always)]
    fn expect(&self, argument: &'static str, actual: Shape, len: usize) -> Result<()> {
        let call = self.usage.call;
        if actual.dtype != self.dtype {
            return Err(Error::DType {
                call,
                argument,
                expected: self.dtype,
                actual: actual.dtype,
            }
            .unlikely());
        }
        if actual.len != len {
            return Err(Error::Length {
                call,
                argument,
                expected: len,
                actual: actual.len,
            }
            .unlikely());
        }
        Ok(())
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
        self.send.fill(usage.call, argument, shape, || {
            buffer.nccl_read(usage, argument)
        })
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
        self.recv.fill(usage.call, argument, shape, || {
            buffer.nccl_write(usage, argument)
        })
    }

    #[inline]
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

    #[inline]
    pub fn reduces(&mut self, reduction: Reduction<'a>) -> Result<()> {
        match reduction.0 {
            Choice::Op(op @ (Op::Sum | Op::Prod | Op::Max | Op::Min | Op::Avg))
                if !self.dtype.is_fp8() =>
            {
                self.op = Some(op);
                Ok(())
            }
            rare => self.reduces_with_care(rare),
        }
    }

    #[cold]
    fn reduces_with_care(&mut self, choice: Choice<'a>) -> Result<()> {
        let (usage, dtype) = (self.usage, self.dtype);
        let op = match choice {
            Choice::Op(op) => op,
            Choice::ScaledOnDevice(scalar) => {
                let shape = scalar.nccl_shape();
                self.expect("scalar", shape, 1)?;
                self.scale
                    .insert(Operand::NONE)
                    .fill(usage.call, "scalar", shape, || {
                        scalar.nccl_read(usage, "scalar")
                    })?;
                Op::PreMulSum(crate::Scalar { dtype, bits: 0 })
            }
        };
        if dtype.is_fp8() && usage.core.acquaintance.oldest_gpu < 9 {
            let reason = format!(
                "reducing {dtype} needs compute capability 9.0 on all ranks, but one has {}.x",
                usage.core.acquaintance.oldest_gpu
            );
            return Err(Error::unsupported(usage.call, reason));
        }
        if let Op::PreMulSum(scalar) = op {
            self.expect("scalar", Shape::plain(scalar.dtype, 1), 1)?;
            if usage.core.size == 1 && !usage.core.quirks.can_scale_on_one_rank(dtype) {
                return Err(Error::unsupported(
                    usage.call,
                    format!("NCCL cannot pre-multiply {dtype} in a comm of one rank"),
                ));
            }
        }
        self.op = Some(op);
        Ok(())
    }

    /// The memory that it uses, each with whether it is written.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        let scale = self.scale.as_ref().map(|scale| (scale.range(), false));
        [(self.send.range(), false), (self.recv.range(), true)]
            .into_iter()
            .chain(scale)
            .filter(|(range, _)| !range.is_empty())
    }

    /// Borrows rule out overlap, except between a framework's handles to one piece of memory.
    #[inline]
    pub fn may_alias(&self) -> bool {
        self.recv.lease.may_alias() || self.send.lease.may_alias() || self.scale.is_some()
    }

    /// Whether it is a send or a receive.
    #[inline]
    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, CallKind::Send | CallKind::Recv)
    }

    /// Whether NCCL carries it out with sends and receives.
    pub fn is_made_of_sends(&self) -> bool {
        use CallKind::{AllToAll, AllToAllUneven, Gather, Recv, Scatter, Send};
        matches!(
            self.kind,
            AllToAll | AllToAllUneven | Gather | Recv | Scatter | Send
        )
    }

    /// Whether a peer could write straight into its buffers, or read from them.
    #[inline]
    pub fn is_exposed(&self) -> bool {
        !matches!(
            (self.send.lease.place, self.recv.lease.place),
            (Place::Plain, Place::Plain)
        )
    }

    /// Whether it must not run until the peers' calls are known to match.
    ///
    /// A peer reaches as far from this rank's address as its own call says. Between small calls on
    /// our windows that is harmless: it stays within memory that peers may write at any time.
    pub fn could_overrun(&self) -> bool {
        let is_forgiving = |operand: &Operand<'_>| {
            operand.bytes == 0
                || (operand.bytes <= WINDOW_SLACK as u64 && operand.lease.slack >= WINDOW_SLACK)
        };
        self.is_exposed() && !(is_forgiving(&self.send) && is_forgiving(&self.recv))
    }

    /// Hands it to the host channel, to be compared with the peers' calls and kept for a trace.
    #[inline(always)]
    pub fn record(&self, recorder: &mut Recorder) {
        let memory = Memory {
            send: self.send.lease.place,
            recv: self.recv.lease.place,
        };
        let op = self.op.map_or(u8::MAX, |op| op.raw().0 as u8);
        let (kind, count, dtype, peer) = (
            self.kind,
            self.count as u64,
            self.dtype as u8,
            self.peer as u32,
        );
        let call = Call {
            kind,
            count,
            dtype,
            op,
            peer,
            memory,
            site: self.site,
        };
        let rank = self.usage.core.rank;
        match kind {
            CallKind::Send | CallKind::Recv if self.peer == rank => {}
            CallKind::AllToAllUneven => {
                recorder.record(&call);
                for peer in (0..self.counts.len()).filter(|&peer| peer != rank) {
                    let call = Call {
                        peer: peer as u32,
                        ..call
                    };
                    recorder.record(&Call {
                        kind: CallKind::Send,
                        count: self.send_counts[peer] as u64,
                        ..call
                    });
                    recorder.record(&Call {
                        kind: CallKind::Recv,
                        count: self.counts[peer] as u64,
                        ..call
                    });
                }
            }
            _ => recorder.record(&call),
        }
    }
}
