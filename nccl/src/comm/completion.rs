//! Handles that say when queued work has succeeded.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cudarc::driver::CudaStream;
use nccl_host::Stopwatch;
use parking_lot::Mutex;

use super::wait::Pending;
use super::{Comm, Core, OnStream};
use crate::poller::{Backoff, Poller};
use crate::{Error, Result, cuda};

/// Work that finished long ago may be polled late, and only then have the peers asked about it.
const LAST_CHANCE: Duration = Duration::from_millis(250);

static WAKER: Poller = Poller::new("nccl-waker");

/// Work that has been queued. Poll it, wait for it, make a stream wait for it, or `.await` it on
/// any executor. Success means what it does for [`Comm::wait`]. Dropping it cancels nothing.
#[must_use]
pub struct Completion {
    parts: Vec<Part>,
    /// Set while the waker thread is watching the parts.
    waker: Arc<Mutex<Option<Waker>>>,
    _comms: Vec<Comm>,
}

/// The work of one comm on one stream.
#[derive(Clone)]
struct Part {
    core: Arc<Core>,
    pending: Arc<Pending>,
    age: Stopwatch,
    /// Since it was first found unfinished past the limit.
    overdue: OnceLock<Stopwatch>,
}

impl Part {
    fn poll(&self) -> Result<bool> {
        let done = self.core.poll(&self.pending)?;
        if done {
            self.core.settle(&self.pending);
        } else if self.age.elapsed() > self.core.timeout()
            && self.overdue.get_or_init(Stopwatch::start).elapsed() > LAST_CHANCE
        {
            return Err(Error::Failed(self.core.channel.time_out("a completion")));
        }
        Ok(done)
    }
}

/// Looks at every part, so that one that is stuck does not hide another's failure.
fn all_done(parts: &[Part], poll: impl Fn(&Part) -> Result<bool>) -> Result<bool> {
    parts
        .iter()
        .try_fold(true, |done, part| Ok(poll(part)? && done))
}

impl Completion {
    pub(crate) fn of<'a>(places: impl IntoIterator<Item = OnStream<'a>>) -> Result<Self> {
        let (mut parts, mut comms) = (Vec::new(), Vec::new());
        for place in places {
            let pending = Arc::new(place.pending("completion")?);
            parts.push(Part {
                core: place.comm.core.clone(),
                pending,
                age: Stopwatch::start(),
                overdue: OnceLock::new(),
            });
            comms.push(place.comm.share());
        }
        Ok(Self {
            parts,
            waker: Arc::default(),
            _comms: comms,
        })
    }

    /// Whether the work has succeeded. It does not wait.
    pub fn is_done(&self) -> Result<bool> {
        all_done(&self.parts, |part| part.core.collecting(part.poll()))
    }

    /// Waits until the work has succeeded, or the comm fails.
    pub fn wait(&self) -> Result<()> {
        self.wait_for(Duration::MAX).map(drop)
    }

    /// Like [`wait`](Self::wait), but gives `false` after `limit`, leaving the comm as it is.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        let waited = Backoff::start();
        while !self.is_done()? {
            if waited.elapsed() >= limit {
                return Ok(false);
            }
            waited.pause();
        }
        Ok(true)
    }

    /// Makes what is queued on `stream` from now on wait for the work. The host does not wait.
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        cuda::prepare("order_before", stream)?;
        for part in &self.parts {
            part.core.check()?;
            part.pending
                .events()
                .iter()
                .try_for_each(|event| cuda::wait(stream, event))?;
        }
        Ok(())
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        if self.waker.lock().replace(context.waker().clone()).is_none() {
            let (parts, waker) = (self.parts.clone(), Arc::downgrade(&self.waker));
            WAKER.add(move || {
                let Some(waker) = waker.upgrade() else {
                    return true;
                };
                if matches!(all_done(&parts, Part::poll), Ok(false)) {
                    return false;
                }
                let waker = waker.lock().take();
                waker.into_iter().for_each(Waker::wake);
                true
            });
        }
        Poll::Pending
    }
}

impl Comm {
    /// A handle for what is on the comm's stream now.
    pub fn completion(&self) -> Result<Completion> {
        OnStream::from(self).completion()
    }
}

impl OnStream<'_> {
    /// A handle for what is on this stream now.
    pub fn completion(&self) -> Result<Completion> {
        Completion::of([*self])
    }
}
