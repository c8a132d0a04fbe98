//! A rank's presence in one job: the engine, its connections and the thread that serves them.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use mio::{Events, Poll, Token, Waker, net::TcpListener};
use parking_lot::{Condvar, Mutex};

use crate::{
    Cause, Error,
    clock::{self, LONGEST_GAP, Stopwatch},
    engine::{Chore, Engine, FLOOD_LIMIT, Letter},
    net::{Event, FineTimer, Identity, Lobby, Mesh},
    rendezvous::{Deadline, Directory},
    wire,
};

/// Peers act on a failure [`FLOOD_LIMIT`] after sending it, so anyone who has read their sockets
/// more recently than that knows of it.
const FRESH: Duration = FLOOD_LIMIT.saturating_sub(Duration::from_millis(50));
/// How long a node that ends waits to get its last messages out, and then for its peers to close.
const FLUSH: Duration = Duration::from_millis(500);
const GOODBYE: Duration = Duration::from_millis(100);
/// How long a flight record may hold up a rank that leaves.
const TRACE: Duration = Duration::from_secs(2);
const EVENTS: usize = 256;

thread_local! {
    /// The node that this thread serves. Unlike `thread::current`, it can be read during exit.
    static SERVING: Cell<*const Node> = const { Cell::new(std::ptr::null()) };
}

struct State {
    engine: Engine,
    mesh: Mesh,
    job_rank: usize,
    clock: Instant,
    /// When the I/O thread will next wake by itself.
    alarm: Instant,
    ended: bool,
}

pub(crate) struct Node {
    state: Mutex<State>,
    changed: Condvar,
    waker: Waker,
    born: Instant,
    /// Nanoseconds after `born`: all that had arrived by then has been handled.
    served: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl State {
    fn read_clock(&mut self) {
        let now = Instant::now();
        self.engine.cx.now += (now - self.clock).min(LONGEST_GAP);
        self.clock = now;
    }

    /// Runs the engine and posts its letters until nothing more follows from them.
    fn settle(&mut self) -> Vec<Chore> {
        loop {
            self.mesh
                .events
                .drain(..)
                .for_each(|event| self.engine.handle(event));
            self.engine.advance();
            for Letter { to, message, dial } in self.engine.cx.outbox.drain(..) {
                let frame = wire::encode(&message);
                for rank in to {
                    if rank != self.job_rank && (dial || self.mesh.knows(rank)) {
                        self.mesh.send(rank, frame.clone());
                    } else if rank == self.job_rank && dial {
                        self.mesh
                            .events
                            .push(Event::Received(rank, message.clone()));
                    }
                }
            }
            if self.mesh.events.is_empty() {
                return std::mem::take(&mut self.engine.cx.chores);
            }
        }
    }
}

impl Node {
    /// Starts a node, which lives until the comms that `open` and later calls give it are closed.
    pub fn start<R>(
        me: Identity,
        listener: TcpListener,
        directory: Arc<Directory>,
        open: impl FnOnce(&Arc<Self>) -> R,
    ) -> Result<R, Error> {
        let start = || -> io::Result<R> {
            let poll = Poll::new()?;
            let [wake, timer] = Lobby::SPARE;
            let timer = FineTimer::new(poll.registry(), timer)?;
            let mesh = Mesh::new(Lobby::new(me, listener, poll.registry())?, directory);
            let (engine, born) = (Engine::default(), Instant::now());
            let state = State {
                engine,
                mesh,
                job_rank: me.rank,
                clock: born,
                alarm: born,
                ended: false,
            };
            let node = Arc::new(Self {
                state: Mutex::new(state),
                changed: Condvar::new(),
                waker: Waker::new(poll.registry(), wake)?,
                born,
                served: AtomicU64::new(0),
                thread: Mutex::new(None),
            });
            let opened = open(&node);
            let builder = thread::Builder::new().name("nccl-host".into());
            let served = node.clone();
            *node.thread.lock() = Some(builder.spawn(move || served.run(poll, &timer))?);
            crate::exit::watch(&node);
            Ok(opened)
        };
        start().map_err(Error::io("start the host channel"))
    }

    /// Calls the engine and sends what it has to say, from this thread.
    pub fn with<R>(&self, call: impl FnOnce(&mut Engine) -> R) -> R {
        let mut state = self.state.lock();
        state.read_clock();
        let result = call(&mut state.engine);
        let chores = state.settle();
        let patience = state.engine.patience().min(state.mesh.patience());
        if state.engine.is_empty() || state.clock + 2 * patience < state.alarm {
            state.alarm = state.clock;
            self.wake();
        }
        drop(state);
        self.finish(chores);
        result
    }

    fn finish(&self, chores: Vec<Chore>) {
        self.changed.notify_all();
        for chore in chores {
            // The panic hook has reported it, and the other comms still need this thread.
            let _ = catch_unwind(AssertUnwindSafe(chore));
        }
    }

    fn wake(&self) {
        // On failure the thread still wakes at its next tick.
        let _ = self.waker.wake();
    }

    fn is_own_thread(&self) -> bool {
        std::ptr::eq(SERVING.get(), self)
    }

    /// Blocks until `ready` gives something, which the engine's own deadlines must ensure.
    /// Gives `None` if the node has ended, or if waiting would block its own thread.
    pub fn wait<R>(&self, mut ready: impl FnMut(&mut Engine) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock();
        loop {
            match ready(&mut state.engine) {
                None if !state.ended && !self.is_own_thread() => self.changed.wait(&mut state),
                result => return result,
            }
        }
    }

    pub fn wait_at_most(&self, limit: Duration, ready: impl Fn(&Engine) -> bool) {
        let watch = Stopwatch::start();
        let mut state = self.state.lock();
        while let Some(left) = limit.checked_sub(watch.elapsed())
            && !ready(&state.engine)
            && !self.is_own_thread()
        {
            self.changed.wait_for(&mut state, left.min(LONGEST_GAP / 2));
        }
    }

    /// Whether the sockets have been read so lately that no peer can have acted on a failure that
    /// this rank does not know.
    pub fn is_fresh(&self) -> bool {
        let served = Duration::from_nanos(self.served.load(Ordering::Acquire));
        let fresh = self.born.elapsed().saturating_sub(served) < FRESH;
        if !fresh {
            self.wake();
        }
        fresh
    }

    /// Waits for the flight records, and for the thread if no comm is left.
    pub fn await_end(&self) {
        let deadline = Deadline::after(2 * FLUSH);
        let mut state = self.state.lock();
        let is_ending = state.engine.is_empty() && !self.is_own_thread();
        while let Some(left) = deadline.left().filter(|_| is_ending && !state.ended) {
            self.changed.wait_for(&mut state, left);
        }
        let thread = (is_ending && state.ended).then(|| self.thread.lock().take());
        drop(state);
        if let Some(thread) = thread.flatten() {
            // It has caught its own panics.
            let _ = thread.join();
        }
        self.await_trace();
    }

    pub fn await_trace(&self) {
        let writers = Arc::downgrade(&self.state.lock().engine.cx.writers);
        let deadline = Deadline::after(TRACE);
        while writers.strong_count() > 1 && deadline.left().is_some() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn run(&self, mut poll: Poll, timer: &FineTimer) {
        SERVING.set(self);
        let mut events = Events::with_capacity(EVENTS);
        let mut serve_until = |done: &dyn Fn(&State) -> bool, limit: Duration| {
            let deadline = Deadline::after(limit);
            while let Some(left) = deadline.left() {
                let mut state = self.state.lock();
                if done(&state) {
                    break;
                }
                let patience = state.engine.patience().min(state.mesh.patience()).min(left);
                state.alarm = Instant::now() + patience;
                drop(state);
                timer.arm(patience);
                self.serve(&mut poll, &mut events, patience)?;
            }
            io::Result::Ok(())
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            serve_until(&|state| state.engine.is_empty(), Duration::MAX)?;
            serve_until(&|state| state.mesh.is_flushed(), FLUSH)?;
            self.state.lock().mesh.say_bye();
            serve_until(&|state| state.mesh.connections() == 0, GOODBYE)
        }));
        let problem = match outcome {
            Ok(outcome) => outcome.err().map(|error| format!("cannot poll: {error}")),
            Err(_) => Some("panicked".into()),
        };
        let mut state = self.state.lock();
        state.mesh.close();
        if let Some(problem) = problem {
            state.engine.fail_all(&Cause::Library(format!(
                "the host channel's thread {problem}"
            )));
        }
        state.ended = true;
        let chores = std::mem::take(&mut state.engine.cx.chores);
        drop(state);
        self.finish(chores);
    }

    fn serve(&self, poll: &mut Poll, events: &mut Events, patience: Duration) -> io::Result<()> {
        clock::running_time();
        let began = self.born.elapsed();
        match poll.poll(events, Some(patience)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            outcome => outcome?,
        }
        let ready: Vec<Token> = events.iter().map(|event| event.token()).collect();
        let mut state = self.state.lock();
        state.read_clock();
        state.mesh.serve(&ready);
        let chores = state.settle();
        drop(state);
        if ready.len() < EVENTS {
            self.served
                .store(began.as_nanos() as u64, Ordering::Release);
        }
        self.finish(chores);
        Ok(())
    }
}
