//! Memory outlives the work queued on it, and its uses are ordered across streams.
//!
//! The last rank is late for each collective here, so that the others' kernels are still waiting
//! when their buffers are dropped or reused.

use std::sync::Arc;

use anyhow::Result;
use nccl::cudarc::driver::{CudaContext, CudaStream};
use nccl::{Access, Comm, DType, OnStream, Op};
use nccl_tests::gpu::stall;
use nccl_tests::pool::Tensor;

use crate::{neighbours, rank_sum, refusal, sums_rightly};

crate::cases!(
    a_slice_is_dropped_after_a_read_on_another_stream,
    a_slice_of_another_context_is_ordered,
    default_streams_are_ordered,
    a_buffer_is_dropped_or_overwritten_under_its_work,
    a_buffer_wanders_between_streams,
    parts_are_tracked_apart,
    a_forgotten_argument_loses_no_work,
    halves_of_a_slice_are_written_on_two_streams,
    a_buffer_lets_go_of_streams_that_read_it,
    a_fresh_buffer_waits_only_for_its_zeroing,
    a_gather_writes_only_the_roots_window,
    a_framework_learns_when_a_stream_is_done,
    registered_buffers_work_and_keep_the_comm,
);

const LEN: usize = 50_000;

fn mine(comm: &Comm) -> Vec<u32> {
    vec![comm.rank() as u32 + 1; LEN]
}

/// Waits on the host for all ranks. A thread in one of cudarc's copies to or from the host holds up
/// the other threads on its GPU, so none may be in one that waits for work that they have yet to queue.
fn meet(comm: &Comm) {
    comm.exchange(&[]).unwrap();
}

/// `comm` on `stream`, which is held up on the last rank.
fn late<'a>(comm: &'a Comm, stream: &'a Arc<CudaStream>) -> OnStream<'a> {
    meet(comm);
    if comm.rank() + 1 == comm.size() {
        stall(stream, 150);
    }
    comm.on(stream)
}

/// Takes whatever memory has just been freed on `stream`, and fills it with junk.
fn trample(stream: &Arc<CudaStream>) -> Result<()> {
    let junk: Result<Vec<_>, _> = (0..4)
        .map(|_| stream.clone_htod(&vec![0xdead_u32; LEN]))
        .collect();
    Ok(junk.map(drop)?)
}

#[track_caller]
fn assert_summed(comm: &Comm, values: Vec<u32>) {
    assert_eq!(
        values.iter().position(|&value| value != rank_sum(comm)),
        None
    );
}

fn a_slice_is_dropped_after_a_read_on_another_stream(comm: &Comm) -> Result<()> {
    sums_rightly(comm)?;
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let (send, mut sum) = (home.clone_htod(&mine(comm))?, home.alloc_zeros::<u32>(LEN)?);
    late(comm, &side).all_reduce(&send, &mut sum, Op::Sum)?;
    // This read takes over the one event that cudarc has for reads.
    let _copy = home.clone_dtod(&send)?;
    drop(send);
    meet(comm);
    trample(&home)?;
    assert_summed(comm, home.clone_dtoh(&sum)?);
    Ok(())
}

/// Threads that share a GPU also share its default streams, and the driver makes one wait for
/// another's kernel there. So each of those gets a comm of its own.
fn apart_from_sharers(comm: &Comm) -> Result<Comm> {
    let homes = comm.exchange(format!("{} {}", std::process::id(), comm.device()).as_bytes())?;
    let is_shared = homes
        .iter()
        .enumerate()
        .any(|(rank, home)| homes[..rank].contains(home));
    let apart = comm
        .split(Some(if is_shared { comm.rank() } else { 0 }), 0)?
        .unwrap();
    sums_rightly(&apart)?;
    Ok(apart)
}

fn a_slice_of_another_context_is_ordered(comm: &Comm) -> Result<()> {
    let comm = &apart_from_sharers(comm)?;
    let foreign = CudaContext::new(comm.device())?.default_stream();
    let source = foreign.clone_htod(&mine(comm))?;
    let mut sum = foreign.alloc_zeros::<u32>(LEN)?;
    stall(&foreign, 30);
    let send = foreign.clone_dtod(&source)?;
    late(comm, &comm.stream()).all_reduce(&send, &mut sum, Op::Sum)?;
    drop(send);
    trample(&foreign)?;
    assert_summed(comm, foreign.clone_dtoh(&sum)?);
    Ok(())
}

fn default_streams_are_ordered(comm: &Comm) -> Result<()> {
    let comm = &apart_from_sharers(comm)?;
    let per_thread = comm.context().per_thread_stream();
    let mut values = comm.upload(&mine(comm))?;
    std::thread::scope(|scope| {
        scope
            .spawn(|| late(comm, &per_thread).all_reduce_in_place(&mut values, Op::Sum))
            .join()
            .unwrap()
    })?;
    // The same handle is another stream on this thread.
    assert_summed(comm, per_thread.clone_dtoh(&values)?);

    let legacy = comm.context().default_stream();
    stall(&legacy, 30);
    legacy.memset_zeros(&mut values)?;
    comm.all_reduce_in_place(&mut values, Op::Max)?;
    assert!(comm.download(&values)?.iter().all(|&value| value == 0));
    Ok(())
}

fn a_buffer_is_dropped_or_overwritten_under_its_work(comm: &Comm) -> Result<()> {
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let (dropped, mut overwritten) = (comm.upload(&mine(comm))?, comm.upload(&mine(comm))?);
    let (mut first, mut second) = (comm.alloc::<u32>(LEN)?, comm.alloc::<u32>(LEN)?);
    late(comm, &side).all_reduce(&dropped, &mut first, Op::Sum)?;
    comm.on(&side)
        .all_reduce(&overwritten, &mut second, Op::Sum)?;
    drop((dropped, side));
    home.memset_zeros(&mut overwritten)?;
    meet(comm);
    assert_summed(comm, home.clone_dtoh(&first)?);
    assert_summed(comm, home.clone_dtoh(&second)?);
    Ok(())
}

/// Runs are long enough for a buffer to settle on a stream, and then to leave it.
fn a_buffer_wanders_between_streams(comm: &Comm) -> Result<()> {
    let streams = [
        comm.stream(),
        comm.context().new_stream()?,
        comm.context().new_stream()?,
    ];
    let numbers = comm.upload(&(0..200).collect::<Vec<u32>>())?;
    let (mut wanderer, mut copies) = (
        comm.alloc::<u32>(1)?,
        comm.alloc::<u32>(200)?.split(&[1; 200])?,
    );
    let mut random = fastrand::Rng::with_seed(5);
    let (mut stream, mut held, mut expected) = (&streams[0], 0, Vec::new());
    for (step, copy) in copies.iter_mut().enumerate() {
        if step % 50 < 25 && random.bool() {
            stall(stream, 2);
            // What follows on the old stream is late, and the new one must wait for it.
            stream.memcpy_dtod(&wanderer, copy)?;
            stream = &streams[random.usize(..3)];
        } else {
            drop(wanderer.arg(stream)?);
            stream.memcpy_dtod(&wanderer, copy)?;
        }
        expected.push(held);
        if random.bool() {
            held = step as u32;
            stream.memcpy_dtod(&numbers.slice(step..=step)?, &mut wanderer)?;
        }
    }
    let seen: Result<Vec<_>, _> = copies
        .iter()
        .map(|copy| streams[0].clone_dtoh(copy))
        .collect();
    assert_eq!(seen?.concat(), expected);
    Ok(())
}

fn parts_are_tracked_apart(comm: &Comm) -> Result<()> {
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let other = crate::twin(comm)?;
    let mut parts = comm
        .upload(&[mine(comm), mine(comm)].concat())?
        .split(&[LEN; 2])?;
    // Connects, so that the call below does not block the host.
    other.all_reduce_in_place(&mut comm.alloc::<u32>(LEN)?, Op::Sum)?;
    other.wait()?;
    meet(comm);
    let (mut free, mut busy) = (parts.remove(1), parts.remove(0));
    // The other ranks work on one part while their collective on the other waits for rank 0.
    if comm.rank() > 0 {
        other.on(&side).all_reduce_in_place(&mut busy, Op::Sum)?;
    }
    home.memset_zeros(&mut free)?;
    assert_eq!(home.clone_dtoh(&free)?, vec![0; LEN]);
    drop(free);
    comm.exchange(&[])?;
    if comm.rank() == 0 {
        other.on(&side).all_reduce_in_place(&mut busy, Op::Sum)?;
    }
    assert_summed(comm, comm.download(&busy)?);
    Ok(())
}

fn a_framework_learns_when_a_stream_is_done(comm: &Comm) -> Result<()> {
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let (send, mut recv) = (
        Tensor::new(&home, DType::U8, &[1; 64]),
        Tensor::new(&home, DType::U8, &[0; 64]),
    );
    stall(&side, 300);
    comm.on(&side).all_reduce(&send, &mut recv, Op::Sum)?;
    assert_eq!(
        (send.releases(), recv.releases()),
        (vec![(Access::Read, false)], vec![(Access::Write, false)])
    );
    comm.wait()?;
    assert_eq!(recv.block_bytes(), [comm.size() as u8; 64]);
    assert_eq!(send.releases(), [(Access::Read, true)]);
    Ok(())
}

fn registered_buffers_work_and_keep_the_comm(comm: &Comm) -> Result<()> {
    let other = crate::twin(comm)?;
    let mut pool = other.upload(&[mine(comm), mine(comm), mine(comm)].concat())?;
    pool.register(&other)?;
    let mut parts = pool.split(&[LEN; 3])?;
    assert!(refusal(parts[0].register(comm)).contains("register it first"));
    let [send, sum, passed] = &mut parts[..] else {
        unreachable!()
    };
    let (next, previous) = neighbours(comm);
    nccl::group(|g| {
        g.on(&other)
            .send(send, next)
            .and(g.on(&other).recv(passed, previous))
    })?;
    late(&other, &other.stream()).all_reduce(send, sum, Op::Sum)?;
    drop(other);
    assert_summed(comm, comm.download(sum)?);
    assert_eq!(comm.download(passed)?, vec![previous as u32 + 1; LEN]);
    Ok(())
}

fn a_forgotten_argument_loses_no_work(comm: &Comm) -> Result<()> {
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let mut values = comm.upload(&mine(comm))?;
    late(comm, &home).all_reduce_in_place(&mut values, Op::Sum)?;
    std::mem::forget(values.arg_mut(&side)?);
    let third = home.context().new_stream()?;
    meet(comm);
    assert_summed(comm, third.clone_dtoh(&values)?);
    Ok(())
}

fn halves_of_a_slice_are_written_on_two_streams(comm: &Comm) -> Result<()> {
    let (other, side) = (crate::twin(comm)?, comm.context().new_stream()?);
    let mut whole = comm
        .stream()
        .clone_htod(&[mine(comm), mine(comm)].concat())?;
    let (mut front, mut back) = whole.split_at_mut(LEN);
    nccl::group(|g| {
        g.on(late(&other, &side))
            .all_reduce_in_place(&mut front, Op::Sum)?;
        g.on(comm).all_reduce_in_place(&mut back, Op::Sum)
    })?;
    meet(comm);
    assert_summed(comm, comm.stream().clone_dtoh(&whole)?);
    Ok(())
}

fn a_buffer_lets_go_of_streams_that_read_it(comm: &Comm) -> Result<()> {
    let weights = comm.alloc::<u32>(1)?;
    for _ in 0..20 {
        let stream = comm.context().new_stream()?;
        drop(weights.arg(&stream)?);
        assert_eq!(Arc::strong_count(&stream), 1);
    }
    Ok(())
}

fn a_fresh_buffer_waits_only_for_its_zeroing(comm: &Comm) -> Result<()> {
    let (home, side) = (comm.stream(), comm.context().new_stream()?);
    let fresh = comm.alloc::<u32>(1)?;
    home.synchronize()?;
    comm.exchange(&[])?;
    stall(&home, 400);
    let stalled = home.record_event(None)?;
    assert_eq!(side.clone_dtoh(&fresh)?, [0]);
    assert!(!stalled.is_complete());
    Ok(())
}

fn a_gather_writes_only_the_roots_window(comm: &Comm) -> Result<()> {
    let mut gathered = comm.window::<u32>(comm.size())?;
    comm.gather(&comm.upload(&[comm.rank() as u32])?, &mut gathered, 0)?;
    let expected = (0..comm.size() as u32).map(|rank| if comm.rank() == 0 { rank } else { 0 });
    assert!(comm.download(&gathered)?.into_iter().eq(expected));
    Ok(())
}
