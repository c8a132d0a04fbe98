//! A stream's queue of work, and the thread that runs it.

use super::context::Context;
use super::graph::Node;
use super::{Error, Status};
use crate::handles::{self, Handles};
use crate::wait::{self, Watched, block_on, until};
use parking_lot::Mutex;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;

const LAUNCH_QUEUE_LEN: u64 = 1024;
pub const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

pub static STREAMS: Handles<Stream> = Handles::new("stream");

/// How a stream is ordered against its context's legacy default stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub id: usize,
    pub context: &'static Context,
    pub kind: Kind,
    /// What it has captured, while it does.
    pub capture: Mutex<Option<Vec<Node>>>,
    queue: Watched<Queue>,
    finished: Watched<u64>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Work>,
    enqueued: u64,
    closed: bool,
}

struct Work {
    after: Vec<Mark>,
    run: Box<dyn FnOnce() + Send>,
}

/// A point in a stream.
#[derive(Clone)]
pub struct Mark(Arc<Stream>, u64);

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.0.finished.peek(|finished| *finished >= self.1)
    }

    pub async fn reached(&self) {
        until(|| {
            self.0
                .finished
                .watch(|finished| (*finished >= self.1).then_some(()))
        })
        .await;
    }

    pub fn wait(&self) {
        block_on(self.reached());
    }
}

struct PerThreadStream(Arc<Stream>);

impl Drop for PerThreadStream {
    fn drop(&mut self) {
        self.0.close();
    }
}

thread_local! {
    static PER_THREAD_STREAMS: RefCell<Vec<PerThreadStream>> = const { RefCell::new(Vec::new()) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub fn refuse_in_host_function() {
    require!(!IS_WORKER.get(), "a host function on a stream called CUDA");
}

impl Stream {
    pub fn new(context: &'static Context, kind: Kind) -> Arc<Self> {
        let (capture, queue, finished) = Default::default();
        let stream = Arc::new(Self {
            id: handles::fresh(),
            context,
            kind,
            capture,
            queue,
            finished,
        });
        let mut streams = context.streams.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    /// The stream behind a handle; the default streams are those of the current context.
    pub fn resolve(call: &str, handle: usize) -> Arc<Self> {
        Self::resolve_in(handle, || Context::current(call))
    }

    pub fn resolve_in(handle: usize, context: impl FnOnce() -> &'static Context) -> Arc<Self> {
        refuse_in_host_function();
        if handle > PER_THREAD {
            let stream = STREAMS.get(handle);
            stream.context.alive();
            return stream;
        }
        let context = context();
        if handle <= LEGACY {
            return context
                .legacy_stream
                .get_or_init(|| Self::new(context, Kind::Legacy))
                .clone();
        }
        PER_THREAD_STREAMS.with_borrow_mut(|streams| {
            if let Some(known) = streams
                .iter()
                .find(|stream| stream.0.context.handle == context.handle)
            {
                return known.0.clone();
            }
            let stream = Self::new(context, Kind::Blocking);
            streams.push(PerThreadStream(stream.clone()));
            stream
        })
    }

    pub fn refuse_capture(&self) -> Status {
        if self.is_capturing() {
            Err(Error::STREAM_CAPTURE_UNSUPPORTED)
        } else {
            Ok(())
        }
    }

    pub fn tail(self: &Arc<Self>) -> Mark {
        Mark(self.clone(), self.queue.peek(|queue| queue.enqueued))
    }

    /// The unfinished work on other streams that new work on this one waits for unasked.
    pub fn implicit_waits(&self) -> Vec<Mark> {
        let other = match self.kind {
            Kind::Legacy => Kind::Blocking,
            Kind::Blocking => Kind::Legacy,
            Kind::NonBlocking => return Vec::new(),
        };
        let streams = self.context.live_streams();
        let tails = streams
            .iter()
            .filter(|stream| stream.kind == other)
            .map(Stream::tail);
        tails.filter(|tail| !tail.is_reached()).collect()
    }

    pub fn enqueue(self: &Arc<Self>, run: impl FnOnce() + Send + 'static) -> Result<Mark, Error> {
        self.enqueue_after(Vec::new(), run)
    }

    /// Blocks while the launch queue is full.
    pub fn enqueue_after(
        self: &Arc<Self>,
        mut after: Vec<Mark>,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<Mark, Error> {
        self.refuse_capture()?;
        Mark(
            self.clone(),
            (self.tail().1 + 1).saturating_sub(LAUNCH_QUEUE_LEN),
        )
        .wait();
        after.extend(self.implicit_waits());
        let position = self.queue.update(|queue| {
            require!(
                !queue.closed,
                "work was put on a stream after it was destroyed"
            );
            queue.waiting.push_back(Work {
                after,
                run: Box::new(run),
            });
            queue.enqueued += 1;
            queue.enqueued
        });
        if position == 1 {
            let stream = self.clone();
            wait::spawn("sim-stream", move || stream.work());
        }
        Ok(Mark(self.clone(), position))
    }

    /// Lets the worker end once the queue is empty.
    pub fn close(&self) {
        self.queue.update(|queue| queue.closed = true);
    }

    fn work(&self) {
        IS_WORKER.set(true);
        let next = |queue: &mut Queue| match queue.waiting.pop_front() {
            None if !queue.closed => None,
            work => Some(work),
        };
        while let Some(Work { after, run }) = block_on(until(|| self.queue.watch(next))) {
            after.iter().for_each(Mark::wait);
            run();
            self.finished.update(|finished| *finished += 1);
        }
    }
}
