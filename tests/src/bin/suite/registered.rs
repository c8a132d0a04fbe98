//! Calls on memory that peers write into: they do not wait for the peers, and stay right.

use anyhow::Result;
use nccl::{Buffer, Comm, OnStream, Op};

use crate::{neighbours, rank_sum, twin};

crate::cases![
    registered_calls_wait_for_no_peer,
    a_loop_is_right_before_and_after_it_goes_direct,
    the_call_that_goes_direct_waits_for_no_peer,
    one_end_of_many_transfers_may_group_them,
    calls_on_a_window_wait_for_no_peer,
    calls_with_only_one_exposed_side_are_right,
];

/// Large enough for NCCL to use a registration.
const LEN: usize = 1 << 19;

/// Rank 0 makes `calls` while the others wait for it on another comm, so they must not block.
fn ahead_of_the_others(
    comm: &Comm,
    aside: &Comm,
    mut calls: impl FnMut() -> Result<()>,
) -> Result<()> {
    if comm.rank() == 0 {
        calls()?;
        aside.exchange(&[])?;
    } else {
        aside.exchange(&[])?;
        calls()?;
    }
    Ok(comm.wait()?)
}

fn registered(comm: &Comm) -> Result<[Buffer<u32>; 3]> {
    let mut pool = comm.upload(&vec![comm.rank() as u32 + 1; 3 * LEN])?;
    pool.register(comm)?;
    comm.exchange(&[])?;
    Ok(pool
        .split(&[LEN; 3])?
        .try_into()
        .expect("it has three parts"))
}

fn step(comm: &Comm, [mine, sum, passed]: &mut [Buffer<u32>; 3], len: usize) -> Result<()> {
    let (next, previous) = neighbours(comm);
    let (mine, mut passed) = (mine.slice(..len)?, passed.slice_mut(..len)?);
    comm.all_reduce(&mine, &mut sum.slice_mut(..len)?, Op::Sum)?;
    Ok(comm.send_recv(&mine, next, &mut passed, previous)?)
}

fn registered_calls_wait_for_no_peer(aside: &Comm) -> Result<()> {
    let comm = twin(aside)?;
    let mut buffers = registered(&comm)?;
    let mut calls = || (0..4).try_for_each(|less| step(&comm, &mut buffers, LEN - less));
    // NCCL itself blocks while it connects.
    calls()?;
    comm.wait()?;
    ahead_of_the_others(&comm, aside, calls)
}

fn a_loop_is_right_before_and_after_it_goes_direct(aside: &Comm) -> Result<()> {
    let comm = twin(aside)?;
    let mut buffers = registered(&comm)?;
    for (calls, len) in [(1, LEN), (130, LEN), (2, LEN), (1, LEN - 5), (1, LEN)] {
        for output in &mut buffers[1..] {
            comm.stream().memset_zeros(output)?;
        }
        let mut steps = || (0..calls).try_for_each(|_| step(&comm, &mut buffers, len));
        match calls {
            2 => ahead_of_the_others(&comm, aside, steps)?,
            _ => steps()?,
        }
        let expected = [rank_sum(&comm), neighbours(&comm).1 as u32 + 1];
        for (output, expected) in buffers[1..].iter().zip(expected) {
            let values = comm.download(output)?;
            assert!(values[..len].iter().all(|&value| value == expected));
            assert!(values[len..].iter().all(|&value| value == 0));
        }
        comm.exchange(&[])?;
    }
    Ok(())
}

fn the_call_that_goes_direct_waits_for_no_peer(aside: &Comm) -> Result<()> {
    let comm = twin(aside)?;
    let [mine, mut sum, _] = registered(&comm)?;
    comm.all_reduce(&mine, &mut sum, Op::Sum)?;
    comm.wait()?;
    let calls = || Ok((0..140).try_for_each(|_| comm.all_reduce(&mine, &mut sum, Op::Sum))?);
    ahead_of_the_others(&comm, aside, calls)?;
    assert!(
        comm.download(&sum)?
            .iter()
            .all(|&value| value == rank_sum(&comm))
    );
    Ok(())
}

/// The group holds the calls that choose the size, and the first that goes direct.
fn one_end_of_many_transfers_may_group_them(aside: &Comm) -> Result<()> {
    const PAGES: usize = 140;
    const PAGE: usize = 16 << 10;
    for grouper in 0..2 {
        let comm = twin(aside)?;
        let mut pool = comm.upload(&vec![comm.rank() as u32 + 1; PAGES * PAGE])?;
        pool.register(&comm)?;
        let mut pages = pool.split(&[PAGE; PAGES])?;
        aside.exchange(&[])?;
        match (comm.rank(), comm.rank() == grouper) {
            _ if comm.size() == 1 => continue,
            (0, true) => {
                nccl::group(|g| pages.iter().try_for_each(|page| g.on(&comm).send(page, 1)))?
            }
            (1, true) => nccl::group(|g| {
                pages
                    .iter_mut()
                    .try_for_each(|page| g.on(&comm).recv(page, 0))
            })?,
            (0, false) => pages
                .iter()
                .try_for_each(|page| comm.send(page, 1).and_then(|()| comm.wait()))?,
            (1, false) => pages
                .iter_mut()
                .try_for_each(|page| comm.recv(page, 0).and_then(|()| comm.wait()))?,
            _ => {}
        }
        comm.wait()?;
        aside.exchange(&[])?;
        for page in pages.iter().filter(|_| comm.rank() == 1) {
            assert_eq!(comm.download(page)?, [1; PAGE]);
        }
        aside.exchange(&[])?;
    }
    Ok(())
}

fn calls_on_a_window_wait_for_no_peer(aside: &Comm) -> Result<()> {
    let comm = twin(aside)?;
    let mut window = comm.window::<u32>(LEN)?;
    let mut call = |len| Ok(comm.all_reduce_in_place(&mut window.slice_mut(..len)?, Op::Max)?);
    call(LEN)?;
    comm.wait()?;
    ahead_of_the_others(&comm, aside, || call(LEN - 64))
}

/// NCCL would take the direct path at only one end of a connection.
fn calls_with_only_one_exposed_side_are_right(comm: &Comm) -> Result<()> {
    let mut registered = comm.alloc(LEN * comm.size())?;
    registered.register(comm)?;
    receives_from_plain_memory(comm, registered, false)?;
    receives_from_plain_memory(comm, comm.window(LEN * comm.size())?, true)
}

fn receives_from_plain_memory<K>(
    comm: &Comm,
    mut exposed: Buffer<u32, K>,
    is_window: bool,
) -> Result<()> {
    let plain = comm.upload(&vec![comm.rank() as u32 + 1; exposed.len()])?;
    let (counts, (next, previous)) = (vec![LEN; comm.size()], neighbours(comm));
    let call = |which, on: OnStream<'_>, exposed: &mut Buffer<u32, K>| match which {
        0 => on.all_to_all(&plain, exposed),
        1 => on.all_to_all_uneven(&plain, &counts, exposed, &counts),
        2 => on.all_gather_uneven(&plain.slice(..LEN)?, exposed, &counts),
        _ => nccl::group(|g| {
            g.on(on).send(&plain, next)?;
            g.on(on).recv(exposed, previous)
        }),
    };
    for which in 0..3 + usize::from(is_window) {
        for is_captured in [false, true] {
            comm.stream().memset_zeros(&mut exposed)?;
            comm.exchange(&[])?;
            let record = |on: OnStream<'_>, _: &mut ()| call(which, on, &mut exposed);
            let mut graph = is_captured.then(|| comm.capture((), record)).transpose()?;
            match &mut graph {
                Some(graph) => graph.replay()?,
                None => call(which, comm.into(), &mut exposed)?,
            }
            let sender = |index| if which == 3 { previous } else { index / LEN };
            let mut values = comm.download(&exposed)?.into_iter().enumerate();
            assert!(
                values.all(|(index, value)| value == sender(index) as u32 + 1),
                "call {which}"
            );
            comm.exchange(&[])?;
        }
    }
    Ok(())
}
