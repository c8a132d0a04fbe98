//! Which streams have used a piece of memory, so that the next use can wait for them.
//!
//! Memory that stays on one stream needs no events: if another stream comes, an event is recorded
//! on the first one then. That waits for more than it must, so memory that has lately changed
//! streams records an event after each use instead, until it settles again.

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use cudarc::driver::{CudaEvent, CudaStream, DriverError};
use parking_lot::Mutex;

use super::Access;
use crate::{Result, cuda};

/// Uses in a row on one stream after which memory counts as settled there.
const SETTLED: u32 = 16;
/// Streams whose events are kept for reuse although they have no work on the memory.
const REMEMBERED_STREAMS: usize = 8;

#[derive(PartialEq)]
struct StreamKey {
    object: usize,
    context: usize,
    thread: Option<ThreadId>,
}

impl StreamKey {
    fn of(stream: &CudaStream) -> Self {
        Self {
            object: std::ptr::from_ref(stream) as usize,
            context: stream.context().cu_ctx() as usize,
            thread: cuda::is_per_thread(stream).then(|| std::thread::current().id()),
        }
    }
}

/// One stream's work on the memory.
pub(super) struct Use {
    key: StreamKey,
    /// Without it another stream may have taken the key over, so only the event counts.
    stream: Option<Weak<CudaStream>>,
    /// The stream, while some of the work is newer than the event.
    unrecorded: Option<Arc<CudaStream>>,
    /// Boxed because leases point at it while the list changes.
    event: Box<CudaEvent>,
    /// No later write is known to have waited for it.
    current: bool,
    /// It came with or after the last write, so it has waited for that write.
    follows_write: bool,
    wrote: bool,
}

impl Use {
    fn new(stream: &CudaStream) -> Result<Self, DriverError> {
        let event = Box::new(stream.context().new_event(None)?);
        Ok(Self {
            key: StreamKey::of(stream),
            stream: None,
            unrecorded: None,
            event,
            current: false,
            follows_write: false,
            wrote: false,
        })
    }

    fn identify(&mut self, owner: Option<&Arc<CudaStream>>) {
        if self.stream.is_none() && self.key.thread.is_none() {
            self.stream = owner.map(Arc::downgrade);
        }
    }

    fn order_before(&self, call: &'static str, later: &CudaStream) -> Result<()> {
        if let Some(stream) = &self.unrecorded {
            cuda::prepare(call, stream)?;
            cuda::record(&self.event, stream)?;
        }
        cuda::bind(later.context())?;
        Ok(cuda::wait(later, &self.event)?)
    }

    /// A lease borrows its stream, so once that is gone no lease points at the event.
    fn is_over(&self) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|stream| stream.strong_count() == 0)
            && cuda::is_complete(&self.event) == Ok(true)
    }

    /// Whether the work has finished. Only for memory that can be used no more.
    pub fn poll(&mut self) -> Result<bool, DriverError> {
        if let Some(stream) = &self.unrecorded {
            cuda::bind(stream.context())?;
            if cuda::is_capturing(stream)? {
                return Ok(false);
            }
            if cuda::is_idle(stream)? {
                return Ok(true);
            }
            cuda::record(&self.event, stream)?;
            self.unrecorded = None;
        }
        cuda::is_complete(&self.event)
    }
}

struct History {
    uses: Vec<Use>,
    latest: StreamKey,
    streak: u32,
}

pub(super) struct Tracker {
    /// The stream, held by `history`, on which a read needs nothing done; or null.
    reads_freely: AtomicPtr<CudaStream>,
    /// The same for a write.
    writes_freely: AtomicPtr<CudaStream>,
    history: Mutex<History>,
}

impl Tracker {
    /// For memory whose last write is the work now queued on `stream`, where it counts as settled.
    pub fn written_on(stream: &Arc<CudaStream>) -> Result<Self> {
        let mut first = Use {
            current: true,
            follows_write: true,
            wrote: true,
            ..Use::new(stream)?
        };
        first.identify(Some(stream));
        cuda::record(&first.event, stream)?;
        let history = Mutex::new(History {
            uses: vec![first],
            latest: StreamKey::of(stream),
            streak: SETTLED,
        });
        Ok(Self {
            reads_freely: AtomicPtr::default(),
            writes_freely: AtomicPtr::default(),
            history,
        })
    }

    /// Whether `access` on `stream` needs nothing done, before or after.
    #[inline(always)]
    pub fn is_free(&self, stream: &CudaStream, access: Access) -> bool {
        let free = match access {
            Access::Read => &self.reads_freely,
            Access::Write => &self.writes_freely,
        };
        std::ptr::eq(free.load(Relaxed), stream)
    }

    /// Makes `stream` wait for the earlier uses that conflict with `access`. If an event comes
    /// back, record it after queueing the work. `owner` is the same stream, if it can be kept.
    ///
    /// # Safety
    ///
    /// For a write, no other use is under way and no event from an earlier call is still borrowed.
    pub unsafe fn begin<'a>(
        &'a self,
        call: &'static str,
        stream: &'a CudaStream,
        owner: Option<&Arc<CudaStream>>,
        access: Access,
    ) -> Result<Option<&'a CudaEvent>> {
        if self.is_free(stream, access) {
            return Ok(None);
        }
        let writes = access == Access::Write;
        let event = self.order(
            &mut self.history.lock(),
            call,
            stream,
            owner,
            writes,
            writes,
        )?;
        // SAFETY: the event is boxed, and is dropped only by a write, which the caller keeps apart
        // from this borrow, or after its stream.
        Ok(event.map(|event| unsafe { &*event }))
    }

    /// Makes `stream` wait for the uses that conflict with `access`, and counts all that is on it now
    /// as such a use. Other uses may be under way, even if it is a write.
    #[inline]
    pub fn join(&self, call: &'static str, stream: &Arc<CudaStream>, access: Access) -> Result<()> {
        if self.is_free(stream, access) {
            return Ok(());
        }
        let (mut history, writes) = (self.history.lock(), access == Access::Write);
        if let Some(event) = self.order(&mut history, call, stream, Some(stream), writes, false)? {
            // SAFETY: the lock keeps the event.
            cuda::record(unsafe { &*event }, stream)?;
        }
        Ok(())
    }

    /// With `supersedes`, it is a write that has the memory to itself, so earlier uses can be forgotten.
    fn order(
        &self,
        history: &mut History,
        call: &'static str,
        stream: &CudaStream,
        owner: Option<&Arc<CudaStream>>,
        writes: bool,
        supersedes: bool,
    ) -> Result<Option<*const CudaEvent>> {
        let History {
            uses,
            latest,
            streak,
        } = history;
        self.reads_freely.store(std::ptr::null_mut(), Relaxed);
        self.writes_freely.store(std::ptr::null_mut(), Relaxed);
        let key = StreamKey::of(stream);
        let mine = match uses.iter().position(|earlier| earlier.key == key) {
            Some(known) => known,
            None => {
                if uses.len() >= REMEMBERED_STREAMS {
                    uses.retain(|earlier| (earlier.current || !supersedes) && !earlier.is_over());
                }
                uses.push(Use::new(stream)?);
                uses.len() - 1
            }
        };

        let follows_write = uses[mine].follows_write;
        let mut stands_in = false;
        for (index, earlier) in uses
            .iter()
            .enumerate()
            .filter(|(_, earlier)| earlier.current)
        {
            stands_in |= supersedes && (index != mine || earlier.unrecorded.is_some());
            let conflicts = if index == mine {
                earlier.stream.is_none()
            } else {
                writes || (earlier.wrote && !follows_write)
            };
            if conflicts {
                earlier.order_before(call, stream)?;
            }
        }
        if stands_in {
            // At once, since the lease may be forgotten and the earlier uses are about to be.
            cuda::record(&uses[mine].event, stream)?;
        }
        if writes {
            for earlier in uses.iter_mut() {
                (earlier.follows_write, earlier.wrote) = (false, false);
                if supersedes {
                    (earlier.current, earlier.unrecorded) = (false, None);
                }
            }
        }

        *streak = if *latest == key {
            streak.saturating_add(1)
        } else {
            0
        };
        *latest = key;
        let alone = uses
            .iter()
            .enumerate()
            .all(|(index, other)| index == mine || !other.current);
        let mine = &mut uses[mine];
        (mine.current, mine.follows_write) = (true, true);
        mine.wrote |= writes;
        mine.identify(owner);
        let Some(kept) = mine
            .stream
            .as_ref()
            .filter(|_| *streak >= SETTLED)
            .and_then(Weak::upgrade)
        else {
            return Ok(Some(&raw const *mine.event));
        };
        self.reads_freely
            .store(Arc::as_ptr(&kept).cast_mut(), Relaxed);
        if alone && mine.wrote {
            self.writes_freely
                .store(Arc::as_ptr(&kept).cast_mut(), Relaxed);
        }
        mine.unrecorded = Some(kept);
        Ok(None)
    }

    /// Takes the uses that the memory must outlive. The tracker must not be used afterwards.
    pub fn take_uses(&mut self) -> impl Iterator<Item = Use> {
        self.history
            .get_mut()
            .uses
            .drain(..)
            .filter(|earlier| earlier.current)
    }
}
