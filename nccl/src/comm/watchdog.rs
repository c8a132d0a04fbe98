//! The thread that notices what no caller can, and releases stuck work once that is safe.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Thread;
use std::time::Duration;

use cudarc::driver::CudaEvent;
use nccl_host::{Failure, Stopwatch};
use parking_lot::Mutex;

use super::core::{Family, fail_channel, gentlest_end};
use super::handle::Stage;
use super::{Core, Handle};
use crate::{background, cuda, log};

const TICK: Duration = Duration::from_millis(100);

struct Watched {
    core: Weak<Core>,
    /// The visit to NCCL that was under way at the last look, and when it was first seen.
    visit: Mutex<Option<(u64, Stopwatch)>>,
    failed_at: OnceLock<Stopwatch>,
}

/// A comm that was dropped with stuck work and a failure that the program never saw.
struct Orphan {
    handle: Arc<Handle>,
    family: Arc<Family>,
    failure: Arc<Failure>,
    /// The end of its work, unless that could not be recorded.
    tail: Option<Vec<Arc<CudaEvent>>>,
    age: Stopwatch,
    limit: Duration,
}

static WATCHED: Mutex<Vec<Arc<Watched>>> = Mutex::new(Vec::new());
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());
static THREAD: OnceLock<Option<Thread>> = OnceLock::new();

pub(super) fn watch(core: &Arc<Core>) {
    let watched = Watched {
        core: Arc::downgrade(core),
        visit: Mutex::new(None),
        failed_at: OnceLock::new(),
    };
    WATCHED.lock().push(Arc::new(watched));
    THREAD.get_or_init(|| {
        background::guard_exit();
        // SAFETY: the handler touches only statics, and does not unwind.
        unsafe { libc::atexit(release_at_exit) };
        background::start_thread("nccl-watchdog", run)
    });

    let (family, rank) = (core.family.clone(), core.rank);
    core.channel.on_failure(Box::new(move |failure| {
        let is_news = if !failure.cause.fails_family() {
            !failure.ranks().contains(&rank)
        } else {
            !family.logged.swap(true, SeqCst)
        };
        if is_news {
            log::unless_traced(format_args!("rank {rank}: {failure}"));
        }
        wake();
    }));
    wake();
}

pub(super) fn wake() {
    if let Some(Some(thread)) = THREAD.get() {
        thread.unpark();
    }
}

pub(super) fn adopt(core: &Core, failure: Arc<Failure>) {
    let tail = core.handle.enter().tail("drop", None).ok();
    ORPHANS.lock().push(Orphan {
        tail,
        handle: core.handle.clone(),
        family: core.family.clone(),
        failure,
        age: Stopwatch::start(),
        limit: core.timeout(),
    });
    wake();
}

/// The comms that share `core`'s resources, and with them NCCL's abort flag.
pub(super) fn sharers_of(core: &Core) -> Vec<Arc<Core>> {
    if core.handle.shared.is_none() {
        return Vec::new();
    }
    let all = snapshot()
        .into_iter()
        .filter_map(|watched| watched.core.upgrade());
    all.filter(|other| other.handle.shares_with(&core.handle))
        .collect()
}

/// Whether raising the comm's abort flag would cut no work short.
pub(super) fn has_nothing_at_risk(core: &Core) -> bool {
    core.handle.is_settled()
        && sharers_of(core)
            .iter()
            .all(|other| other.handle.is_settled())
        && !ORPHANS
            .lock()
            .iter()
            .any(|orphan| orphan.handle.shares_with(&core.handle))
}

fn snapshot() -> Vec<Arc<Watched>> {
    let mut all = WATCHED.lock();
    all.retain(|watched| watched.core.strong_count() > 0);
    all.clone()
}

fn run() {
    loop {
        let all = snapshot();
        for watched in &all {
            let Some(core) = watched.core.upgrade() else {
                continue;
            };
            match core.channel.failure() {
                None => watched.look_for_failure(&core),
                Some(failure) => watched.act_on(&core, &failure),
            }
        }
        ORPHANS.lock().retain(Orphan::is_still_stuck);
        if all.is_empty() && ORPHANS.lock().is_empty() {
            std::thread::park();
        } else {
            std::thread::park_timeout(TICK);
        }
    }
}

impl Watched {
    fn look_for_failure(&self, core: &Core) {
        if core.handle.goal() != Stage::Live {
            return;
        }
        core.heed_kernels();
        if let Some(refusal) = core.handle.async_error() {
            fail_channel(
                &core.channel,
                refusal.explain(core.handle.nccl, Some(core.rank)).into(),
            );
            return;
        }
        if self.blocked_for(core) > core.timeout() {
            core.channel.time_out("a call into NCCL");
        }
    }

    /// For how long one thread has been seen inside the comm's lock.
    fn blocked_for(&self, core: &Core) -> Duration {
        let mut seen = self.visit.lock();
        match (core.handle.visit(), *seen) {
            (Some(visit), Some((same, since))) if visit == same => since.elapsed(),
            (visit, _) => {
                *seen = visit.map(|visit| (visit, Stopwatch::start()));
                Duration::ZERO
            }
        }
    }

    fn act_on(&self, core: &Arc<Core>, failure: &Failure) {
        if core.handle.goal() != Stage::Live {
            return;
        }
        // A thread that is in a call will return the failure as soon as it is freed.
        let has_caller = core.callers.load(SeqCst) > 0 || self.blocked_for(core) >= TICK;
        if core.is_collected() || has_caller || has_nothing_at_risk(core) {
            core.release(gentlest_end(failure));
        } else if self.failed_at.get_or_init(Stopwatch::start).elapsed() > core.timeout()
            && !core.settings.config.stays_alive
        {
            end_process(failure);
        }
    }
}

impl Orphan {
    fn is_still_stuck(&self) -> bool {
        let has_finished = self.tail.as_deref().is_some_and(cuda::have_ended);
        if self.family.collected.load(SeqCst) || (has_finished && self.handle.shared.is_none()) {
            self.handle.interrupt(Stage::Freed, || ());
            return false;
        }
        if self.age.elapsed() > self.limit {
            end_process(&self.failure);
        }
        true
    }
}

fn end_process(failure: &Failure) -> ! {
    log::to_stderr(format_args!(
        "ending the process, because no call has returned this failure: {failure}"
    ));
    // SAFETY: it takes no pointers. `exit` would run CUDA's teardown, which waits for stuck kernels.
    unsafe { libc::_exit(1) }
}

/// Nothing will read the results now, and CUDA's teardown must not find kernels that never end.
extern "C" fn release_at_exit() {
    for core in snapshot()
        .iter()
        .filter_map(|watched| watched.core.upgrade())
    {
        if core.channel.failure().is_some() {
            core.release(Stage::Freed);
        }
    }
    for orphan in ORPHANS.lock().drain(..) {
        orphan.handle.interrupt(Stage::Freed, || ());
    }
}
