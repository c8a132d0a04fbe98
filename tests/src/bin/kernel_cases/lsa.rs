//! Loads and stores between ranks, and launches in general, on a GPU.

use anyhow::Result;
use nccl::{Comm, Grid, Op, Requirements};
use nccl_tests::kernels::lsa;

use crate::{Case, named};

pub const CASES: &[Case] = named![
    lsa_and_world_barriers_order_stores,
    low_latency_all_to_all_arrives,
    a_graph_holds_kernels_and_their_devcomm,
    collectives_on_windows_see_the_kernel_before,
    a_side_stream_and_much_shared_memory,
];

fn lsa_and_world_barriers_order_stores(comm: &Comm) -> Result<()> {
    const BLOCKS: u32 = 4;
    // Ranks that take turns on one GPU need milliseconds for a round.
    let rounds = if comm.lsa_team()?.size() == comm.size() {
        2000
    } else {
        5
    };
    let mut stale = comm.alloc(1)?;
    let dev = comm.dev_comm(
        Requirements::new()
            .barriers(BLOCKS)
            .resource_buffer(4 * BLOCKS as usize * comm.size(), 4),
    )?;
    let kernel = lsa::Ordered::load(&dev)?;
    for whole_world in [false, true, false] {
        kernel.launch(
            (BLOCKS, 64),
            whole_world,
            rounds,
            dev.resource(0)?,
            &mut stale,
        )?;
    }
    assert_eq!(comm.download(&stale)?, [0]);
    Ok(())
}

fn a_graph_holds_kernels_and_their_devcomm(comm: &Comm) -> Result<()> {
    let dev = comm.dev_comm(Requirements::new().barriers(1))?;
    let (meet, reverse) = (lsa::Meet::load(&dev)?, lsa::Reverse::load(&dev)?);
    let mut graph = comm.capture(comm.upload(&[1_u32, 2, 3])?, |on, values| {
        meet.launch(Grid::new(1, 32).at(on), true)?;
        reverse.launch(Grid::new(1, 32).shared_bytes(12).at(on), values)?;
        on.all_reduce_in_place(values, Op::Sum)
    })?;
    drop((meet, reverse, dev));
    comm.reclaim()?;
    (0..3).try_for_each(|_| graph.replay())?;
    let factor = comm.size().pow(3) as u32;
    assert_eq!(
        comm.download(graph.buffers())?,
        [3 * factor, 2 * factor, factor]
    );
    Ok(())
}

fn low_latency_all_to_all_arrives(comm: &Comm) -> Result<()> {
    let team = comm.lsa_team()?;
    let mut ranks = comm.alloc(team.size())?;
    let dev = comm.dev_comm(Requirements::new().low_latency(1, team.size() as u32, 8))?;
    let kernel = lsa::GatherRanks::load(&dev)?;
    for _ in 0..3 {
        comm.stream().memset_zeros(&mut ranks)?;
        kernel.launch((1, 32), team, dev.low_latency(0)?, &mut ranks)?;
        assert_eq!(
            comm.download(&ranks)?,
            Vec::from_iter((100..).take(team.size()))
        );
    }
    Ok(())
}

fn collectives_on_windows_see_the_kernel_before(comm: &Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let fill = lsa::FillLate::load(&comm.dev_comm(Requirements::new())?)?;
    for chunk in [4, 64 << 10] {
        let (mut send, mut recv) = (
            comm.window::<f32>(chunk * size)?,
            comm.window::<f32>(chunk * size)?,
        );
        for round in 0..20 {
            let value = |rank| (10 * round + rank) as f32;
            let sum: f32 = (0..size).map(value).sum();
            let by_rank = || {
                (0..size)
                    .flat_map(|rank| vec![value(rank); chunk])
                    .collect()
            };
            fill.launch((1, 256), &mut send, value(rank))?;
            let expected = match round % 5 {
                0 => comm
                    .all_reduce(&send, &mut recv, Op::Sum)
                    .map(|()| vec![sum; chunk * size]),
                1 => comm
                    .all_gather(&send.slice(..chunk)?, &mut recv)
                    .map(|()| by_rank()),
                2 => comm
                    .reduce_scatter(&send, &mut recv.slice_mut(..chunk)?, Op::Sum)
                    .map(|()| vec![sum; chunk]),
                3 => comm.all_to_all(&send, &mut recv).map(|()| by_rank()),
                _ => comm
                    .broadcast(&send, &mut recv, 0)
                    .map(|()| vec![value(0); chunk * size]),
            }?;
            assert!(
                comm.download(&recv.slice(..expected.len())?)? == expected,
                "round {round} of {chunk}"
            );
        }
    }
    Ok(())
}

fn a_side_stream_and_much_shared_memory(comm: &Comm) -> Result<()> {
    let numbers = Vec::from_iter(0..15_000);
    let (mut data, side) = (
        comm.stream().clone_htod(&numbers)?,
        comm.context().new_stream()?,
    );
    let reverse = lsa::Reverse::load(&comm.dev_comm(Requirements::new())?)?;
    let grid = Grid::new(1, 256).shared_bytes(60_000);
    for grid in [grid.on(&side), grid, grid.on(&side)] {
        reverse.launch(grid, &mut data)?;
    }
    assert!(comm.download(&data)?.iter().rev().eq(&numbers));
    Ok(())
}
