//! A checked call, ready for NCCL.

use std::ops::Range;
use std::panic::Location;

use nccl_host::{Call, CallKind, Memory, Place, Recorder};

use crate::comm::Core;
use crate::memory::Usage;
use crate::{DType, Op};

/// One of an operation's buffers.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    /// What NCCL is given. In place, it points into the other operand.
    pub address: u64,
    /// The leased memory.
    pub start: u64,
    pub bytes: u64,
    pub place: Place,
    pub is_foreign: bool,
}

impl Operand {
    pub const NONE: Self = Self {
        address: 0,
        start: 0,
        bytes: 0,
        place: Place::Plain,
        is_foreign: false,
    };

    #[inline(always)]
    pub fn range(self) -> Range<u64> {
        self.start..self.start.saturating_add(self.bytes)
    }
}

/// It may be launched while the holds of its `Draft` live. Kept apart from them it has no
/// destructor, so the compiler can keep it in registers and drop all that a call does not use.
#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub usage: Usage<'a>,
    pub site: &'static Location<'static>,
    pub kind: CallKind,
    pub dtype: DType,
    /// NCCL's count: per rank, for the collectives that divide a buffer.
    pub count: usize,
    /// The root, or the other end of a send or receive.
    pub peer: usize,
    pub op: Option<Op>,
    pub send: Operand,
    pub recv: Operand,
    /// The scalar of a pre-multiplied sum, if it is on the device.
    pub scale: Operand,
    /// An uneven collective's counts. Only an all-to-all has separate ones for sending.
    pub counts: &'a [usize],
    pub send_counts: &'a [usize],
}

impl<'a> Operation<'a> {
    #[inline(always)]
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
            scale: Operand::NONE,
            counts: &[],
            send_counts: &[],
        }
    }

    /// The memory that it uses, each with whether it is written.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        [
            (self.send.range(), false),
            (self.recv.range(), true),
            (self.scale.range(), false),
        ]
        .into_iter()
        .filter(|(range, _)| !range.is_empty())
    }

    /// Borrows rule out overlap, except between a framework's handles to one piece of memory.
    #[inline(always)]
    pub fn may_alias(&self) -> bool {
        self.recv.is_foreign || self.send.is_foreign || self.scale.is_foreign
    }

    /// Whether it is a send or a receive.
    #[inline(always)]
    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, CallKind::Send | CallKind::Recv)
    }

    pub fn is_collective_of(&self, core: &Core) -> bool {
        std::ptr::eq(self.usage.core, core) && !self.is_transfer()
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
    #[inline(always)]
    pub fn is_exposed(&self) -> bool {
        !matches!(
            (self.send.place, self.recv.place),
            (Place::Plain, Place::Plain)
        )
    }

    /// What ranks compare of it.
    #[inline(always)]
    pub fn call(&self) -> Call {
        // NCCL uses a registration for only one form of all-reduce, so ranks must agree on the form.
        let is_in_place = self.send.place == Place::Registered
            && self.kind == CallKind::AllReduce
            && self.send.bytes == 0
            && self.recv.bytes > 0;
        let memory = Memory {
            send: if is_in_place {
                Place::Output
            } else {
                self.send.place
            },
            recv: self.recv.place,
        };
        Call {
            kind: self.kind,
            count: self.count as u64,
            dtype: self.dtype as u8,
            op: self.op.map_or(u8::MAX, |op| op.raw().0 as u8),
            peer: self.peer as u32,
            memory,
            site: self.site,
        }
    }

    /// Hands it to the host channel, to be compared with the peers' calls and kept for a trace.
    #[inline(always)]
    pub fn record(&self, recorder: &mut Recorder) {
        let (call, rank) = (self.call(), self.usage.core.rank);
        match self.kind {
            CallKind::Send | CallKind::Recv if self.peer == rank => {}
            CallKind::AllToAllUneven => {
                recorder.record(&call);
                for peer in (0..self.counts.len()).filter(|&peer| peer != rank) {
                    let call = Call {
                        peer: peer as u32,
                        memory: Memory::default(),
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
