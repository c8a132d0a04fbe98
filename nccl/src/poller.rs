//! Waiting for things that can only be polled, such as CUDA events.

use std::time::{Duration, Instant};

use nccl_host::Stopwatch;
use parking_lot::{Condvar, Mutex};

use crate::background::{self, BRIEFLY, Busy};

const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// Paces a polling loop so that it adds about 1% to the wait and, if that is long, frees the core.
pub(crate) struct Backoff(Stopwatch);

impl Backoff {
    pub fn start() -> Self {
        Self(Stopwatch::start())
    }

    /// Less any time for which the process was stopped.
    pub fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    pub fn pause(&self) {
        match self.elapsed() {
            short if short < Duration::from_micros(200) => std::hint::spin_loop(),
            medium if medium < Duration::from_millis(5) => std::thread::yield_now(),
            long => std::thread::sleep((long / 200).min(LONGEST_PAUSE)),
        }
    }
}

/// Says whether it is finished.
type Task = Box<dyn FnMut() -> bool + Send>;

/// A thread that calls each of its tasks until that task is finished. Idle, it sleeps.
pub(crate) struct Poller {
    name: &'static str,
    started: std::sync::Once,
    arrivals: Mutex<Vec<Task>>,
    arrived: Condvar,
}

impl Poller {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            started: std::sync::Once::new(),
            arrivals: Mutex::new(Vec::new()),
            arrived: Condvar::new(),
        }
    }

    pub fn add(&'static self, task: impl FnMut() -> bool + Send + 'static) {
        self.arrivals.lock().push(Box::new(task));
        self.arrived.notify_one();
        self.started.call_once(|| {
            background::start_thread(self.name, || self.run());
        });
    }

    fn run(&self) {
        let mut tasks = Vec::new();
        let mut newest = Instant::now();
        loop {
            let mut arrivals = self.arrivals.lock();
            if arrivals.is_empty() && tasks.is_empty() {
                self.arrived.wait(&mut arrivals);
            } else if arrivals.is_empty() {
                let pause = (newest.elapsed() / 16).min(Duration::from_millis(50));
                self.arrived.wait_for(&mut arrivals, pause);
            }
            if !arrivals.is_empty() {
                newest = Instant::now();
            }
            tasks.append(&mut arrivals);
            drop(arrivals);
            let Some(_busy) = Busy::begin(BRIEFLY) else {
                return std::mem::forget(tasks);
            };
            tasks.retain_mut(|task| !task());
        }
    }
}
