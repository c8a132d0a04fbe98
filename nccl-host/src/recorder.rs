//! The enqueue path's end of the channel.

use std::{panic::Location, sync::Arc};

use rtrb::{Consumer, Producer, RingBuffer};

use crate::{Call, CallKind, Memory, node::Node, wire::Id};

/// Calls that fit between two visits of the I/O thread.
const RING: usize = 4096;

/// Notes a comm's calls, in the order in which they are enqueued, for comparison with its peers'.
pub struct Recorder {
    ring: Producer<Call>,
    count: u64,
    node: Arc<Node>,
    comm: Id,
}

/// Stands for all the calls that a [`Recorder`] had taken at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub(crate) u64);

impl Recorder {
    pub(crate) fn new(node: Arc<Node>, comm: Id) -> (Self, Consumer<Call>) {
        let (mut ring, mut reader) = RingBuffer::new(RING);
        // One lap now, so that `record` meets no page fault.
        let (kind, memory, site) = (CallKind::Kernel, Memory::default(), Location::caller());
        while ring
            .push(Call {
                kind,
                count: 0,
                dtype: 0,
                op: 0,
                peer: 0,
                memory,
                site,
            })
            .is_ok()
        {}
        while reader.pop().is_ok() {}
        (
            Self {
                ring,
                count: 0,
                node,
                comm,
            },
            reader,
        )
    }

    /// Copies the call into a ring that the I/O thread empties. Record a group's collectives before
    /// its sends and receives: both ends of a transfer must come after equally many.
    ///
    /// Only a caller that fills the ring first takes a lock, to empty it. One that has 262,144
    /// calls unmatched waits until its peers catch up or the comm fails.
    #[inline]
    pub fn record(&mut self, call: &Call) {
        self.count += 1;
        if self.ring.push(*call).is_err() {
            self.record_when_there_is_room(call);
        }
        self.prefetch_next_slot();
    }

    /// The I/O thread's core read that slot last, and taking it back would stall the next call.
    #[inline]
    fn prefetch_next_slot(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if let Ok(mut next) = self.ring.write_chunk_uninit(1) {
            let last_byte = next
                .as_mut_slices()
                .0
                .as_ptr_range()
                .end
                .wrapping_byte_sub(1);
            // SAFETY: a prefetch changes nothing that a program can see.
            #[allow(unsafe_code)]
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) last_byte, options(nostack, readonly, preserves_flags));
            }
        }
    }

    #[cold]
    fn record_when_there_is_room(&mut self, call: &Call) {
        if !self.node.with(|engine| engine.make_room(self.comm)) {
            self.node
                .wait(|engine| engine.make_room(self.comm).then_some(()));
        }
        // Still full only if the comm is closed, and then the call is never confirmed.
        let _ = self.ring.push(*call);
    }

    /// A mark for everything recorded so far.
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark(self.count)
    }
}
