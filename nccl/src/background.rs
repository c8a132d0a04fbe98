//! Threads that go into NCCL or the driver on a caller's behalf.
//!
//! CUDA tears itself down when the process exits, and crashes a thread that is still inside it. So
//! exit waits, within bounds, for the work begun here, and no more is begun after that.

use std::sync::Once;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

struct Running {
    exiting: bool,
    /// For each piece of work, how long exit may wait for it.
    patience: Vec<Duration>,
}

static RUNNING: Mutex<Running> = Mutex::new(Running {
    exiting: false,
    patience: Vec::new(),
});
static FINISHED: Condvar = Condvar::new();

/// Enough for any call that does not wait for a peer.
pub(crate) const BRIEFLY: Duration = Duration::from_secs(5);

/// Delays the process's exit while it lives.
pub(crate) struct Busy(Duration);

impl Busy {
    /// `None` once the process is exiting.
    pub fn begin(patience: Duration) -> Option<Self> {
        let mut running = RUNNING.lock();
        if running.exiting {
            return None;
        }
        running.patience.push(patience);
        Some(Self(patience))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut running = RUNNING.lock();
        if let Some(mine) = running
            .patience
            .iter()
            .position(|&patience| patience == self.0)
        {
            running.patience.swap_remove(mine);
        }
        FINISHED.notify_all();
    }
}

/// Call once NCCL has used CUDA: handlers run in reverse, and this one must run before CUDA's.
pub(crate) fn guard_exit() {
    extern "C" fn wait_for_work() {
        let start = Instant::now();
        let mut running = RUNNING.lock();
        running.exiting = true;
        while let Some(left) = running
            .patience
            .iter()
            .max()
            .and_then(|most| most.checked_sub(start.elapsed()))
        {
            FINISHED.wait_for(&mut running, left);
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler touches only statics, and does not unwind.
    REGISTER.call_once(|| unsafe {
        libc::atexit(wait_for_work);
    });
}

/// Runs `work` on a new thread. The receiver is cut off, and `work` leaked, if that cannot be done.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    patience: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    // Dropping `work` unrun could free what NCCL or the GPU still uses.
    let work = std::mem::ManuallyDrop::new(work);
    if let Some(busy) = Busy::begin(patience) {
        start_thread(name, move || {
            let _ = sender.send(std::mem::ManuallyDrop::into_inner(work)());
            drop(busy);
        });
    }
    receiver
}

/// Starts a thread that nobody joins.
pub(crate) fn start_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Option<std::thread::Thread> {
    match std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
    {
        Ok(started) => Some(started.thread().clone()),
        Err(error) => {
            crate::log::warn(format_args!("cannot start the thread `{name}`: {error}"));
            None
        }
    }
}
