//! GIN on a GPU.

use anyhow::Result;
use nccl::{Comm, Element, Requirements, Window};
use nccl_tests::kernels::{bare, gin};

use crate::{Case, named, previous};

pub const CASES: &[Case] = named![
    values_arrive_through_a_full_queue,
    counters_free_the_source_for_every_group,
    rail_and_world_barriers_settle_puts,
    a_later_kernel_flushes_and_recycled_signals_start_at_zero,
    a_kernel_for_nccl_alone_needs_no_rewrite,
];

fn numbered(rank: usize, len: usize) -> Vec<u32> {
    (1..=len)
        .map(|index| (1000 * rank + index) as u32)
        .collect()
}

fn window_of<T: Element>(comm: &Comm, values: &[T]) -> Result<Window<T>> {
    let mut window = comm.window(values.len())?;
    comm.stream().memcpy_htod(values, &mut window)?;
    Ok(window)
}

fn values_arrive_through_a_full_queue(comm: &Comm) -> Result<()> {
    // More blocks than contexts, so that some share a queue.
    const GRID: (u32, u32) = (5, 320);
    macro_rules! check {
        ($kernel:ident, $convert:expr) => {
            let values = |rank| {
                numbered(rank, (GRID.0 * GRID.1) as usize)
                    .into_iter()
                    .map($convert)
                    .collect::<Vec<_>>()
            };
            let send = comm.upload(&values(comm.rank()))?;
            // One more, which must stay zero.
            let mut recv = comm.window(send.len() + 1)?;
            let dev = comm.dev_comm(Requirements::new().barriers(GRID.0).gin_signals(GRID.0))?;
            gin::$kernel::load(&dev)?.launch(GRID, &send, &mut recv)?;
            assert_eq!(
                comm.download(&recv)?,
                [values(previous(comm)), vec![Default::default()]].concat()
            );
        };
    }
    check!(ValuesUint8T, |number| number as u8);
    check!(ValuesFloat, |number| number as f32 / 7.0);
    check!(ValuesDouble, |number| f64::from(number) / 7.0);
    Ok(())
}

fn counters_free_the_source_for_every_group(comm: &Comm) -> Result<()> {
    let (mut send, mut recv) = (window_of(comm, &numbered(comm.rank(), 6))?, comm.window(6)?);
    let mut counts = comm.upload(&[u64::MAX; 4])?;
    let dev = comm.dev_comm(
        Requirements::new()
            .barriers(1)
            .gin_signals(1)
            .gin_counters(1)
            .gin_contexts(2),
    )?;
    gin::Counted::load(&dev)?.launch((1, 128), &mut send, &mut recv, &mut counts)?;
    assert_eq!(comm.download(&recv)?, numbered(previous(comm), 6));
    assert_eq!(comm.download(&send)?, [0; 6]);
    assert_eq!(comm.download(&counts)?, [6, 6, 0, 0]);
    Ok(())
}

fn rail_and_world_barriers_settle_puts(comm: &Comm) -> Result<()> {
    const BLOCKS: u32 = 3;
    const ROUNDS: u32 = 9;
    let kernel = gin::Fenced::load(&comm.dev_comm(Requirements::new().barriers(BLOCKS).gin())?)?;
    // Only where each rank is a node of its own is the rail the whole world.
    let rail = (comm.lsa_team()?.size() == 1).then_some(gin::Meeting::RAIL);
    for meeting in rail
        .into_iter()
        .chain([gin::Meeting::WORLD, gin::Meeting::WORLD])
    {
        let (mut inbox, mut stale) = (comm.window(BLOCKS as usize * comm.size())?, comm.alloc(1)?);
        kernel.launch((BLOCKS, 64), meeting, ROUNDS, &mut inbox, &mut stale)?;
        assert_eq!(comm.download(&stale)?, [0]);
        assert_eq!(comm.download(&inbox)?, vec![ROUNDS; inbox.len()]);
    }
    Ok(())
}

fn a_later_kernel_flushes_and_recycled_signals_start_at_zero(comm: &Comm) -> Result<()> {
    let send = window_of(comm, &numbered(comm.rank(), 1000))?;
    for _ in 0..3 {
        let (mut recv, mut counts) = (comm.window(1000)?, comm.upload(&[u64::MAX; 2])?);
        let dev = comm.dev_comm(
            Requirements::new()
                .barriers(1)
                .gin_signals(1)
                .gin_counters(1),
        )?;
        let (peek, start, finish) = (
            gin::Peek::load(&dev)?,
            gin::Start::load(&dev)?,
            gin::Finish::load(&dev)?,
        );
        peek.launch((1, 1), &mut counts)?;
        assert_eq!(comm.download(&counts)?, [0, 0]);
        // SAFETY: `finish` flushes the put, and takes the same windows.
        unsafe { start.launch((1, 64), &send, &mut recv) }?;
        finish.launch((1, 64), &send, &mut recv)?;
        peek.launch((1, 1), &mut counts)?;
        assert_eq!(comm.download(&counts)?, [1, 1]);
        assert_eq!(comm.download(&recv)?, numbered(previous(comm), 1000));
    }
    Ok(())
}

fn a_kernel_for_nccl_alone_needs_no_rewrite(comm: &Comm) -> Result<()> {
    let source = window_of(comm, &[0.0, 1.5, comm.rank() as f64])?;
    let (mut recv, bias) = (comm.window::<f64>(3)?, comm.stream().clone_htod(&[0.25])?);
    let kernel =
        bare::Unchanged::load(&comm.dev_comm(Requirements::new().barriers(1).gin_signals(1))?)?;
    let tuning = bare::Tuning {
        tag: 3,
        weights: [0.0, 0.5],
        negate: true,
        ..Default::default()
    };
    // SAFETY: it reads one bias and two elements of the source, and writes one more than that.
    unsafe { kernel.launch((1, 64), tuning, 2, &mut recv, &bias, &source.slice(1..)?) }?;
    assert_eq!(comm.download(&recv)?, [-3.75, 1.5, previous(comm) as f64]);
    Ok(())
}
