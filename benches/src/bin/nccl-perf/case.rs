//! The collectives, the lengths of their buffers, and their bandwidths.

use nccl::{DType, Op};

/// The root of every collective that has one.
pub const ROOT: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// Each rank sends to the next and receives from the previous one.
    SendRecv,
}

use Collective::*;

impl Collective {
    pub const ALL: [(&str, Self); 9] = [
        ("all_reduce", AllReduce),
        ("broadcast", Broadcast),
        ("reduce", Reduce),
        ("all_gather", AllGather),
        ("reduce_scatter", ReduceScatter),
        ("all_to_all", AllToAll),
        ("gather", Gather),
        ("scatter", Scatter),
        ("send_recv", SendRecv),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Broadcast | Reduce | Gather | Scatter)
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, AllToAll | SendRecv)
    }

    /// Whether `send` holds a part for each rank, and whether `recv` does.
    fn has_parts(self) -> (bool, bool) {
        (
            matches!(self, ReduceScatter | AllToAll | Scatter),
            matches!(self, AllGather | AllToAll | Gather),
        )
    }

    pub fn is_divided(self) -> bool {
        self.has_parts() != (false, false)
    }
}

/// One collective at one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    pub collective: Collective,
    pub dtype: DType,
    /// Ignored unless the collective reduces.
    pub op: Op,
    pub ranks: usize,
    /// The count that NCCL's function takes: the elements of one part, where there are parts.
    pub count: usize,
    pub in_place: bool,
}

impl Case {
    /// The longest call out of place that fits in `bytes`, or else one of a single element.
    pub fn new(collective: Collective, dtype: DType, op: Op, ranks: usize, bytes: usize) -> Self {
        let parts = if collective.is_divided() { ranks } else { 1 };
        Self {
            collective,
            dtype,
            op,
            ranks,
            count: (bytes / dtype.size() / parts).max(1),
            in_place: false,
        }
    }

    /// What a buffer must hold for any case that is made from at most `bytes`.
    pub fn capacity(ranks: usize, bytes: usize) -> usize {
        bytes.max(ranks * size_of::<f64>())
    }

    pub fn part_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes of `send` and of `recv`.
    pub fn buffer_bytes(&self) -> (usize, usize) {
        let bytes = |has_parts| self.part_bytes() * if has_parts { self.ranks } else { 1 };
        let (send, recv) = self.collective.has_parts();
        (bytes(send), bytes(recv))
    }

    /// The size that is reported: that of the longer buffer.
    pub fn bytes(&self) -> usize {
        let (send, recv) = self.buffer_bytes();
        send.max(recv)
    }

    /// The rank after `rank` in the ring, and the one before it.
    pub fn neighbours(&self, rank: usize) -> (usize, usize) {
        (
            (rank + 1) % self.ranks,
            (rank + self.ranks - 1) % self.ranks,
        )
    }

    /// The algorithm's and the bus's bandwidth in GB/s, as nccl-tests defines them.
    pub fn bandwidths(&self, microseconds: f64) -> (f64, f64) {
        let remote_share = (self.ranks - 1) as f64 / self.ranks as f64;
        let factor = match self.collective {
            AllReduce => 2.0 * remote_share,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => remote_share,
            Broadcast | Reduce | SendRecv => 1.0,
        };
        let algorithm = self.bytes() as f64 / microseconds / 1e3;
        (algorithm, algorithm * factor)
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} B", self.collective.name(), self.bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_megabytes_in_a_millisecond_on_four_ranks() {
        let buses = [6.0, 4.0, 4.0, 3.0, 3.0, 3.0, 3.0, 3.0, 4.0];
        for ((name, collective), bus) in Collective::ALL.into_iter().zip(buses) {
            let case = Case::new(collective, DType::F32, Op::Sum, 4, 4_000_000);
            assert_eq!(case.bandwidths(1000.0), (4.0, bus), "{name}");
        }
    }
}
