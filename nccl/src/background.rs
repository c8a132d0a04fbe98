//! Threads that go into NCCL or the driver on a caller's behalf.
//!
//! CUDA tears itself down when the process exits, and crashes a thread that is still inside it. So
//! exit waits, within bounds, for the work begun here, and no more is begun after that. If some
//! outlasts its bound, the process ends there, with its own status and without that teardown.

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
    static REGISTER: Once = Once::new();
    REGISTER.call_once(register_exit_handler);
}

#[cfg(target_os = "linux")]
fn register_exit_handler() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        /// glibc's `atexit` for handlers that need the exit status.
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if !work_ends_in_time() {
            nccl_host::leave_all();
            // SAFETY: null stands for all of C's streams, and `_exit` takes no pointers.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status)
            }
        }
    }
    // SAFETY: the handler touches only statics, and does not unwind.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Windows ends a process's other threads before it unloads CUDA.
#[cfg(not(target_os = "linux"))]
fn register_exit_handler() {
    extern "C" fn handler() {
        work_ends_in_time();
    }
    // SAFETY: the handler touches only statics, and does not unwind.
    unsafe { libc::atexit(handler) };
}

fn work_ends_in_time() -> bool {
    let start = Instant::now();
    let mut running = RUNNING.lock();
    running.exiting = true;
    while let Some(most) = running.patience.iter().max() {
        let Some(left) = most.checked_sub(start.elapsed()) else {
            return false;
        };
        FINISHED.wait_for(&mut running, left);
    }
    true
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn exit_skips_the_teardown_while_work_outlasts_its_patience() {
        const WORK_MILLISECONDS: &str = "NCCL_RS_TEST_WORK";
        const TORN_DOWN: i32 = 9;
        extern "C" fn teardown() {
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(TORN_DOWN) }
        }
        if let Ok(work) = std::env::var(WORK_MILLISECONDS) {
            // SAFETY: the handler does not unwind.
            unsafe { libc::atexit(teardown) };
            guard_exit();
            let work = Duration::from_millis(work.parse().unwrap());
            spawn("work", Duration::from_secs(2), move || {
                std::thread::sleep(work)
            });
            std::process::exit(7);
        }
        for (work, status) in [("10", TORN_DOWN), ("60000", 7)] {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            child.arg("exit_skips").env(WORK_MILLISECONDS, work);
            assert_eq!(child.output().unwrap().status.code(), Some(status));
        }
    }
}
