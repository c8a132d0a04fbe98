//! Timing each algorithm, and NCCL, on this machine.
//!
//! It is the GPU's time that is compared: on the host a call of ours is one launch, and one of NCCL's
//! is that and more. NCCL is never captured, which would slow the comm's later calls.

use std::panic::Location;
use std::time::{Duration, Instant};

use crate::shape::Shape;
use nccl::cudarc::driver::CudaEvent;
use nccl::cudarc::driver::sys::CUevent_flags;
use nccl::half::bf16;
use nccl::kernel_rt::{self as rt, RawLaunch};
use nccl::{Buffer, OnStream, Op, Result};

use crate::choices::{Collective, LARGEST, SIZES, Table, Timings, size_at};
use crate::setup::meet;
use crate::work::local_call;
use crate::{Algorithm, Fast, FastOn, NEW};

const CALLS: u32 = 8;
const CALLS_IN_A_GRAPH: u32 = 24;
const TRIALS: usize = 3;
const LONGEST_PAUSE: Duration = Duration::from_millis(2);
/// An algorithm for small sizes is given up once it has fallen this far behind.
const HOPELESS: f32 = 2.0;

type Pair = [Buffer<bf16>; 2];

pub fn measure(fast: &Fast) -> Result<Box<Table>> {
    let (comm, len) = (fast.comm(), LARGEST / size_of::<bf16>());
    let event = || {
        comm.context()
            .new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
    };
    let clock = Clock {
        fast,
        start: event()?,
        end: event()?,
    };
    let window = || rt::mapped_window(comm, len).map(|(window, _)| window);
    let mut memories: [Pair; 2] = [[comm.alloc(len)?, comm.alloc(len)?], [window()?, window()?]];
    meet(comm)?;

    let mut table = Box::new([[Timings::NONE; SIZES]; Collective::ALL.len()]);
    for (collective, row) in Collective::ALL.into_iter().zip(table.iter_mut()) {
        let mut contenders: Vec<_> = collective.algorithms().collect();
        for (index, timings) in row.iter_mut().enumerate() {
            let case = |algorithm| Case {
                fast,
                collective,
                algorithm,
                bytes: size_at(index),
            };
            for &algorithm in &contenders {
                timings.ours[algorithm as usize] =
                    clock.in_a_graph(case(Some(algorithm)), &mut memories[0])?;
            }
            timings.queued = clock.queued(case(Some(timings.best().0)), &mut memories[0])?;
            for (nccl, pair) in timings.nccl.iter_mut().zip(&mut memories) {
                *nccl = clock.queued(case(None), pair)?;
            }
            // Each algorithm scales worse than those after it.
            while timings.ours[contenders[0] as usize] > HOPELESS * timings.best().1 {
                contenders.remove(0);
            }
        }
    }
    drop(memories);
    comm.reclaim()?;
    meet(comm).map(|()| table)
}

/// A call whose larger buffer has about `bytes`, with `algorithm` or else with NCCL.
#[derive(Clone, Copy)]
struct Case<'a> {
    fast: &'a Fast,
    collective: Collective,
    algorithm: Option<Algorithm>,
    bytes: usize,
}

impl Case<'_> {
    fn call(self, place: OnStream<'_>, [send, recv]: &mut Pair) -> Result<()> {
        let Self {
            fast,
            collective,
            algorithm,
            bytes,
        } = self;
        let (sent, received) = collective.parts(fast.comm().size());
        let count = bytes / size_of::<bf16>() / sent.max(received) / 8 * 8;
        let (send, mut recv) = (
            send.slice(..count * sent)?,
            recv.slice_mut(..count * received)?,
        );
        if algorithm.is_some() {
            let (on, op) = (
                FastOn {
                    forced: algorithm,
                    ..fast.on(place)
                },
                collective.sums().then_some(Op::Sum),
            );
            return on.attempt(collective, Some(&send), &mut recv, op).map(drop);
        }
        match collective {
            Collective::AllReduce => place.all_reduce(&send, &mut recv, Op::Sum),
            Collective::AllGather => place.all_gather(&send, &mut recv),
            Collective::ReduceScatter => place.reduce_scatter(&send, &mut recv, Op::Sum),
            Collective::AllToAll => place.all_to_all(&send, &mut recv),
        }
    }
}

struct Clock<'a> {
    fast: &'a Fast,
    start: CudaEvent,
    end: CudaEvent,
}

impl Clock<'_> {
    fn in_a_graph(&self, case: Case<'_>, pair: &mut Pair) -> Result<f32> {
        let comm = self.fast.comm();
        let mut graph = comm.capture(pair, |on, pair| {
            (0..CALLS_IN_A_GRAPH).try_for_each(|_| case.call(on, pair))
        })?;
        let time = self.time(1, || graph.replay())?;
        Ok(time / CALLS_IN_A_GRAPH as f32)
    }

    fn queued(&self, case: Case<'_>, pair: &mut Pair) -> Result<f32> {
        meet(self.fast.comm())?;
        self.time(CALLS, || case.call(self.fast.comm().into(), pair))
    }

    /// The microseconds of `call` on the slowest rank, in that rank's best trial. All ranks get the same.
    fn time(&self, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f32> {
        let (comm, stream) = (self.fast.comm(), self.fast.comm().stream());
        let (mut best, mut queueing) = (f32::INFINITY, Duration::ZERO);
        // The first trial has no pause: it warms up, and shows how long the others' must be.
        for _ in 0..TRIALS {
            let began = Instant::now();
            self.pause((2 * queueing).min(LONGEST_PAUSE))?;
            // This one brings the ranks into step.
            call()?;
            self.start.record(&stream)?;
            (0..calls).try_for_each(|_| call())?;
            self.end.record(&stream)?;
            queueing = began.elapsed();
            comm.wait()?;
            best = best.min(self.start.elapsed_ms(&self.end)? * 1e3 / calls as f32);
        }
        let all = comm.exchange(&best.to_le_bytes())?;
        let times = all.iter().filter_map(|bytes| bytes.first_chunk());
        Ok(times
            .map(|&bytes| f32::from_le_bytes(bytes))
            .fold(0.0, f32::max))
    }

    fn pause(&self, length: Duration) -> Result<()> {
        let engine = self
            .fast
            .0
            .engine
            .as_ref()
            .expect("only an engine is timed");
        RawLaunch::with(NEW, self.fast.comm().into(), |launch| {
            // SAFETY: it touches no memory.
            unsafe {
                launch.queue(&local_call(Location::caller()), None, |stream| {
                    engine.kernels.pause.launch(
                        stream,
                        Shape::for_elements(1),
                        &(length.as_nanos() as u64),
                    )
                })
            }
        })
    }
}
