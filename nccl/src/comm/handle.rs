//! NCCL's own comm, and the lock around it.

use std::collections::{BTreeMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use cudarc::driver::{CudaContext, CudaEvent};
use nccl_host::Channel;
use nccl_sys::{Library, ncclComm, ncclComm_t, ncclResult_t};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::queue::Queue;
use super::registration::Registrations;
use crate::graph::Graphs;
use crate::library::{Refusal, call};
use crate::poller::Backoff;
use crate::symmetric::Registry;
use crate::{Error, cuda};

/// The lock of comms that share NCCL's resources, and with them its abort flag.
pub(crate) type Shared = Arc<ReentrantMutex<()>>;
/// Where NCCL writes a new comm, possibly after the caller has stopped waiting for it.
pub(super) type Slot = Arc<AtomicPtr<ncclComm>>;

/// Lives until every rank of one comm in this process has been freed. Until then NCCL frees none
/// of them, and their kernels may still run.
#[derive(Default)]
pub(crate) struct Clique {
    /// The threads that have been handed the comm's failure by any of those ranks.
    pub(super) told: Mutex<HashSet<ThreadId>>,
}

impl Clique {
    pub(super) fn join(comm_id: u64) -> Arc<Self> {
        static CLIQUES: Mutex<BTreeMap<u64, Weak<Clique>>> = Mutex::new(BTreeMap::new());
        let mut cliques = CLIQUES.lock();
        cliques.retain(|_, clique| clique.strong_count() > 0);
        let clique = cliques
            .get(&comm_id)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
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

pub(super) struct Plan {
    /// The stage that the comm has reached, or is on its way to.
    pub(super) goal: Stage,
    /// Calls that set things up. NCCL cannot revoke a comm in the middle of one.
    pub(super) setting_up: usize,
    /// Half-made children stay linked to their parent, so they are aborted after it.
    pub(super) children: Vec<Slot>,
    pub(super) clique: Option<Arc<Clique>>,
}

pub(crate) struct Handle {
    pub nccl: &'static Library,
    /// Dies once NCCL has let go of everything that was registered with the comm.
    pub clique: Weak<Clique>,
    pub symmetric: Registry,
    pub graphs: Graphs,
    pub(super) registrations: Registrations,
    pub(super) slot: Slot,
    pub shared: Option<Shared>,
    pub(super) context: Arc<CudaContext>,
    pub(super) rank: usize,
    /// Its owner may free it between any two of the program's calls, so no other thread touches it.
    pub(super) is_borrowed: bool,
    /// This kind unlocks with a plain store. An atomic exchange straight after a launch would wait
    /// for the driver's write to the GPU.
    queue: SpinMutex<Queue>,
    /// Odd while a thread is inside.
    entries: AtomicU64,
    /// The thread that is inside, or 0.
    visitor: AtomicUsize,
    pub(super) plan: Mutex<Plan>,
    /// Locked for the whole of each step of ending.
    pub(super) stage: Mutex<Stage>,
}

/// The right to call NCCL on a comm, provided that the comm has not failed.
pub(crate) struct Inside<'a> {
    handle: &'a Handle,
    queue: SpinMutexGuard<'a, Queue>,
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
        self.handle.visitor.store(0, Ordering::Relaxed);
        self.handle.count_entry();
    }
}

/// A number that no other living thread has, and that is cheaper to get than its id.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place) as usize)
}

impl Handle {
    pub(super) fn new(
        nccl: &'static Library,
        context: &Arc<CudaContext>,
        channel: &Channel,
        clique: Arc<Clique>,
        shared: Option<Shared>,
    ) -> Self {
        Self {
            nccl,
            clique: Arc::downgrade(&clique),
            symmetric: Registry::default(),
            graphs: Graphs::default(),
            registrations: Registrations::default(),
            slot: Slot::default(),
            shared,
            context: context.clone(),
            rank: channel.rank(),
            is_borrowed: channel.is_borrowed(),
            queue: SpinMutex::new(Queue::new(channel.recorder())),
            entries: AtomicU64::new(0),
            visitor: AtomicUsize::new(0),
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
    pub fn enter(&self) -> Inside<'_> {
        let shared = self.shared.as_ref().map(|shared| shared.lock());
        self.inside(
            self.queue
                .try_lock()
                .unwrap_or_else(|| self.wait_for_queue()),
            shared,
        )
    }

    #[cold]
    fn wait_for_queue(&self) -> SpinMutexGuard<'_, Queue> {
        assert!(
            self.visitor.load(Ordering::Relaxed) != this_thread(),
            "a comm was called from inside one of its own calls, which would wait for ever"
        );
        let waited = Backoff::start();
        loop {
            waited.pause();
            if let Some(queue) = self.queue.try_lock() {
                return queue;
            }
        }
    }

    #[inline]
    fn inside<'a>(
        &'a self,
        queue: SpinMutexGuard<'a, Queue>,
        _shared: Option<ReentrantMutexGuard<'a, ()>>,
    ) -> Inside<'a> {
        self.count_entry();
        self.visitor.store(this_thread(), Ordering::Relaxed);
        Inside {
            handle: self,
            queue,
            _shared,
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

    pub(super) fn shares_with(&self, other: &Self) -> bool {
        self.shared
            .as_ref()
            .zip(other.shared.as_ref())
            .is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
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

    /// Whether it has windows or registered buffers, which its peers' kernels write into.
    pub(super) fn has_exposed_memory(&self) -> bool {
        self.symmetric.is_used() || !self.registrations.is_empty()
    }

    /// The end of all its work, unless a thread is inside or one of its streams is being captured.
    pub(super) fn try_tail(&self, call: &'static str) -> Option<Vec<Arc<CudaEvent>>> {
        match self.queue.try_lock()?.tail(call, None) {
            Err(Error::Capturing { .. }) => None,
            // Any other error has ended the context, and its kernels with it.
            tail => Some(tail.unwrap_or_default()),
        }
    }

    /// Whether it is certain that the comm has no work that a wait has not seen finish.
    pub(super) fn is_settled(&self) -> bool {
        self.queue
            .try_lock()
            .is_some_and(|queue| queue.is_settled())
    }

    /// Like `enter`, unless another thread is inside or the comm is being ended.
    pub(super) fn try_enter_live(&self) -> Option<Inside<'_>> {
        let shared = match &self.shared {
            Some(shared) => Some(shared.try_lock()?),
            None => None,
        };
        let inside = self.inside(self.queue.try_lock()?, shared);
        (self.goal() == Stage::Live).then_some(inside)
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
        if raw.is_null() || self.is_borrowed || plan.setting_up > 0 {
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
    pub(super) fn set_up<T>(&self, call: impl FnOnce(&mut Inside<'_>) -> T) -> Option<T> {
        let mut inside = self.enter();
        {
            let mut plan = self.plan.lock();
            if plan.goal != Stage::Live
                && !(plan.goal == Stage::Revoked && self.is_at(Stage::Revoked))
            {
                return None;
            }
            plan.setting_up += 1;
        }
        let _done = scopeguard::guard((), |()| self.plan.lock().setting_up -= 1);
        cuda::bind(&self.context).ok().map(|()| call(&mut inside))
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
}
