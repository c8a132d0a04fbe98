//! NCCL's own comm: the lock around it, and the ways of ending it.
//!
//! `ncclCommAbort` both raises the flag that frees a blocked thread and frees the comm under that
//! thread. Inside a group it raises the flag at once but leaves the rest to `ncclGroupEnd`. So an
//! abort here opens a group, aborts, takes the lock once the blocked thread has let go of it, and
//! only then ends the group. `ncclCommRevoke` works the same way.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::CudaContext;
use nccl_host::Recorder;
use nccl_sys::{Library, ncclComm, ncclComm_t, ncclResult_t};
use parking_lot::{Mutex, MutexGuard, ReentrantMutex, ReentrantMutexGuard};

use super::queue::Queue;
use crate::background::{self, BRIEFLY};
use crate::library::{Refusal, call};
use crate::poller::Backoff;
use crate::symmetric::Registry;
use crate::{Error, Result, cuda};

/// The lock of comms that share NCCL's resources, and with them its abort flag.
pub(super) type Shared = Arc<ReentrantMutex<()>>;
/// Where NCCL writes a new comm, possibly after the caller has stopped waiting for it.
pub(super) type Slot = Arc<AtomicPtr<ncclComm>>;

/// Lives until every rank of one comm in this process has been freed. Until then NCCL frees none
/// of them, and their kernels may still run.
pub(crate) struct Clique;

impl Clique {
    pub(super) fn join(comm_id: u64) -> Arc<Self> {
        static CLIQUES: Mutex<BTreeMap<u64, Weak<Clique>>> = Mutex::new(BTreeMap::new());
        let mut cliques = CLIQUES.lock();
        cliques.retain(|_, clique| clique.strong_count() > 0);
        let clique = cliques
            .get(&comm_id)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| Arc::new(Self));
        cliques.insert(comm_id, Arc::downgrade(&clique));
        clique
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Live,
    Revoked,
    Freed,
}

struct Plan {
    /// The stage that the comm has reached, or is on its way to.
    goal: Stage,
    /// Calls that set things up. NCCL cannot revoke a comm in the middle of one.
    setting_up: usize,
    /// Half-made children stay linked to their parent, so they are aborted after it.
    children: Vec<Slot>,
    clique: Option<Arc<Clique>>,
}

pub(crate) struct Handle {
    pub nccl: &'static Library,
    /// Dies once NCCL has let go of everything that was registered with the comm.
    pub clique: Weak<Clique>,
    pub symmetric: Registry,
    pub(super) slot: Slot,
    pub(super) shared: Option<Shared>,
    context: Arc<CudaContext>,
    rank: usize,
    queue: Mutex<Queue>,
    /// Odd while a thread is inside.
    entries: AtomicU64,
    plan: Mutex<Plan>,
    /// Locked for the whole of each step of ending.
    stage: Mutex<Stage>,
}

/// The right to call NCCL on a comm, provided that the comm has not failed.
pub(crate) struct Inside<'a> {
    handle: &'a Handle,
    queue: MutexGuard<'a, Queue>,
    _shared: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Inside<'_> {
    #[inline]
    pub fn raw(&self) -> ncclComm_t {
        self.handle.slot.load(Ordering::Relaxed)
    }
}

impl Deref for Inside<'_> {
    type Target = Queue;

    #[inline]
    fn deref(&self) -> &Queue {
        &self.queue
    }
}

impl DerefMut for Inside<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.handle.count_entry();
    }
}

impl Handle {
    pub(super) fn new(
        nccl: &'static Library,
        context: &Arc<CudaContext>,
        rank: usize,
        recorder: Recorder,
        clique: Arc<Clique>,
        shared: Option<Shared>,
    ) -> Self {
        Self {
            nccl,
            clique: Arc::downgrade(&clique),
            symmetric: Registry::default(),
            slot: Slot::default(),
            shared,
            context: context.clone(),
            rank,
            queue: Mutex::new(Queue::new(recorder)),
            entries: AtomicU64::new(0),
            plan: Mutex::new(Plan {
                goal: Stage::Live,
                setting_up: 0,
                children: Vec::new(),
                clique: Some(clique),
            }),
            stage: Mutex::new(Stage::Live),
        }
    }

    #[inline]
    pub(super) fn enter(&self) -> Inside<'_> {
        let shared = self.shared.as_ref().map(|shared| shared.lock());
        let queue = self.queue.lock();
        self.count_entry();
        Inside {
            handle: self,
            queue,
            _shared: shared,
        }
    }

    /// Only the lock's holder counts, so this needs no atomic addition.
    #[inline]
    fn count_entry(&self) {
        self.entries
            .store(self.entries.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// A number for the visit of the thread that is inside, if one is.
    pub(super) fn visit(&self) -> Option<u64> {
        Some(self.entries.load(Ordering::Relaxed)).filter(|entries| entries % 2 == 1)
    }

    /// Comms that are entered together are entered in this order.
    #[inline]
    pub fn lock_order(&self) -> (usize, usize) {
        let own = std::ptr::from_ref(self) as usize;
        (
            self.shared
                .as_ref()
                .map_or(own, |shared| Arc::as_ptr(shared) as usize),
            own,
        )
    }

    /// Whether it is certain that the comm has no work that a wait has not seen finish.
    pub(super) fn is_settled(&self) -> bool {
        self.queue
            .try_lock()
            .is_some_and(|queue| queue.is_settled())
    }

    /// Runs `call` if the comm is live and idle just now. It must not wait for a peer.
    pub fn try_with_live<T>(&self, call: impl FnOnce(ncclComm_t) -> T) -> Option<T> {
        let _stage = self
            .stage
            .try_lock()
            .filter(|stage| **stage == Stage::Live)?;
        let _shared = match &self.shared {
            Some(shared) => Some(shared.try_lock()?),
            None => None,
        };
        let _queue = self.queue.try_lock()?;
        Some(call(self.slot.load(Ordering::Relaxed)))
    }

    /// What NCCL's own threads have run into, if anything. It may be asked beside a collective.
    pub(super) fn async_error(&self) -> Option<Refusal> {
        let _stage = self
            .stage
            .try_lock()
            .filter(|stage| **stage != Stage::Freed)?;
        // Held throughout, because setting up writes what NCCL reads here.
        let plan = self.plan.lock();
        let raw = self.slot.load(Ordering::Acquire);
        if raw.is_null() || plan.setting_up > 0 {
            return None;
        }
        let mut code = ncclResult_t::ncclSuccess;
        // SAFETY: the stage lock keeps the comm from being freed, and on a blocking comm this only reads.
        let asked = unsafe { call!(self.nccl, ncclCommGetAsyncError(raw, &mut code)) };
        asked
            .err()
            .or((code != ncclResult_t::ncclSuccess).then_some(Refusal("NCCL's proxy thread", code)))
    }

    /// Runs a call that sets something up, unless the comm is being ended.
    pub(super) fn set_up<T>(&self, call: impl FnOnce(&Inside<'_>) -> T) -> Option<T> {
        let inside = self.enter();
        {
            let mut plan = self.plan.lock();
            if plan.goal != Stage::Live
                && !(plan.goal == Stage::Revoked && self.is_at(Stage::Revoked))
            {
                return None;
            }
            plan.setting_up += 1;
        }
        let result = cuda::bind(&self.context).ok().map(|()| call(&inside));
        self.plan.lock().setting_up -= 1;
        result
    }

    /// A slot for a child. Whatever is still in it when this comm ends is aborted.
    pub(super) fn child_slot(&self) -> Slot {
        let slot = Slot::default();
        let mut plan = self.plan.lock();
        plan.children.retain(|child| {
            Arc::strong_count(child) > 1 || !child.load(Ordering::Acquire).is_null()
        });
        plan.children.push(slot.clone());
        slot
    }

    /// Takes the child out of its parent's `slot`, unless either has been ended meanwhile.
    pub(super) fn take_over(&self, slot: &Slot) -> bool {
        let plan = self.plan.lock();
        if plan.goal == Stage::Live {
            self.slot.store(
                slot.swap(std::ptr::null_mut(), Ordering::AcqRel),
                Ordering::Release,
            );
        }
        !self.slot.load(Ordering::Acquire).is_null()
    }

    pub(super) fn goal(&self) -> Stage {
        self.plan.lock().goal
    }

    pub(super) fn is_at(&self, stage: Stage) -> bool {
        self.stage
            .try_lock()
            .is_some_and(|reached| *reached == stage)
    }

    /// Starts to revoke or abort the comm, after `first`. No call may find the comm healthy any more.
    pub(super) fn interrupt(
        self: &Arc<Self>,
        mut goal: Stage,
        first: impl FnOnce() + Send + 'static,
    ) {
        let mut plan = self.plan.lock();
        if plan.goal >= goal {
            return;
        }
        // A revoke ends by lowering the flag, which the comms that share it must go on seeing.
        if plan.setting_up > 0
            || self.shared.is_some()
            || self.slot.load(Ordering::Acquire).is_null()
        {
            goal = Stage::Freed;
        }
        plan.goal = goal;
        let handle = self.clone();
        background::spawn("nccl-abort", BRIEFLY, move || {
            first();
            if let Err(error) = handle.interrupt_now(goal) {
                tracing::warn!("{error}");
            }
        });
    }

    fn interrupt_now(&self, goal: Stage) -> Result<()> {
        let mut stage = self.stage.lock();
        if *stage >= goal {
            return Ok(());
        }
        // Init writes the slot soon after it starts, unless it fails first.
        while self.slot.load(Ordering::Acquire).is_null() && self.plan.lock().setting_up > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        // The flag must go up even in a context that has failed.
        let _ = cuda::bind(&self.context);
        let (nccl, raw) = (self.nccl, self.slot.load(Ordering::Acquire));
        // SAFETY: the stage lock keeps `raw` from being freed twice, and NCCL accepts null. The
        // group defers all but raising the flag until no thread is inside, and none enters later.
        let outcome = unsafe {
            call!(nccl, ncclGroupStart()).and_then(|()| {
                let raised = match goal {
                    Stage::Revoked => call!(nccl, ncclCommRevoke(raw, 0)),
                    _ => call!(nccl, ncclCommAbort(raw)),
                };
                let has_kernels = self.symmetric.stop_kernels();
                drop(self.enter());
                if goal == Stage::Freed && (has_kernels || self.symmetric.is_used()) {
                    self.await_kernels();
                    self.symmetric.free_all(nccl, raw, false);
                }
                raised.and(call!(nccl, ncclGroupEnd()))
            })
        };
        *stage = goal;
        if goal == Stage::Freed {
            self.forget();
        }
        outcome.map_err(|refusal| refusal.explain(nccl, Some(self.rank)).into())
    }

    /// NCCL waits for its own kernels before it frees what they use, but not for users'. Nobody
    /// waits for this thread, so a kernel that never ends leaks its comm.
    fn await_kernels(&self) {
        let waited = Backoff::start();
        let events = loop {
            let tail = self.enter().tail("abort", None);
            match tail {
                Err(Error::Capturing { .. }) => waited.pause(),
                // Any other error has ended the context, and its kernels with it.
                tail => break tail.map(|tail| tail.events).unwrap_or_default(),
            }
        };
        while events
            .iter()
            .any(|event| cuda::is_complete(event) == Ok(false))
        {
            waited.pause();
        }
    }

    /// Starts to destroy a comm that nothing can use any more. NCCL waits for the ranks on this
    /// host to do the same, and so does the process's exit, for up to `patience`.
    pub(super) fn destroy(self: &Arc<Self>, patience: Duration) -> Receiver<Result<()>> {
        self.plan.lock().goal = Stage::Freed;
        let handle = self.clone();
        background::spawn("nccl-destroy", patience, move || handle.destroy_now())
    }

    fn destroy_now(&self) -> Result<()> {
        let mut stage = self.stage.lock();
        if *stage == Stage::Freed {
            return Ok(());
        }
        let inside = self.enter();
        cuda::bind(&self.context)?;
        // SAFETY: both locks are held, and the stage says that the comm has not been freed.
        let outcome = unsafe {
            self.symmetric.free_all(self.nccl, inside.raw(), true);
            match call!(self.nccl, ncclCommFinalize(inside.raw())) {
                Ok(()) => call!(self.nccl, ncclCommDestroy(inside.raw())),
                // NCCL destroys no comm that has an error.
                Err(refusal) => call!(self.nccl, ncclCommAbort(inside.raw())).and(Err(refusal)),
            }
        };
        *stage = Stage::Freed;
        self.forget();
        outcome.map_err(|refusal| refusal.explain(self.nccl, Some(self.rank)).into())
    }

    /// Lets go of what had to outlive NCCL's comm.
    fn forget(&self) {
        let children = std::mem::take(&mut self.plan.lock().children);
        for child in children {
            // SAFETY: the swap takes the only copy of a child that nobody claimed, or null.
            let _ = unsafe {
                call!(
                    self.nccl,
                    ncclCommAbort(child.swap(std::ptr::null_mut(), Ordering::AcqRel))
                )
            };
        }
        self.plan.lock().clique = None;
    }
}
