//! Confirming calls with no message, where all ranks are on one host.
//!
//! Each rank posts the running digest of each of its lanes in shared memory, as it makes its calls.
//! A wait reads the peers' digests at its own counts. That can only confirm: whatever else has
//! happened is left to the messages.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::segment::Segment;
use crate::{Call, CallKind, digest::mix, engine::Roster, wire::Id};

/// How many of a lane's latest calls are posted.
const LANE: usize = 64;

/// How far a lane has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    count: u64,
    digest: u64,
}

impl Progress {
    /// Its place in the lane.
    #[inline(always)]
    fn slot(self) -> usize {
        self.count as usize % LANE
    }

    /// What is posted: 48 bits of the digest and 16 of the count, so that it takes one store.
    #[inline(always)]
    fn word(self) -> u64 {
        self.digest & !0xffff | self.count & 0xffff
    }
}

pub(super) struct Board {
    segment: Arc<Segment>,
    rank: usize,
    size: usize,
    /// The collectives, then the sends to each rank, then the receives from each.
    lanes: Vec<Progress>,
}

impl Board {
    pub fn open(comm: Id, roster: &Roster) -> Option<Self> {
        let (rank, size) = (roster.rank, roster.size());
        let is_near = |peer| roster.host(peer) == roster.host(rank);
        if size == 1 || roster.is_borrowed || !roster.is_small() || !(0..size).all(is_near) {
            return None;
        }
        let lanes = vec![Progress::default(); 1 + 2 * size];
        let segment = Segment::join(comm, size, size * lanes.len() * LANE)
            .inspect_err(|error| tracing::debug!("waits will use messages: {error}"));
        Some(Self {
            segment: Arc::new(segment.ok()?),
            rank,
            size,
            lanes,
        })
    }

    #[inline(always)]
    fn start_of(&self, rank: usize, lane: usize) -> usize {
        (rank * self.lanes.len() + lane) * LANE
    }

    #[inline(always)]
    pub fn post(&mut self, call: &Call) {
        let peer = call.peer as usize;
        let lane = match call.kind {
            kind if kind.is_collective() => 0,
            CallKind::Send if peer < self.size => 1 + peer,
            CallKind::Recv if peer < self.size => 1 + self.size + peer,
            _ => return,
        };
        let (fingerprint, start) = (
            call.fingerprint(self.lanes[0].count),
            self.start_of(self.rank, lane),
        );
        let own = &mut self.lanes[lane];
        (own.count, own.digest) = (own.count + 1, mix(own.digest ^ fingerprint, []));
        self.segment.words()[start + own.slot()].store(own.word(), Relaxed);
    }

    pub fn receipt(&self) -> Option<Receipt> {
        let (me, size) = (self.rank, self.size);
        let peers = (0..size).filter(|&peer| peer != me);
        let facing = |peer| {
            [(0, 0), (1 + peer, 1 + size + me), (1 + size + peer, 1 + me)]
                .map(|(own, theirs)| (self.start_of(peer, theirs), self.lanes[own]))
        };
        self.segment.is_shared_by_all().then(|| Receipt {
            segment: self.segment.clone(),
            expected: peers
                .flat_map(facing)
                .filter(|(_, own)| own.count > 0)
                .collect(),
        })
    }
}

/// What the peers must have posted if they have matched all of a rank's calls up to one moment.
pub struct Receipt {
    segment: Arc<Segment>,
    expected: Vec<(usize, Progress)>,
}

impl Receipt {
    /// Whether the peers have matched the calls yet. `None` if only the channel can tell: they
    /// differ, or a peer has gone on too far.
    pub fn is_matched(&self) -> Option<bool> {
        let words = self.segment.words();
        self.expected.iter().try_fold(true, |all, &(lane, own)| {
            let theirs = words[lane + own.slot()].load(Relaxed);
            if (theirs.wrapping_sub(own.count) as i16) < 0 {
                return Some(false);
            }
            (theirs == own.word()).then_some(all)
        })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::panic::Location;

    use crate::{Call, CallKind, Channel, Options, Recorder};

    fn job(size: usize) -> (Vec<Recorder>, Vec<Channel>) {
        let channels = Channel::in_process(size, &Options::default()).unwrap();
        (channels.iter().map(Channel::recorder).collect(), channels)
    }

    fn call(kind: CallKind, count: u64, peer: u32) -> Call {
        Call {
            peer,
            ..Call::bare(kind, count, Location::caller())
        }
    }

    #[test]
    fn a_receipt_is_matched_once_every_peer_has_made_its_part() {
        let (mut ranks, _channels) = job(3);
        let sum = call(CallKind::AllReduce, 5, 0);
        ranks[0].record(&sum);
        ranks[0].record(&call(CallKind::Send, 7, 2));
        let receipt = ranks[0].receipt().unwrap();
        for (rank, call) in [(1, sum), (2, sum), (2, call(CallKind::Recv, 7, 0))] {
            assert_eq!(receipt.is_matched(), Some(false));
            ranks[rank].record(&call);
        }
        assert_eq!(receipt.is_matched(), Some(true));
        (0..63).for_each(|_| ranks[1].record(&sum));
        assert_eq!(receipt.is_matched(), Some(true));
        ranks[1].record(&sum);
        assert_eq!(receipt.is_matched(), None);
    }

    #[test]
    fn an_earlier_difference_is_never_confirmed() {
        use CallKind::{AllReduce, Recv, Send};
        for calls in [
            [
                [(AllReduce, 1), (AllReduce, 3)],
                [(AllReduce, 2), (AllReduce, 3)],
            ],
            [[(Send, 1), (Send, 3)], [(Recv, 2), (Recv, 3)]],
            [[(Send, 1), (AllReduce, 3)], [(AllReduce, 3), (Recv, 1)]],
        ] {
            let (mut ranks, _channels) = job(2);
            for (rank, calls) in calls.into_iter().enumerate() {
                for (kind, count) in calls {
                    ranks[rank].record(&call(kind, count, 1 - rank as u32));
                }
            }
            for rank in &ranks {
                assert_eq!(rank.receipt().unwrap().is_matched(), None);
            }
        }
    }
}
