//! A buffer as a graph holds it.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Access;
use super::part::Part;
use crate::Result;
use crate::comm::Handle;

/// Keeps a buffer's memory, and whatever that is tied to, whatever becomes of the buffer.
pub(crate) struct Kept {
    part: Arc<Part>,
    access: Access,
}

impl Kept {
    pub(super) fn new(part: &Arc<Part>, access: Access) -> Self {
        Self {
            part: part.clone(),
            access,
        }
    }

    /// Leaves one for each buffer, which is a write if any was.
    pub fn merge(all: &mut Vec<Self>) {
        all.sort_unstable_by_key(|kept| (Arc::as_ptr(&kept.part), kept.access == Access::Read));
        all.dedup_by_key(|kept| Arc::as_ptr(&kept.part));
    }

    /// Call before a launch on `stream`, to order it after the buffer's other uses, and again after
    /// it, to order later uses and the freeing after the launch.
    #[inline]
    pub fn join(&self, call: &'static str, stream: &Arc<CudaStream>) -> Result<()> {
        self.part.tracker.join(call, stream, self.access)
    }

    /// Keeps the memory's address from being reused while NCCL's comm exists.
    pub fn outlive(&self, comm: &Handle) {
        self.part.allocation.outlive_tie(comm.tie_until_freed());
    }

    /// For when a launch could not be tracked.
    pub fn leak(&self, why: impl std::fmt::Display) {
        self.part.allocation.leak(why);
    }
}
