//! Keeping NCCL's kernels from overrunning a peer's registered buffers and windows.
//!
//! Such a kernel takes an address from a mailbox on each connection, and writes there as much as its
//! own call has. It gets the address of another call if the ranks disagree, and also if a peer's
//! kernels were aborted and left theirs behind. Nothing can stop a kernel once it is queued.
//!
//! So on each connection NCCL is shown registrations for calls of only one kind and size, which the
//! ranks have settled on: see `lanes`. Any address in the mailbox then has room for any kernel that
//! takes it. All other calls go by the `twin` addresses of their buffers, which NCCL takes for plain
//! memory. Symmetric kernels need neither, as they stay within windows of equal sizes.

mod lanes;
mod twin;

pub(crate) use lanes::{Clearance, Guard};
use twin::Twins;
