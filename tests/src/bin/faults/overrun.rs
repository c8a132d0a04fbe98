//! Jobs that fail, after a long agreement, in calls on memory that ranks write into directly.

use std::sync::Barrier;

use anyhow::{Result, ensure};
use nccl::{Buffer, Comm, Config, Op};
use nccl_tests::gpu::stall;
use nccl_tests::report::Report;

use crate::{failure_of, on_threads};

/// The calls use the first `SMALL` or `LARGE` elements, and the rest must stay as it is.
const SMALL: usize = 1 << 19;
const LARGE: usize = 4 * SMALL;
const UNTOUCHED: u32 = 0x600d;
/// Enough for the library to let NCCL use the registration.
const AGREED_CALLS: usize = 140;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Call {
    AllReduce,
    Broadcast,
    Transfer,
    Window,
    Replay,
}

/// Both ranks repeat the large call. Then rank 1 makes the small one, and goes on as before.
/// If `late`, both make the same calls, but rank 1 is aborted through them before rank 0 starts.
pub fn run(call: Call, late: bool) -> Result<()> {
    let both = Barrier::new(2);
    on_threads(2, &Config::new(), |comm| {
        if let Call::Window = call {
            return go_wrong(comm, call, late, comm.window(3 * LARGE)?, &both);
        }
        let mut memory = comm.alloc(3 * LARGE)?;
        memory.register(comm)?;
        go_wrong(comm, call, late, memory, &both)
    })
}

fn go_wrong<K>(
    comm: &Comm,
    call: Call,
    late: bool,
    memory: Buffer<u32, K>,
    both: &Barrier,
) -> Result<()> {
    // NCCL writes straight into the output of an all-reduce only if that is not in place.
    let mut parts = memory
        .split(&[LARGE, 2 * LARGE])
        .map_err(nccl::Error::from)?;
    let (mut values, mut input) = (parts.remove(1), parts.remove(0));
    // The small calls are on the second half, which nothing else of rank 1's uses.
    let ranges = [0..LARGE, LARGE..LARGE + SMALL];
    let mut graphs = Vec::new();
    for range in ranges.iter().filter(|_| matches!(call, Call::Replay)) {
        let (input, mut part) = (
            input.slice(..range.len())?,
            values.slice_mut(range.clone())?,
        );
        graphs.push(comm.capture((), |on, ()| on.all_reduce(&input, &mut part, Op::Max))?);
    }
    let stream = comm.stream();
    stream.memcpy_htod(&vec![UNTOUCHED; 2 * LARGE], &mut values)?;
    stream.memcpy_htod(&vec![1; LARGE], &mut input)?;
    both.wait();
    let mut make = |which: usize| -> Result<()> {
        let mut part = values.slice_mut(ranges[which].clone())?;
        Ok(match call {
            Call::AllReduce | Call::Window => {
                comm.all_reduce(&input.slice(..part.len())?, &mut part, Op::Max)
            }
            Call::Broadcast => comm.broadcast(&input.slice(..part.len())?, &mut part, 0),
            Call::Transfer if comm.rank() == 0 => comm.send(&input.slice(..part.len())?, 1),
            Call::Transfer => comm.recv(&mut part, 0),
            Call::Replay => graphs[which].replay(),
        }?)
    };
    let round: &[usize] = if late { &[0, 1] } else { &[0] };
    round
        .repeat(AGREED_CALLS)
        .into_iter()
        .try_for_each(&mut make)?;
    comm.wait()?;
    both.wait();

    if late && comm.rank() == 0 {
        stall(&stream, 1500);
    }
    let last = if late { [0, 0, 1] } else { [comm.rank(), 0, 0] };
    let differed = last[usize::from(late)..].iter().copied().try_for_each(make);
    if late {
        both.wait();
        comm.abort();
    }
    let error = failure_of(differed.and_then(|()| Ok(comm.wait()?)))?;
    Report::print(comm.rank(), "named", error);
    stream.synchronize()?;
    both.wait();
    let beyond = stream.clone_dtoh(&values.slice(LARGE + SMALL..)?)?;
    require_untouched(comm, &beyond)
}

/// A registered buffer of ones, and one twice as long that is `UNTOUCHED`.
fn operands(comms: &[&Comm]) -> Result<[Buffer<u32>; 2]> {
    let mut operands = [
        comms[0].upload(&vec![1; LARGE])?,
        comms[0].upload(&vec![UNTOUCHED; 2 * LARGE])?,
    ];
    for comm in comms {
        operands
            .iter_mut()
            .try_for_each(|buffer| buffer.register(comm))?;
    }
    Ok(operands)
}

fn require_untouched(comm: &Comm, values: &[u32]) -> Result<()> {
    ensure!(
        values.iter().all(|&value| value == UNTOUCHED),
        "WRONG RESULT: a stray write"
    );
    Report::print(comm.rank(), "intact", "");
    Ok(())
}

pub fn shared() -> Result<()> {
    let both = Barrier::new(2);
    on_threads(2, &Config::new().split_share(true), |parent| {
        let (child, stream) = (parent.split(Some(0), 0)?.unwrap(), parent.stream());
        let [input, mut values] = operands(&[parent, &child])?;
        both.wait();
        let mut round = || -> Result<()> {
            for (comm, range) in [(parent, 0..LARGE), (&child, LARGE..LARGE + SMALL)] {
                match comm.rank() {
                    0 => comm.on(&stream).send(&input.slice(..range.len())?, 1)?,
                    _ => comm.on(&stream).recv(&mut values.slice_mut(range)?, 0)?,
                }
            }
            Ok(())
        };
        (0..AGREED_CALLS).try_for_each(|_| round())?;
        parent.wait()?;
        both.wait();
        if parent.rank() == 0 {
            stall(&stream, 1500);
        }
        round()?;
        both.wait();
        parent.abort();
        child.abort();
        stream.synchronize()?;
        both.wait();
        require_untouched(parent, &stream.clone_dtoh(&values.slice(LARGE + SMALL..)?)?)
    })
}

pub fn late_writer(on_child: bool) -> Result<()> {
    let both = Barrier::new(2);
    on_threads(2, &Config::new(), |root| {
        let child = root.split(on_child.then_some(0), 0)?;
        let comm = child.as_ref().unwrap_or(root);
        let ([input, mut values], side) = (operands(&[comm])?, comm.context().new_stream()?);
        both.wait();
        let mut broadcast = || {
            comm.on(&side)
                .broadcast(&input, &mut values.slice_mut(..LARGE)?, 0)
        };
        (0..AGREED_CALLS).try_for_each(|_| broadcast())?;
        comm.wait()?;
        both.wait();
        if comm.rank() == 0 {
            stall(&side, 3000);
        }
        broadcast()?;
        let has_run = side.record_event(None)?;
        both.wait();
        comm.abort();
        let comm = root.recover()?.comm;
        ensure!(
            has_run.is_complete(),
            "WRONG RESULT: an old kernel has yet to run"
        );
        comm.stream()
            .memcpy_htod(&vec![UNTOUCHED; 2 * LARGE], &mut values)?;
        side.synchronize()?;
        both.wait();
        require_untouched(&comm, &comm.download(&values)?)
    })
}
