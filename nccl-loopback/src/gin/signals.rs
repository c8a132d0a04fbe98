//! Additions to signals, which are words of device memory that kernels poll and may reset.
//!
//! A copy cannot add. So each word is read in the round that lands its payloads, and the sums are
//! written when that round has finished. Only this context adds to its signals.

use super::copier::Copier;
use super::frame::Lane;
use crate::error::Result;

const MAX_PER_ROUND: usize = 256;

/// Pinned memory for the words that a round reads.
pub const SCRATCH_BYTES: usize = MAX_PER_ROUND * size_of::<u64>();

struct Addition {
    address: u64,
    /// The addition that read this word.
    first: usize,
    /// All that the round has added to the word so far.
    total: u64,
}

pub struct Signals {
    scratch: Lane,
    additions: Vec<Addition>,
}

impl Signals {
    /// `scratch` is aligned for `u64`.
    pub fn new(scratch: Lane) -> Self {
        assert!(scratch.bytes >= SCRATCH_BYTES && scratch.start.cast::<u64>().is_aligned());
        let additions = Vec::with_capacity(MAX_PER_ROUND);
        Self { scratch, additions }
    }

    pub fn is_full(&self) -> bool {
        self.additions.len() == MAX_PER_ROUND
    }

    /// Only neighbouring additions merge, so signals change in the order in which they were sent.
    ///
    /// # Safety
    /// The word stays valid until the copier is idle after [`Self::publish`].
    pub unsafe fn add(&mut self, address: u64, addend: u64, copier: &mut Copier) -> Result {
        assert!(!self.is_full());
        let mut addition = Addition {
            address,
            first: self.additions.len(),
            total: addend,
        };
        match self.additions.iter().rposition(|it| it.address == address) {
            Some(index) => {
                addition.first = self.additions[index].first;
                addition.total = self.additions[index].total.wrapping_add(addend);
                if index + 1 == self.additions.len() {
                    self.additions.pop();
                }
            }
            // SAFETY: the caller vouches for the word, and the slot is this addition's own.
            None => unsafe { copier.download(self.slot(addition.first).cast(), address, 8) }?,
        }
        self.additions.push(addition);
        Ok(())
    }

    /// Starts writing the sums.
    ///
    /// # Safety
    /// The copier has been idle since the last [`Self::add`].
    pub unsafe fn publish(&mut self, copier: &mut Copier) -> Result {
        for addition in &self.additions {
            // SAFETY: the slot's download has finished. `add`'s caller vouches for the word.
            unsafe {
                let old = self.slot(addition.first).read();
                copier.write_word(addition.address, old.wrapping_add(addition.total))?;
            }
        }
        self.additions.clear();
        Ok(())
    }

    fn slot(&self, index: usize) -> *mut u64 {
        self.scratch.at(index * size_of::<u64>()).cast()
    }
}
