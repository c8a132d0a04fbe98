//! Windows, devcomms and teams, as far as they go without kernels.

use std::sync::Arc;

use anyhow::Result;
use nccl::cudarc::driver::CudaStream;
use nccl::{Access, Buffer, Comm, DType, DeviceMemory, Error, Op, Requirements, Support};
use nccl_tests::gpu::stall;

use crate::{rank_sum, refusal, sums_rightly};

crate::cases!(
    a_window_is_a_buffer,
    a_framework_brings_its_own_memory,
    unequal_windows_are_refused_everywhere,
    unequal_or_bad_requirements_are_refused_everywhere,
    requirements_are_met_or_refused_with_the_reason,
    teams_cover_the_comm,
    a_comm_without_windows_says_why,
    a_window_is_reclaimed_once_all_have_dropped_it,
);

fn a_window_is_a_buffer(comm: &Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (mut send, mut recv) = (
        comm.window::<f32>(1024 * size)?,
        comm.window::<f32>(1024 * size)?,
    );
    assert_eq!(comm.download(&recv)?, vec![0.0; 1024 * size]);
    let mine = comm.upload(&vec![rank as f32 + 1.0; 1024 * size])?;
    stall(&comm.stream(), 20);
    comm.stream().memcpy_dtod(&mine, &mut send)?;
    comm.all_reduce(&send, &mut recv, Op::Sum)?;
    assert_eq!(
        comm.download(&recv)?,
        vec![rank_sum(comm) as f32; 1024 * size]
    );

    let numbered: Vec<_> = (0..1024 * size).map(|at| (at / 1024 + 1) as f32).collect();
    comm.all_gather(&send.slice(..1024)?, &mut recv)?;
    assert_eq!(comm.download(&recv)?, numbered);
    comm.stream().memset_zeros(&mut recv)?;
    comm.all_to_all(&send.cast::<u32>()?, &mut recv.cast_mut::<u32>()?)?;
    assert_eq!(comm.download(&recv)?, numbered);
    comm.reduce_scatter(&send, &mut recv.slice_mut(..1024)?, Op::Max)?;
    assert_eq!(comm.download(&recv.slice(..1024)?)?, [size as f32; 1024]);
    comm.broadcast(&send, &mut recv, 0)?;
    assert_eq!(comm.download(&recv)?, vec![1.0; 1024 * size]);
    Ok(())
}

/// A range of memory from NCCL's allocator, as a framework would hold it.
struct Slab {
    memory: Arc<Buffer<u32>>,
    start: usize,
}

// SAFETY: the range lies in a buffer that it keeps alive and that has no work queued.
unsafe impl DeviceMemory for Slab {
    type Element = u32;

    fn dtype(&self) -> DType {
        DType::U32
    }

    fn address(&self) -> u64 {
        self.memory.address() + 4 * self.start as u64
    }

    fn len(&self) -> usize {
        1024
    }

    fn device(&self) -> usize {
        nccl::cudarc::driver::DeviceSlice::stream(&*self.memory)
            .context()
            .ordinal()
    }

    fn acquire(&self, _: &Arc<CudaStream>, _: Access) -> nccl::Result<()> {
        Ok(())
    }

    fn release(&self, _: &Arc<CudaStream>, _: Access) {}
}

fn a_framework_brings_its_own_memory(comm: &Comm) -> Result<()> {
    let memory = Arc::new(comm.upload(&[comm.rank() as u32 + 1; 8192])?);
    // SAFETY: the memory is used only through these windows.
    let window_at = |start| unsafe {
        comm.window_from(Slab {
            memory: memory.clone(),
            start,
        })
    };
    assert!(matches!(
        window_at(1),
        Err(Error::Misaligned {
            alignment: 4096,
            ..
        })
    ));
    if comm.size() > 1 {
        assert!(refusal(window_at(1024 * comm.rank().min(1))).contains("rank 0 has offset 0 of"));
    }
    let mut window = window_at(1024)?;
    assert!(refusal(window_at(1024)).contains("overlaps the window"));
    comm.all_reduce_in_place(&mut window, Op::Sum)?;
    assert_eq!(comm.download(&window)?, [rank_sum(comm); 1024]);
    drop(window);
    reclaim_until(comm, || Arc::strong_count(&memory) == 1)
}

/// Reclaims until `is_freed` holds on all ranks: memory is freed on a thread of its own.
fn reclaim_until(comm: &Comm, is_freed: impl Fn() -> bool) -> Result<()> {
    for _ in 0..2000 {
        comm.reclaim()?;
        if comm
            .exchange(&[is_freed().into()])?
            .concat()
            .iter()
            .all(|&freed| freed == 1)
        {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    panic!("the window was never reclaimed");
}

fn a_window_is_reclaimed_once_all_have_dropped_it(comm: &Comm) -> Result<()> {
    let memory = Arc::new(comm.alloc::<u32>(1024)?);
    // SAFETY: the memory is used only through this window.
    let window = unsafe {
        comm.window_from(Slab {
            memory: memory.clone(),
            start: 0,
        })
    }?;
    let kept = (comm.rank() == 0).then_some(window);
    comm.reclaim()?;
    std::thread::sleep(std::time::Duration::from_millis(20));
    comm.reclaim()?;
    assert_eq!(
        Arc::strong_count(&memory),
        2,
        "rank 0 may still write to it"
    );
    comm.exchange(&[])?;
    drop(kept);
    reclaim_until(comm, || Arc::strong_count(&memory) == 1)
}

fn unequal_windows_are_refused_everywhere(comm: &Comm) -> Result<()> {
    assert!(refusal(comm.window::<f32>(0)).contains("at least 1 element"));
    assert!(matches!(
        comm.window::<f32>(usize::MAX),
        Err(Error::Overflow { .. })
    ));
    if comm.size() > 1 {
        let expected = "window: the window's length and type must be equal on all ranks, but rank 0 has 100 of f32 and rank 1 has 101 of f32";
        assert_eq!(refusal(comm.window::<f32>(100 + comm.rank())), expected);
    }
    sums_rightly(comm)
}

fn unequal_or_bad_requirements_are_refused_everywhere(comm: &Comm) -> Result<()> {
    let new = Requirements::new;
    assert!(
        refusal(comm.dev_comm(new().gin_signals(u32::MAX)))
            .contains("`gin_signals` must be at most 65536")
    );
    assert!(refusal(comm.dev_comm(new().resource_buffer(8, 3))).contains("power of two"));
    assert!(
        refusal(comm.dev_comm(new().low_latency(1 << 20, 1 << 20, 8))).contains("use a window")
    );
    if comm.size() > 1 {
        let expected = "dev_comm: `lsa_barriers` must be equal on all ranks, but rank 0 has 1 and rank 1 has 2";
        assert_eq!(
            refusal(comm.dev_comm(new().lsa_barriers(1 + comm.rank() as u32))),
            expected
        );
    }
    sums_rightly(comm)
}

fn requirements_are_met_or_refused_with_the_reason(comm: &Comm) -> Result<()> {
    let capabilities = comm.capabilities()?;
    assert!(
        comm.exchange(format!("{capabilities:?}").as_bytes())?
            .windows(2)
            .all(|pair| pair[0] == pair[1])
    );
    let met_or_refused = |support: &Support, requirements: Requirements| match (
        support,
        comm.dev_comm(requirements),
    ) {
        (Support::Available, made) => made.map(Some),
        (Support::Missing(why), made) => {
            assert!(refusal(made).contains(why));
            Ok(None)
        }
    };
    let lsa = comm.lsa_team()?;
    if let Some(dev) = met_or_refused(&capabilities.multimem, Requirements::new().multimem())? {
        dev.multimem(lsa)?;
    }
    if let Some(dev) = met_or_refused(
        &capabilities.gin,
        Requirements::new()
            .barriers(2)
            .gin_signals(3)
            .gin_counters(1)
            .gin_contexts(2),
    )? {
        assert!(dev.gin_contexts() >= 2);
    }
    // NCCL 2.28 wants GIN of any devcomm that spans nodes.
    let needs_gin = lsa.size() < comm.size()
        && nccl::version()? < nccl::Version::new(2, 29, 0)
        && capabilities.lsa.is_available();
    let plain = Requirements::new()
        .lsa_barriers(4)
        .resource_buffer(100, 16)
        .resource_buffer(1, 4096)
        .low_latency(2, 8, 4);
    for _ in 0..3 {
        if let Some(dev) = met_or_refused(
            if needs_gin {
                &capabilities.gin
            } else {
                &capabilities.lsa
            },
            plain.clone(),
        )? {
            assert!(dev.resource(1).is_ok() && dev.low_latency(0).is_ok());
            assert!(refusal(dev.resource(2)).contains("must be below 2"));
            assert!(refusal(dev.multimem(lsa)).contains("did not ask for multimem"));
        }
    }
    if comm.rank() == 0 {
        println!("{capabilities:?}");
    }
    // A refusal must not have spoilt the comm for windows.
    comm.window::<u8>(1)?;
    sums_rightly(comm)
}

fn teams_cover_the_comm(comm: &Comm) -> Result<()> {
    let (world, lsa, rail) = (comm.world_team()?, comm.lsa_team()?, comm.rail_team()?);
    assert_eq!((world.rank(), world.size()), (comm.rank(), comm.size()));
    assert_eq!(
        (
            world.inner_factor(lsa.size())?,
            world.outer_factor(lsa.size())?
        ),
        (lsa, rail)
    );
    for rank in 0..rail.size() {
        assert_eq!(comm.world_rank(rail, rank)?, rank * lsa.size() + lsa.rank());
    }
    for rank in 0..comm.size() {
        assert_eq!(comm.lsa_rank(world, rank).ok(), lsa.rank_of(world, rank));
    }
    assert!(matches!(
        comm.world_rank(lsa, lsa.size()),
        Err(Error::Rank { .. })
    ));
    assert!(refusal(world.inner_factor(0)).contains("must divide"));
    Ok(())
}

/// Where NCCL has no symmetric memory it still reports success, with a handle that is no window.
fn a_comm_without_windows_says_why(comm: &Comm) -> Result<()> {
    let (window, capabilities) = (comm.window::<u8>(1), comm.capabilities()?);
    match &capabilities.lsa {
        Support::Available => drop(window?),
        Support::Missing(why) => {
            // Windows need no layout of the device API's.
            match why.contains("the device API is supported for") {
                true => drop(window?),
                false => assert!(refusal(window).contains(why)),
            }
            assert!(refusal(comm.dev_comm(Requirements::new())).contains(why));
            println!("{capabilities:?}");
        }
    }
    sums_rightly(comm)
}
