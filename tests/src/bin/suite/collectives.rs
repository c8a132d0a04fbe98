//! Every collective against the model, on every kind of memory.

use anyhow::Result;
use nccl::{AsDType, Comm, DType, Dynamic, Op, Target};
use nccl_tests::numbers::element;
use nccl_tests::pool::Tensor;

use crate::model::{KINDS, Kind, OPS, Plan};

crate::cases!(
    seeded_collectives_match_the_model,
    every_type_and_op_reduces_rightly,
    every_type_works_at_compile_time,
    scaled_sums_reach_the_last_element,
    a_scalar_on_the_device_is_read_late,
    a_barrier_waits_for_the_last_rank,
);

/// Elements on both sides of a buffer that nothing may write.
const GUARD: usize = 3;
const GUARD_BYTE: u8 = 0x5a;

fn call<B: Target<Element = Dynamic>>(
    comm: &Comm,
    plan: &Plan,
    send: &B,
    recv: &mut B,
) -> nccl::Result<()> {
    let (rank, root) = (comm.rank(), plan.root);
    let (op, counts) = (plan.op(rank), plan.counts(rank));
    match (plan.kind, plan.in_place) {
        (Kind::AllReduce, false) => comm.all_reduce(send, recv, op),
        (Kind::AllReduce, true) => comm.all_reduce_in_place(recv, op),
        (Kind::Broadcast, false) => comm.broadcast(send, recv, root),
        (Kind::Broadcast, true) => comm.broadcast_in_place(recv, root),
        (Kind::Reduce, false) => comm.reduce(send, recv, op, root),
        (Kind::Reduce, true) => comm.reduce_in_place(recv, op, root),
        (Kind::AllGather, false) => comm.all_gather(send, recv),
        (Kind::AllGather, true) => comm.all_gather_in_place(recv),
        (Kind::ReduceScatter, false) => comm.reduce_scatter(send, recv, op),
        (Kind::ReduceScatter, true) => comm.reduce_scatter_in_place(recv, op),
        (Kind::Gather, false) => comm.gather(send, recv, root),
        (Kind::Gather, true) => comm.gather_in_place(recv, root),
        (Kind::Scatter, false) => comm.scatter(send, recv, root),
        (Kind::Scatter, true) => comm.scatter_in_place(recv, root),
        (Kind::AllGatherUneven, false) => comm.all_gather_uneven(send, recv, &counts),
        (Kind::AllGatherUneven, true) => comm.all_gather_uneven_in_place(recv, &counts),
        (Kind::ReduceScatterUneven, false) => comm.reduce_scatter_uneven(send, recv, &counts, op),
        (Kind::ReduceScatterUneven, true) => comm.reduce_scatter_uneven_in_place(recv, &counts, op),
        (Kind::AllToAll, _) => comm.all_to_all(send, recv),
        (Kind::AllToAllUneven, _) => {
            let received: Vec<_> = (0..comm.size())
                .map(|sender| plan.counts(sender)[rank])
                .collect();
            comm.all_to_all_uneven(send, &counts, recv, &received)
        }
    }
}

/// What the receive buffer holds at first, and which of its bytes are output.
fn receive_buffer(plan: &Plan, rank: usize) -> (Vec<u8>, std::ops::Range<usize>) {
    let (input, output) = (plan.input(rank), 0..plan.output_bytes(rank));
    match plan.kind {
        _ if !plan.in_place => (vec![0xee; output.end], output),
        Kind::AllGather | Kind::Gather | Kind::AllGatherUneven => {
            let mut whole = vec![0xee; plan.part(rank, plan.ranks - 1).end];
            whole[plan.part(rank, rank)].copy_from_slice(&input);
            (whole, output)
        }
        Kind::ReduceScatter | Kind::Scatter | Kind::ReduceScatterUneven => {
            (input, plan.part(rank, rank))
        }
        _ => (input, output),
    }
}

fn run(comm: &Comm, plan: &Plan) -> Result<()> {
    let (rank, dtype, stream) = (comm.rank(), plan.dtype, comm.stream());
    let guard = vec![GUARD_BYTE; GUARD * dtype.size()];
    let (recv, output) = receive_buffer(plan, rank);
    let [send, before] =
        [plan.input(rank), recv].map(|bytes| [&guard[..], &bytes, &guard].concat());
    let inner = |bytes: &[u8]| guard.len()..bytes.len() - guard.len();

    let after = match plan.seed % 3 {
        0 => {
            let (mut from, mut to) = (stream.clone_htod(&send)?, stream.clone_htod(&before)?);
            let (mut from_view, mut to_view) =
                (from.slice_mut(inner(&send)), to.slice_mut(inner(&before)));
            call(
                comm,
                plan,
                &AsDType::new_mut(&mut from_view, dtype)?,
                &mut AsDType::new_mut(&mut to_view, dtype)?,
            )?;
            comm.download(&to)?
        }
        1 => {
            let (mut from, mut to) = (comm.upload(&send)?, comm.upload(&before)?);
            let (mut from_view, mut to_view) =
                (from.slice_mut(inner(&send))?, to.slice_mut(inner(&before))?);
            call(
                comm,
                plan,
                &AsDType::new_mut(&mut from_view, dtype)?,
                &mut AsDType::new_mut(&mut to_view, dtype)?,
            )?;
            comm.download(&to)?
        }
        _ => {
            let [from, mut to] = [&send, &before].map(|bytes| {
                Tensor::new(&stream, dtype, bytes).narrow(GUARD, inner(bytes).len() / dtype.size())
            });
            call(comm, plan, &from, &mut to)?;
            comm.wait()?;
            to.block_bytes()
        }
    };

    let output = guard.len() + output.start..guard.len() + output.end;
    plan.check(rank, &after[output.clone()]);
    let is_untouched = after[..output.start] == before[..output.start]
        && after[output.end..] == before[output.end..];
    assert!(
        is_untouched,
        "rank {rank} had bytes written outside its output by {plan:?}"
    );
    Ok(())
}

fn seeded_collectives_match_the_model(comm: &Comm) -> Result<()> {
    let mut seed = comm.size() as u64 * 1000;
    for kind in KINDS {
        let has_in_place_form = !matches!(kind, Kind::AllToAll | Kind::AllToAllUneven);
        // Three seeds in a row reach the three kinds of memory.
        for in_place in [false, false, false, true, true, true] {
            seed += 1;
            run(
                comm,
                &Plan::draw(seed, kind, in_place && has_in_place_form, comm.size()),
            )?;
        }
    }
    Ok(())
}

fn every_type_and_op_reduces_rightly(comm: &Comm) -> Result<()> {
    let (rank, ranks, stream) = (comm.rank(), comm.size(), comm.stream());
    let pairs = DType::ALL
        .iter()
        .flat_map(|&dtype| OPS.map(|op| (dtype, op)));
    let plan = |(seed, (dtype, op))| {
        Plan {
            seed,
            kind: Kind::AllReduce,
            in_place: true,
            dtype,
            op,
            count: 333,
            root: 0,
            ranks,
        }
        .supported()
    };
    let plans: Vec<_> = (0..).zip(pairs).map(plan).collect();
    let mut tensors: Vec<_> = plans
        .iter()
        .map(|plan| Tensor::new(&stream, plan.dtype, &plan.input(rank)))
        .collect();
    nccl::group(|g| {
        plans
            .iter()
            .zip(&mut tensors)
            .try_for_each(|(plan, tensor)| g.on(comm).all_reduce_in_place(tensor, plan.op(rank)))
    })?;
    comm.wait()?;
    plans
        .iter()
        .zip(&tensors)
        .for_each(|(plan, tensor)| plan.check(rank, &tensor.block_bytes()));
    Ok(())
}

fn every_type_works_at_compile_time(comm: &Comm) -> Result<()> {
    macro_rules! greatest_rank {
        ($element:ty) => {
            let mut values = comm
                .stream()
                .clone_htod(&[element::<$element>(comm.rank() as f64); 5])?;
            comm.all_reduce_in_place(&mut values, Op::Max)?;
            assert_eq!(
                comm.download(&values)?,
                [element::<$element>((comm.size() - 1) as f64); 5]
            );
        };
    }
    nccl_tests::for_each_element!(greatest_rank);
    Ok(())
}

/// On one rank, NCCL 2.28 leaves out the last element of these.
fn scaled_sums_reach_the_last_element(comm: &Comm) -> Result<()> {
    for count in [4097, 2_097_153] {
        let ones = comm.upload(&vec![1.0_f32; count])?;
        for (op, expected) in [
            (Op::Avg, 1.0),
            (Op::pre_mul_sum(3.0_f32), 3.0 * comm.size() as f32),
        ] {
            let mut result = comm.alloc::<f32>(count)?;
            comm.all_reduce(&ones, &mut result, op)?;
            let wrong = comm
                .download(&result)?
                .iter()
                .position(|value| (value - expected).abs() > 1e-6);
            assert_eq!(wrong, None, "{op:?} of {count} elements");
        }
    }
    Ok(())
}

fn a_scalar_on_the_device_is_read_late(comm: &Comm) -> Result<()> {
    let side = comm.context().new_stream()?;
    let (factor, mut scalar) = (
        comm.upload(&[comm.rank() as f32 + 1.0])?,
        comm.alloc::<f32>(1)?,
    );
    let mut values = comm.upload(&[2.0_f32; 4097])?;
    nccl_tests::gpu::stall(&side, 50);
    side.memcpy_dtod(&factor, &mut scalar)?;
    comm.all_reduce_in_place(&mut values, Op::pre_mul_sum_on_device(&scalar))?;
    drop(scalar);
    assert_eq!(
        comm.download(&values)?,
        [2.0 * crate::rank_sum(comm) as f32; 4097]
    );
    Ok(())
}

fn a_barrier_waits_for_the_last_rank(comm: &Comm) -> Result<()> {
    let now = || {
        std::time::SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap()
            .as_nanos()
    };
    if comm.rank() + 1 == comm.size() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let arrived = now();
    comm.barrier()?;
    let left = now();
    for arrival in comm.exchange(&arrived.to_le_bytes())? {
        assert!(u128::from_le_bytes(arrival.try_into().unwrap()) <= left);
    }
    Ok(())
}
