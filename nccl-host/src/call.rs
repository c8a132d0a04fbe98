//! The description of a call that ranks compare.

use std::{fmt, panic::Location};

use crate::digest::mix;

/// One operation, as it is compared between ranks and kept in the flight record.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The operation.
    pub kind: CallKind,
    /// The element count; for the uneven kinds, a digest of the counts.
    pub count: u64,
    /// NCCL's number for the element type, or `u8::MAX` for none.
    pub dtype: u8,
    /// NCCL's number for the reduction, 5 for a pre-multiplied sum, or `u8::MAX` for none.
    pub op: u8,
    /// The root, the peer of a send or receive, or a low-latency call's layout. Otherwise ignored.
    pub peer: u32,
    /// Where the buffers are.
    pub memory: Memory,
    /// The line of the user's source that made the call.
    pub site: &'static Location<'static>,
}

/// The operations that are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is named after its operation")]
pub enum CallKind {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    AllGatherUneven,
    ReduceScatterUneven,
    AllToAllUneven,
    /// The low-latency collectives. Their `peer` is a digest of what else the ranks must agree on.
    FastAllReduce,
    FastAllGather,
    FastReduceScatter,
    FastAllToAll,
    FastAllReduceRmsNorm,
    FastAllReduceMany,
    /// The next `count` collectives are launched as one.
    Group,
    /// The start or the end of the capture of graph number `count`.
    Capture,
    /// A launch of graph number `count`.
    Replay,
    Send,
    Recv,
    /// A user's kernel: kept for the flight record, never compared.
    Kernel,
    /// No call, but the recorder's word that its first `count` calls have been matched.
    #[doc(hidden)]
    Matched,
}

/// Where a call's buffers are. Collectives must agree on both. A send's `send` and its receive's
/// `recv` must agree only on being [`Place::Registered`] or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// The buffer that is read.
    pub send: Place,
    /// The buffer that is written.
    pub recv: Place,
}

/// The kind of memory that holds a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// Memory that NCCL knows nothing of.
    #[default]
    Plain,
    /// Memory registered with the comm.
    Registered,
    /// The input of a call in place, on registered memory.
    Output,
    /// Part of a symmetric window.
    Window {
        /// The window's number, the same on all ranks.
        id: u32,
        /// The buffer's offset in the window.
        offset: u64,
    },
}

impl CallKind {
    /// The name of the method that makes this call.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
            Self::AllGatherUneven => "all_gather_uneven",
            Self::ReduceScatterUneven => "reduce_scatter_uneven",
            Self::AllToAllUneven => "all_to_all_uneven",
            Self::FastAllReduce => "fast all_reduce",
            Self::FastAllGather => "fast all_gather",
            Self::FastReduceScatter => "fast reduce_scatter",
            Self::FastAllToAll => "fast all_to_all",
            Self::FastAllReduceRmsNorm => "fast all_reduce_rms_norm",
            Self::FastAllReduceMany => "fast all_reduce_many",
            Self::Group => "group",
            Self::Capture => "capture",
            Self::Replay => "replay",
            Self::Send => "send",
            Self::Recv => "recv",
            Self::Kernel => "kernel",
            Self::Matched => "matched",
        }
    }

    #[inline]
    pub(crate) fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Recv | Self::Kernel | Self::Matched)
    }

    #[inline]
    fn has_layout(self) -> bool {
        use CallKind::*;
        matches!(
            self,
            FastAllReduce
                | FastAllGather
                | FastReduceScatter
                | FastAllToAll
                | FastAllReduceRmsNorm
                | FastAllReduceMany
        )
    }

    #[inline]
    fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }
}

impl Place {
    fn words(self) -> [u64; 2] {
        match self {
            Self::Plain => [0, 0],
            Self::Registered => [1, 0],
            Self::Output => [1, 1],
            Self::Window { id, offset } => [2 + u64::from(id), offset],
        }
    }
}

impl Call {
    /// A call that has no buffers, type or peer.
    #[inline]
    pub fn bare(kind: CallKind, count: u64, site: &'static Location<'static>) -> Self {
        Self {
            kind,
            count,
            dtype: u8::MAX,
            op: u8::MAX,
            peer: 0,
            memory: Memory::default(),
            site,
        }
    }

    /// Equal for calls that match. A send and its receive must also follow the same number of
    /// collectives, their `epoch`.
    #[inline(always)]
    pub(crate) fn fingerprint(&self, epoch: u64) -> u64 {
        let dtype = u64::from(self.dtype);
        match self.kind {
            CallKind::Send | CallKind::Recv => {
                let Memory { send, recv } = self.memory;
                let registered = u64::from(send == Place::Registered || recv == Place::Registered);
                mix(self.count, [dtype | registered << 8 | epoch << 9])
            }
            kind => {
                let root = if kind.has_root() || kind.has_layout() {
                    u64::from(self.peer)
                } else {
                    0
                };
                let shape = kind as u64 | dtype << 8 | u64::from(self.op) << 16 | root << 32;
                if self.memory == Memory::default() {
                    return mix(self.count, [shape]);
                }
                let [send, recv] = [self.memory.send.words(), self.memory.recv.words()];
                mix(self.count, [shape, send[0], send[1], recv[0], recv[1]])
            }
        }
    }

    fn arguments(&self) -> Vec<String> {
        use CallKind::*;
        const TYPES: [&str; 12] = [
            "i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16", "f8e4m3", "f8e5m2",
        ];
        const OPS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "pre-multiplied sum"];

        let dtype = TYPES.get(usize::from(self.dtype)).unwrap_or(&"elements");
        let mut parts = match self.kind {
            Barrier | Kernel => return Vec::new(),
            Group => return vec![format!("{} collectives", self.count)],
            Capture | Replay => return vec![format!("graph {}", self.count)],
            AllGatherUneven | ReduceScatterUneven | AllToAllUneven => {
                vec![format!("{dtype}, counts with digest {:x}", self.count)]
            }
            _ => vec![format!("{} x {dtype}", self.count)],
        };
        parts.extend(OPS.get(usize::from(self.op)).map(|op| op.to_string()));
        match self.kind {
            Send => parts.push(format!("to rank {}", self.peer)),
            Recv => parts.push(format!("from rank {}", self.peer)),
            kind if kind.has_root() => parts.push(format!("root {}", self.peer)),
            kind if kind.has_layout() => parts.push(format!("layout {:x}", self.peer)),
            _ => {}
        }
        for (side, place) in [("input", self.memory.send), ("output", self.memory.recv)] {
            match place {
                Place::Plain => {}
                Place::Registered => parts.push(format!("registered {side}")),
                Place::Output => parts.push("in place".to_owned()),
                Place::Window { id, offset } => {
                    parts.push(format!("{side} in window {id} at offset {offset}"));
                }
            }
        }
        parts
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}({}) at {}",
            self.kind.name(),
            self.arguments().join(", "),
            self.site
        )
    }
}
