//! Communicators: making them, watching them and ending them.

mod completion;
mod core;
mod create;
mod derive;
mod ending;
mod enlarge;
mod handle;
mod introduction;
#[cfg(feature = "mpi")]
mod mpi;
mod owner;
mod properties;
mod queue;
mod raw;
mod registration;
mod start;
mod wait;
mod watchdog;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use nccl_host::{Cause, Failure};

pub use self::completion::Completion;
pub(crate) use self::core::{Attendance, Core};
pub use self::derive::Recovery;
pub(crate) use self::handle::{Handle, Inside};
pub(crate) use self::introduction::{gather, require_equal};
use self::owner::Owner;
pub use self::properties::{GinBackend, Properties};
use crate::{Result, background};

/// One rank's end of a communicator.
///
/// Collectives queue work on the comm's [`stream`](Self::stream), or on another through
/// [`on`](Self::on), and return at once. Every rank must make the same ones in the same order.
///
/// Dropping it waits for its queued work, within the timeout, and then destroys it. Whatever was
/// made from it keeps it alive, so the order of drops does not matter.
#[doc(alias = "ncclComm_t", alias = "ncclCommDestroy")]
pub struct Comm {
    // First, so that the comm has ended before the last reference to the core can go.
    owner: Arc<Owner>,
    pub(crate) core: Arc<Core>,
}

/// A comm and the stream that its calls go on, made by [`Comm::on`].
#[derive(Clone, Copy)]
#[must_use]
pub struct OnStream<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) stream: &'a Arc<CudaStream>,
}

impl<'a> From<&'a Comm> for OnStream<'a> {
    #[inline]
    fn from(comm: &'a Comm) -> Self {
        comm.on(comm.stream_ref())
    }
}

impl Comm {
    /// This rank's number, from 0.
    #[inline]
    #[doc(alias = "ncclCommUserRank")]
    pub fn rank(&self) -> usize {
        self.core.rank
    }

    /// The number of ranks.
    #[inline]
    #[doc(alias = "ncclCommCount")]
    pub fn size(&self) -> usize {
        self.core.size
    }

    /// The ordinal of this rank's GPU.
    #[doc(alias = "ncclCommCuDevice")]
    pub fn device(&self) -> usize {
        self.context().ordinal()
    }

    /// The name that errors and traces give it.
    pub fn name(&self) -> &str {
        self.core.channel.name()
    }

    /// How long any of its calls may wait for a peer.
    pub fn timeout(&self) -> Duration {
        self.core.timeout()
    }

    /// The cudarc context of this rank's GPU.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.core.context()
    }

    /// The stream that its calls go on by default. Each comm has its own, except that one made by
    /// shrinking, recovering, admitting or growing keeps the old comm's.
    pub fn stream(&self) -> Arc<CudaStream> {
        self.stream_ref().clone()
    }

    #[inline]
    pub(crate) fn stream_ref(&self) -> &Arc<CudaStream> {
        &self.core.stream
    }

    /// The same calls, on any stream of this rank's GPU.
    #[inline]
    pub fn on<'a>(&'a self, stream: &'a Arc<CudaStream>) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }

    /// Gives every rank each rank's `bytes`, in rank order, without the GPU. For small things, such
    /// as the counts of an uneven collective. It returns only once all ranks have called it.
    #[track_caller]
    pub fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.core.check()?;
        self.core.collecting(
            self.core
                .channel
                .all_gather("exchange", bytes)
                .map_err(Into::into),
        )
    }

    /// The comm's failure, if it has failed. It does not wait.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.core.check()
    }

    /// Calls `callback` on a thread of its own as soon as the comm fails.
    ///
    /// That does not count as returning the failure: stuck work stays stuck until a call does.
    pub fn on_failure(&self, callback: impl FnOnce(&Failure) + Send + 'static) {
        let callback = parking_lot::Mutex::new(Some(callback));
        self.core.channel.on_failure(Box::new(move |failure| {
            if let Some(callback) = callback.lock().take() {
                let failure = failure.clone();
                background::start_thread("nccl-callback", move || callback(&failure));
            }
        }));
    }

    /// Fails the comm on all its ranks and stops this rank's queued work, whose output is then
    /// garbage. A thread that is blocked in one of its calls returns an error. It does not wait.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        self.core.give_up(Cause::Aborted);
    }

    /// Like [`abort`](Self::abort), but NCCL keeps what it needs to [`shrink`](Self::shrink) the comm.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) {
        self.core.give_up(Cause::Revoked);
    }

    /// Drops the comm as usual, but returns what went wrong with its work or its teardown. As
    /// with a drop, the teardown comes later if a window or the like still keeps the comm alive.
    #[doc(alias = "ncclCommFinalize")]
    pub fn finalize(self) -> Result<()> {
        self.wait()?;
        Arc::into_inner(self.owner).map_or(Ok(()), |mut owner| owner.end())
    }

    /// Another reference that keeps the comm alive.
    pub(crate) fn share(&self) -> Self {
        Self {
            owner: self.owner.clone(),
            core: self.core.clone(),
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
