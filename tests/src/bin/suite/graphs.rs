//! Capturing and replaying.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{Buffer, Capture, Comm, Op};
use nccl_tests::gpu::stall;

use crate::{neighbours, rank_sum, refusal, sums_rightly, twin};

crate::cases![
    replays_see_new_input,
    groups_registered_buffers_and_windows_are_captured,
    a_graph_keeps_its_comm_and_all_that_it_uses,
    replays_are_ordered_across_streams,
    two_comms_share_a_graph,
    what_cannot_be_captured_is_refused,
    a_failed_comm_destroys_its_graphs,
    a_framework_captures_by_itself,
    a_launch_that_calls_its_own_comm_panics,
];

const LEN: usize = 70_001;

/// Ranks that are threads must not allocate or copy while a peer's kernel waits for them.
fn meet(comm: &Comm) -> Result<()> {
    Ok(comm.exchange(&[]).map(drop)?)
}

fn fill<K>(comm: &Comm, buffer: &mut Buffer<u32, K>, factor: u32) -> Result<()> {
    let values = vec![(comm.rank() as u32 + 1) * factor; buffer.len()];
    comm.stream().memcpy_htod(&values, buffer)?;
    meet(comm)
}

#[track_caller]
fn assert_all<K>(comm: &Comm, buffer: &Buffer<u32, K>, expected: u32) {
    let values = comm.download(buffer).unwrap();
    assert_eq!(values.iter().find(|&&value| value != expected), None);
}

fn replays_see_new_input(comm: &Comm) -> Result<()> {
    let buffers = (comm.alloc(LEN)?, comm.alloc(LEN)?);
    let mut graph = comm.capture(buffers, |on, (input, sum)| {
        on.all_reduce(input, sum, Op::Sum)
    })?;
    assert_all(comm, &graph.buffers().1, 0);
    for factor in 1..5 {
        fill(comm, &mut graph.buffers_mut().0, factor)?;
        graph.replay()?;
        assert_all(comm, &graph.buffers().1, rank_sum(comm) * factor);
        sums_rightly(comm)?;
    }
    let (mut input, _) = graph.into_buffers();
    Ok(input.register(comm)?)
}

fn groups_registered_buffers_and_windows_are_captured(comm: &Comm) -> Result<()> {
    let (mut registered, mut window) = (comm.alloc(1 << 20)?, comm.window(1 << 20)?);
    registered.register(comm)?;
    let mut passed = comm.alloc(1 << 20)?;
    passed.register(comm)?;
    let (next, previous) = neighbours(comm);
    let buffers = (&mut registered, &mut window, &mut passed);
    let mut graph = comm.capture(buffers, |on, (registered, window, passed)| {
        nccl::group(|g| {
            g.on(on).send(*registered, next)?;
            g.on(on).recv(*passed, previous)
        })?;
        on.all_reduce_in_place(*registered, Op::Sum)?;
        on.stream_barrier()?;
        on.all_reduce_in_place(*window, Op::Max)
    })?;
    for factor in [3, 5] {
        fill(comm, graph.buffers_mut().0, factor)?;
        fill(comm, graph.buffers_mut().1, factor)?;
        graph.replay()?;
        let (registered, window, passed) = graph.buffers();
        assert_all(comm, registered, rank_sum(comm) * factor);
        assert_all(comm, window, comm.size() as u32 * factor);
        assert_all(comm, passed, (previous as u32 + 1) * factor);
    }
    Ok(())
}

fn a_graph_keeps_its_comm_and_all_that_it_uses(comm: &Comm) -> Result<()> {
    let other = twin(comm)?;
    let (mut outside, mut sum) = (other.alloc(LEN)?, comm.alloc(LEN)?);
    fill(&other, &mut outside, 2)?;
    let mut graph = other.capture(&mut sum, |on, sum| on.all_reduce(&outside, *sum, Op::Sum))?;
    assert!(refusal(outside.register(&other)).contains("a graph uses the buffer"));
    let stream = other.stream();
    drop((outside, other));
    stall(&stream, 30);
    graph.replay()?;
    drop(graph);
    assert_all(comm, &sum, rank_sum(comm) * 2);
    Ok(())
}

fn replays_are_ordered_across_streams(comm: &Comm) -> Result<()> {
    let sides = [comm.context().new_stream()?, comm.context().new_stream()?];
    let (mut input, mut copy) = (comm.alloc(LEN)?, comm.alloc(LEN)?);
    let buffers = (comm.alloc(LEN)?, comm.alloc(LEN)?);
    let mut graph = comm.capture(buffers, |on, (input, sum)| {
        on.all_reduce(input, sum, Op::Sum)
    })?;
    for factor in 1..4 {
        fill(comm, &mut input, factor)?;
        stall(&sides[0], 20);
        sides[0].memcpy_dtod(&input, &mut graph.buffers_mut().0)?;
        graph.replay_on(&sides[1])?;
        sides[0].memcpy_dtod(&graph.buffers().1, &mut copy)?;
        assert_all(comm, &copy, rank_sum(comm) * factor);
    }
    Ok(())
}

fn two_comms_share_a_graph(comm: &Comm) -> Result<()> {
    let other = twin(comm)?;
    let values = comm.alloc(LEN)?;
    let mut graph = nccl::capture([&other, comm], values, |[first, second], values| {
        first.all_reduce_in_place(values, Op::Sum)?;
        second.all_reduce_in_place(values, Op::Sum)
    })?;
    fill(comm, graph.buffers_mut(), 1)?;
    graph.replay()?;
    other.wait()?;
    assert_all(comm, graph.buffers(), rank_sum(comm) * comm.size() as u32);
    Ok(())
}

fn what_cannot_be_captured_is_refused(comm: &Comm) -> Result<()> {
    let (mut slice, mut values) = (comm.stream().alloc_zeros::<u32>(8)?, comm.alloc::<u32>(8)?);
    let mut earlier = comm.capture((), |on, ()| on.stream_barrier())?;
    let given_up = comm.capture((), |on, ()| {
        on.all_reduce_in_place(&mut values, Op::Sum)?;
        for (message, expected) in [
            (
                refusal(on.all_reduce_in_place(&mut slice, Op::Sum)),
                "cannot keep `buffer` alive",
            ),
            (
                refusal(comm.stream_barrier()),
                "must go on the capture's stream",
            ),
            (refusal(on.download(&values)), "cannot be part of a graph"),
            (refusal(on.completion()), "cannot be part of a graph"),
            (refusal(on.barrier()), "cannot be part of a graph"),
            (refusal(earlier.replay()), "cannot be part of a graph"),
            (
                refusal(comm.capture((), |_, ()| Ok(()))),
                "in a capture already",
            ),
        ] {
            assert!(message.contains(expected), "{message}");
        }
        on.wait()
    });
    assert!(refusal(given_up).contains("cannot be part of a graph"));
    earlier.replay()?;
    comm.wait()?;
    sums_rightly(comm)
}

fn a_failed_comm_destroys_its_graphs(comm: &Comm) -> Result<()> {
    let doomed = twin(comm)?;
    let values = doomed.alloc::<u32>(LEN)?;
    let mut graph = doomed.capture(values, |on, values| on.all_reduce_in_place(values, Op::Sum))?;
    graph.replay()?;
    doomed.wait()?;
    meet(comm)?;
    let recovered = doomed.recover()?.comm;
    assert!(refusal(graph.replay()).contains("revoked"));
    let mut values = graph.into_buffers();
    fill(&recovered, &mut values, 1)?;
    recovered.all_reduce_in_place(&mut values, Op::Sum)?;
    assert_all(&recovered, &values, rank_sum(comm));
    Ok(())
}

fn a_framework_captures_by_itself(comm: &Comm) -> Result<()> {
    // A context of its own, as a framework that captures must turn cudarc's events off.
    let context = nccl::cudarc::driver::CudaContext::new(comm.device())?;
    // SAFETY: its one slice stays on one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let mine = stream.clone_htod(&vec![comm.rank() as u32 + 1; LEN])?;
    let mut sum = comm.alloc(LEN)?;
    meet(comm)?;
    // SAFETY: the graph is launched through `captured`, and `mine` outlives it.
    let capture = unsafe { Capture::begin(&[comm]) }?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    comm.on(&stream).all_reduce(&mine, &mut sum, Op::Sum)?;
    comm.on(&stream).all_reduce_in_place(&mut sum, Op::Sum)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.expect("it has calls");
    let captured = capture.finish()?;
    graph.upload()?;
    stream.synchronize()?;
    meet(comm)?;
    stall(&stream, 20);
    captured.replay(&stream, || graph.launch())?;
    assert_all(comm, &sum, rank_sum(comm) * comm.size() as u32);
    drop(graph);
    Ok(())
}

fn a_launch_that_calls_its_own_comm_panics(_: &Comm) -> Result<()> {
    // Its failure would reach any relative.
    let comm = nccl_tests::gpu::in_process(1, &nccl::Config::new())?.remove(0);
    // SAFETY: no graph is made.
    let captured = unsafe { Capture::begin(&[&comm]) }?.finish()?;
    let replay = || captured.replay(&comm.stream(), || comm.wait());
    let panic = catch_unwind(AssertUnwindSafe(replay)).unwrap_err();
    let message = panic.downcast_ref::<&str>().unwrap();
    assert!(message.contains("from inside one of its own calls"));
    assert!(refusal(comm.check()).contains("`launch` panicked"));
    Ok(())
}
