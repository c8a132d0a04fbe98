//! What a launcher refuses before anything runs, on a GPU or on the simulator.

use anyhow::Result;
use nccl::{Comm, Grid, Requirements, Version};
use nccl_tests::gpu::capturing;
use nccl_tests::kernels::{bare, for_2_28, for_2_32, gin, lsa};

use crate::{Case, fails_with, named};

pub const CASES: &[Case] = named![
    a_kernel_for_another_nccl_names_both_versions,
    grids_must_fit_the_barriers_and_the_gpu,
    arguments_must_belong_to_the_devcomm,
];

fn a_kernel_for_another_nccl_names_both_versions(comm: &Comm) -> Result<()> {
    let (dev, loaded) = (comm.dev_comm(Requirements::new())?, nccl::version()?);
    let (older, newer) = (
        for_2_28::Nothing::load(&dev).map(drop),
        for_2_32::Nothing::load(&dev).map(drop),
    );
    let (fits, other, built) = if loaded < Version::new(2, 29, 0) {
        (older, newer, "2.32.7")
    } else {
        (newer, older, "2.28.7")
    };
    fits?;
    fails_with(
        other,
        &format!("kernels/one_layout.cu was built for NCCL {built}, but NCCL {loaded} is loaded"),
    );
    if dev.gin_contexts() == 0 {
        fails_with(
            bare::Unchanged::load(&dev),
            "uses GIN, which the devcomm's requirements did not turn on",
        );
    }
    Ok(())
}

fn grids_must_fit_the_barriers_and_the_gpu(comm: &Comm) -> Result<()> {
    let (mut inbox, mut stale) = (comm.window(1)?, comm.alloc(1)?);
    let dev = comm.dev_comm(
        Requirements::new()
            .lsa_barriers(10_000)
            .rail_barriers(3)
            .world_barriers(2),
    )?;
    let (meet, fenced) = (lsa::Meet::load(&dev)?, gin::Fenced::load(&dev)?);
    let mut launch =
        |blocks| fenced.launch((blocks, 32), gin::Meeting::WORLD, 0, &mut inbox, &mut stale);
    fails_with(
        launch(4),
        "a grid of 4 blocks is too large: each block takes a rail barrier, and the devcomm's `rail_barriers` is 3",
    );
    fails_with(launch(3), "`world_barriers` is 2");
    fails_with(meet.launch((10_001, 32), false), "`lsa_barriers` is 10000");

    let resident = meet.resident_blocks(1024, 0)?;
    fails_with(
        meet.launch((resident + 1, 1024), false),
        &format!("resident at once is {resident}"),
    );
    fails_with(meet.launch((0, 32), false), "but has 0");
    let square = nccl::cudarc::driver::LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (32, 2, 1),
        shared_mem_bytes: 0,
    };
    fails_with(meet.launch(square, false), "but a block is (32, 2, 1)");
    fails_with(
        meet.launch((1, 0), false),
        "from 1 to 1024 threads, but has 0",
    );
    fails_with(meet.launch((1, 1025), false), "but has 1025");
    fails_with(
        meet.launch(Grid::new(1, 32).shared_bytes(u32::MAX), false),
        "dynamic shared memory",
    );
    let side = comm.context().new_stream()?;
    fails_with(
        capturing(&side, || meet.launch(Grid::new(1, 32).on(&side), false)),
        "being captured",
    );
    // In one process, a peer's capture would spoil this rank's next calls.
    comm.exchange(&[])?;
    Ok(comm.wait()?)
}

fn arguments_must_belong_to_the_devcomm(comm: &Comm) -> Result<()> {
    let requirements = Requirements::new()
        .barriers(1)
        .resource_buffer(64, 4)
        .low_latency(1, 8, 8);
    let (dev, other) = (
        comm.dev_comm(requirements.clone())?,
        comm.dev_comm(requirements)?,
    );
    let (mut stale, mut ranks) = (comm.alloc(1)?, comm.alloc(8)?);
    fails_with(
        lsa::Ordered::load(&dev)?.launch((1, 32), false, 0, other.resource(0)?, &mut stale),
        "`inbox` belongs to another devcomm",
    );
    let gather = lsa::GatherRanks::load(&dev)?;
    fails_with(
        gather.launch((2, 32), comm.lsa_team()?, dev.low_latency(0)?, &mut ranks),
        "room for 1 blocks, but the grid has 2",
    );

    let twin = comm.split(Some(0), 0)?.expect("it has a color");
    let launched =
        gin::Blunder::load(&dev)?.launch((1, 32), gin::Mistake::REQUESTED, &mut twin.window(1)?);
    fails_with(launched, "blunder: `data` lies in a window of another comm");
    Ok(comm.wait()?)
}
