//! The state behind a comm, and how its failure reaches callers.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use nccl_host::{Cause, Channel, Failure};
use nccl_sys::ncclResult_t;
use parking_lot::Mutex;

use super::handle::{Clique, Stage};
use super::introduction::Acquaintance;
use super::{Handle, Inside, watchdog};
use crate::background::{self, BRIEFLY};
use crate::config::Settings;
use crate::library::Refusal;
use crate::poller::Backoff;
use crate::quirks::Quirks;
use crate::{Buffer, Error, Result};

/// How long NCCL's word of a network error is held back, since the host channel can name the rank.
const NAMING_GRACE: Duration = Duration::from_millis(250);

/// What the comms that were split from one root have in common.
#[derive(Default)]
pub(super) struct Family {
    /// The program has been handed a failure that all of them share.
    pub collected: AtomicBool,
    pub logged: AtomicBool,
    /// A handle outlives its core while a dropped comm is being ended.
    members: Mutex<Vec<(Weak<Core>, Weak<Handle>)>>,
}

impl Family {
    pub fn add(&self, core: &Arc<Core>) {
        let mut members = self.members.lock();
        members.retain(|(_, handle)| handle.strong_count() > 0);
        members.push((Arc::downgrade(core), Arc::downgrade(&core.handle)));
    }

    /// The comms with exposed memory that have failed or been dropped. Their failures now count as
    /// collected, so that their work is released.
    pub fn collect_exposed(&self) -> Vec<Arc<Handle>> {
        let members = self.members.lock().clone();
        let ended = |(core, handle): (Weak<Core>, Weak<Handle>)| {
            let handle = handle.upgrade().filter(|it| it.has_exposed_memory())?;
            core.upgrade()
                .is_none_or(|core| core.check().is_err())
                .then_some(handle)
        };
        members.into_iter().filter_map(ended).collect()
    }
}

/// NCCL can shrink a revoked comm, but only while all its ranks live.
pub(super) fn gentlest_end(failure: &Failure) -> Stage {
    match failure.cause {
        Cause::Revoked | Cause::TimedOut { .. } => Stage::Revoked,
        _ => Stage::Freed,
    }
}

pub(crate) struct Core {
    pub rank: usize,
    pub size: usize,
    pub handle: Arc<Handle>,
    pub channel: Arc<Channel>,
    pub stream: Arc<CudaStream>,
    pub quirks: Quirks,
    /// It has one rank, and its collectives are copies that NCCL is not asked for.
    pub copies_alone: bool,
    pub acquaintance: Acquaintance,
    /// The zero that a barrier sums.
    pub scratch: Buffer<u8>,
    pub settings: Settings,
    pub(super) family: Arc<Family>,
    /// The program has been handed this comm's failure.
    pub(super) collected: AtomicBool,
    /// The threads that are in a call: see [`Attendance`].
    pub(super) callers: AtomicUsize,
}

/// A thread's stay in a call that stuck work can block, in NCCL or on a full stream. The call
/// returns the comm's failure, so that work may be released meanwhile.
pub(crate) struct Attendance<'a>(&'a Core);

impl Attendance<'_> {
    /// Gives the call's result, or the failure that came during it.
    #[inline(always)]
    pub fn end<T>(self, result: Result<T>) -> Result<T> {
        let core = self.0;
        drop(self);
        let failure = core.check();
        result.and_then(|value| failure.map(|()| value))
    }
}

impl Drop for Attendance<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.callers.fetch_sub(1, SeqCst);
    }
}

impl Core {
    #[inline]
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub fn timeout(&self) -> Duration {
        self.settings.options.timeout
    }

    pub fn uses_symmetric_kernels(&self) -> bool {
        self.settings
            .config
            .symmetric_kernels
            .unwrap_or(self.quirks.has_sound_symmetric_kernels())
    }

    /// Makes a kernel's report the comm's failure.
    pub(super) fn heed_kernels(&self) {
        if let Some(report) = self.handle.symmetric.kernel_error() {
            self.channel.fail(Cause::Library(report));
        }
    }

    /// The comm's failure, if it has one, for the caller to return to the program.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.channel.failure() {
            None => Ok(()),
            Some(failure) => Err(self.collect(failure)),
        }
    }

    /// Notes that the program is being handed `failure`, so that stuck work may be released.
    #[cold]
    pub fn collect(&self, failure: Arc<Failure>) -> Error {
        if failure.cause.fails_family() {
            self.family.collected.store(true, SeqCst);
        }
        if let Some(clique) = self.handle.clique.upgrade() {
            clique.told.lock().insert(std::thread::current().id());
        }
        if !self.collected.swap(true, SeqCst) {
            watchdog::wake();
        }
        Error::Failed(failure)
    }

    /// Passes on a result that is on its way to the program.
    pub fn collecting<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            let _ = self.check();
        }
        result
    }

    pub(super) fn is_collected(&self) -> bool {
        self.collected.load(SeqCst) || self.family.collected.load(SeqCst)
    }

    /// Whether this thread has been handed the failure through another rank that it drives.
    pub(super) fn is_known_to_this_thread(&self) -> bool {
        let told = |clique: Arc<Clique>| clique.told.lock().contains(&std::thread::current().id());
        self.handle.clique.upgrade().is_some_and(told)
    }

    #[inline]
    pub fn attend(&self) -> Attendance<'_> {
        self.callers.fetch_add(1, SeqCst);
        Attendance(self)
    }

    /// Takes the comm's lock, unless it has failed.
    #[inline]
    pub fn enter(&self) -> Result<Inside<'_>> {
        let inside = self.handle.enter();
        self.check()?;
        Ok(inside)
    }

    /// Fails the comm with an error of NCCL's or CUDA's, and gives what the program should be told.
    #[cold]
    pub fn fail_with(&self, error: Error) -> Error {
        let error = fail_channel(&self.channel, error);
        let _ = self.check();
        error
    }

    #[cold]
    pub fn refused(&self, refusal: Refusal) -> Error {
        self.fail_with(refusal.explain(self.handle.nccl, Some(self.rank)).into())
    }

    /// Fails the comm on the program's own wish.
    pub(super) fn give_up(self: &Arc<Self>, cause: Cause) {
        let aborts = matches!(cause, Cause::Aborted);
        let failure = self.channel.fail(cause);
        if aborts {
            self.release(Stage::Freed);
        }
        self.collect(failure);
    }

    /// Stops the stuck work of a comm that has failed.
    pub(super) fn release(self: &Arc<Self>, goal: Stage) {
        for sharer in watchdog::sharers_of(self) {
            sharer.channel.fail(Cause::Aborted);
        }
        let (channel, limit) = (self.channel.clone(), self.timeout() + BRIEFLY);
        let is_urgent = channel
            .failure()
            .is_some_and(|failure| !failure.cause.fails_family());
        let spoils_peers = !self.acquaintance.take_turns && !is_urgent;
        // A stopped kernel lets its peers' kernels finish with garbage. So their waits must know
        // first, and so must the programs on this host, which may be in a cudarc copy.
        self.handle.interrupt(goal, move || {
            channel.await_failure_known();
            if spoils_peers {
                channel.brace_with_host(limit);
            }
        });
    }

    /// Runs a collective call that sets something up, on a thread that the caller can walk away
    /// from. So `call` must own all that NCCL touches.
    pub fn set_up<T: Send + 'static>(
        self: &Arc<Self>,
        what: &'static str,
        call: impl FnOnce(&Inside<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T> {
        self.check()?;
        self.collecting(self.set_up_for(&self.channel, what, call))
    }

    /// Like `set_up`, for a call whose ranks are those of `members`.
    pub(super) fn set_up_for<T: Send + 'static>(
        self: &Arc<Self>,
        members: &Channel,
        what: &'static str,
        call: impl FnOnce(&Inside<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T> {
        let (handle, rank) = (self.handle.clone(), self.rank);
        let answer = background::spawn("nccl-set-up", BRIEFLY, move || {
            handle.set_up(|inside| {
                call(inside).map_err(|refusal| refusal.explain(handle.nccl, Some(rank)))
            })
        });
        let waited = Backoff::start();
        let error = loop {
            match answer.recv_timeout(Duration::from_millis(10)) {
                Ok(Some(Ok(value))) => return Ok(value),
                Ok(Some(Err(error))) => break fail_channel(members, error.into()),
                Ok(None) | Err(RecvTimeoutError::Disconnected) => {
                    break fail_channel(
                        members,
                        Error::invalid(what, "the comm ended before NCCL could be called"),
                    );
                }
                Err(RecvTimeoutError::Timeout) => match members.failure() {
                    Some(failure) => break Error::Failed(failure),
                    None if waited.elapsed() > self.timeout() => {
                        break Error::Failed(members.time_out(what));
                    }
                    None => {}
                },
            }
        };
        self.give_up(Cause::Aborted);
        Err(error)
    }
}

/// Tells the peers of this rank's error. Gives that error back, or the failure that caused it.
pub(super) fn fail_channel(channel: &Channel, error: Error) -> Error {
    let may_be_a_peer = matches!(&error, Error::Nccl(error)
        if matches!(error.code, ncclResult_t::ncclRemoteError | ncclResult_t::ncclSystemError));
    let waited = Backoff::start();
    loop {
        if let Some(earlier) = channel.failure() {
            return Error::Failed(earlier);
        }
        if !may_be_a_peer || waited.elapsed() > NAMING_GRACE {
            channel.fail(Cause::Library(error.to_string()));
            return error;
        }
        waited.pause();
    }
}
