//! Time limits that leave out the time for which this process was stopped, as by Ctrl-Z or a
//! scheduler. That time is not held against the peers, who may have been stopped too.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A longer gap between two looks at the clock means that this process was stopped.
pub(crate) const LONGEST_GAP: Duration = Duration::from_millis(500);
/// A look this soon after the last noted one writes nothing, so that polling threads do not contend.
const UNNOTED: Duration = Duration::from_millis(50);

static BEGINNING: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Both are in nanoseconds, and are written under `NOTING`.
static LAST_LOOK: AtomicU64 = AtomicU64::new(0);
static STOPPED: AtomicU64 = AtomicU64::new(0);
static NOTING: Mutex<()> = Mutex::new(());

/// How long this process has run. Each node's thread calls it often enough to keep it going.
pub(crate) fn running_time() -> Duration {
    let read = |nanos: &AtomicU64| Duration::from_nanos(nanos.load(Ordering::Acquire));
    // In this order, a stop between any two of them shows as a gap.
    let look = || (read(&LAST_LOOK), read(&STOPPED), BEGINNING.elapsed());
    let (last, stopped, now) = look();
    if now.saturating_sub(last) < UNNOTED {
        return now.saturating_sub(stopped);
    }
    let _noting = NOTING.lock();
    let (last, stopped, now) = look();
    let stopped = stopped + now.saturating_sub(last + LONGEST_GAP);
    STOPPED.store(stopped.as_nanos() as u64, Ordering::Release);
    LAST_LOOK.store(now.as_nanos() as u64, Ordering::Release);
    now.saturating_sub(stopped)
}

/// Times a wait, less the time for which this process was stopped. It runs while any
/// [`Channel`](crate::Channel) is open, and while it is read at least twice a second.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Duration);

impl Stopwatch {
    /// One that starts now.
    pub fn start() -> Self {
        Self(running_time())
    }

    /// The time since it started.
    pub fn elapsed(&self) -> Duration {
        running_time().saturating_sub(self.0)
    }
}
