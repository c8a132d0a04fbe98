//! Waiting without spinning.
//!
//! Whatever can be waited for is a [`Watched`] value. Looking at one with `watch` signs the thread
//! up to be woken by its next change, so a future needs no waker, one thread can wait for many
//! things, and an abort simply stops polling.

use parking_lot::Mutex;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};

pub type Task<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

#[derive(Default)]
pub struct Watched<T>(Mutex<(T, Vec<Thread>)>);

impl<T> Watched<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new((value, Vec::new())))
    }

    /// Uses the value, and neither wakes nor signs up anyone.
    pub fn peek<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.0.lock().0)
    }

    /// Uses the value, and has the next `update` wake this thread.
    pub fn watch<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        let (value, watchers) = &mut *self.0.lock();
        let me = thread::current();
        if watchers.iter().all(|watcher| watcher.id() != me.id()) {
            watchers.push(me);
        }
        look(value)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = self.0.lock();
        let result = change(&mut guard.0);
        let watchers = std::mem::take(&mut guard.1);
        drop(guard);
        watchers.iter().for_each(Thread::unpark);
        result
    }
}

/// NCCL's abort flag.
#[derive(Default)]
pub struct Flag(Watched<bool>);

impl Flag {
    pub fn set(&self, raised: bool) {
        self.0.update(|flag| *flag = raised);
    }

    pub fn is_raised(&self) -> bool {
        self.0.peek(|flag| *flag)
    }

    /// Runs `work`, but gives it up as soon as the flag is raised.
    pub async fn unless_raised<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| match self.0.watch(|flag| *flag) {
            true => Poll::Ready(None),
            false => work.as_mut().poll(context).map(Some),
        })
        .await
    }
}

/// Waits until `check`, which must `watch` all that it depends on, gives a value.
pub async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
}

/// Runs the tasks side by side, and gives their results in the order in which they end.
pub async fn all<T>(mut tasks: Vec<Task<'_, T>>) -> Vec<T> {
    let mut results = Vec::new();
    poll_fn(|context| {
        tasks.retain_mut(|task| {
            task.as_mut()
                .poll(context)
                .map(|result| results.push(result))
                .is_pending()
        });
        if tasks.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
    results
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park(),
        }
    }
}

/// Starts a detached thread. A panic in it ends the process, where it would else leave a hang.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    let guarded = || {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
            std::process::abort();
        }
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(guarded)
        .expect("cannot start a thread");
}
