//! The enqueue path's end of the channel.

mod board;
mod segment;

use std::{panic::Location, sync::Arc};

use rtrb::{Consumer, Producer, RingBuffer};

use self::board::Board;
pub use self::board::Receipt;
use crate::{Call, CallKind, engine::Roster, node::Node, wire::Id};

/// Calls that fit between two visits of the I/O thread.
const RING: usize = 4096;

/// Notes a comm's calls, in the order in which they are enqueued, for comparison with its peers'.
pub struct Recorder {
    ring: Producer<Call>,
    count: u64,
    node: Arc<Node>,
    comm: Id,
    board: Option<Board>,
}

/// Stands for all the calls that a [`Recorder`] had taken at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub(crate) u64);

impl Recorder {
    pub(crate) fn new(node: Arc<Node>, comm: Id, roster: &Roster) -> (Self, Consumer<Call>) {
        let (mut ring, mut reader) = RingBuffer::new(RING);
        // One lap now, so that `record` meets no page fault.
        let filler = Call::bare(CallKind::Kernel, 0, Location::caller());
        while ring.push(filler).is_ok() {}
        while reader.pop().is_ok() {}
        (
            Self {
                ring,
                count: 0,
                node,
                comm,
                board: Board::open(comm, roster),
            },
            reader,
        )
    }

    /// Copies the call into a ring that the I/O thread empties. Record a group's collectives before
    /// its sends and receives: both ends of a transfer must come after equally many.
    ///
    /// Only a caller that fills the ring first takes a lock, to empty it. One that has 262,144
    /// calls unmatched waits until its peers catch up or the comm fails.
    #[inline(always)]
    pub fn record(&mut self, call: &Call) {
        self.count += 1;
        if let Some(board) = &mut self.board {
            board.post(call);
        }
        self.push(call);
    }

    #[inline(always)]
    fn push(&mut self, call: &Call) {
        let Ok(mut chunk) = self.ring.write_chunk_uninit(1) else {
            return self.record_when_there_is_room(*call);
        };
        let _slot: *const Call = chunk.as_mut_slices().0[0].write(*call);
        // SAFETY: the chunk's one slot has just been written. A prefetch touches nothing.
        #[allow(unsafe_code)]
        unsafe {
            chunk.commit_all();
            // The I/O thread's core read the next slot last, and taking it back would stall the next call.
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{} - 1]", in(reg) _slot.wrapping_add(2), options(nostack, preserves_flags));
        }
    }

    #[cold]
    fn record_when_there_is_room(&mut self, call: Call) {
        if !self.node.with(|engine| engine.make_room(self.comm)) {
            self.node
                .wait(|engine| engine.make_room(self.comm).then_some(()));
        }
        // Still full only if the comm is closed, and then the call is never confirmed.
        let _ = self.ring.push(call);
    }

    /// A mark for everything recorded so far.
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark(self.count)
    }

    /// A quicker way to confirm everything recorded so far, if all ranks share this host's memory.
    pub fn receipt(&self) -> Option<Receipt> {
        self.board.as_ref()?.receipt()
    }

    /// Tells the channel that the receipt which was taken with `mark` is matched, so that it blames
    /// no failure on those calls.
    pub fn vouch_for(&mut self, mark: &Mark) {
        self.push(&Call::bare(CallKind::Matched, mark.0, Location::caller()));
    }
}
