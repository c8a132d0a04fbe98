//! Making and dropping without end. It measures the whole GPU, so it must have that to itself.

use std::time::Duration;

use anyhow::Result;
use nccl::{Comm, Requirements};
use nccl_tests::gpu::used_memory;
use nccl_tests::kernels::lsa;

/// A leak of one allocation in a hundred rounds is more than this.
const SLACK: usize = 16 << 20;

pub fn a_thousand_rounds_leave_memory_flat(comm: &Comm) -> Result<()> {
    let signals = comm.capabilities()?.gin.is_available().into();
    let used_after = |rounds: usize| -> Result<usize> {
        for round in 0..rounds {
            let _window = comm.window::<f32>(1 + round % 7 * 300_000)?;
            let requirements = Requirements::new()
                .barriers(1 + round as u32 % 3)
                .gin_signals(signals);
            lsa::Meet::load(&comm.dev_comm(requirements)?)?;
        }
        // Memory is freed on a thread of its own.
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(100));
            comm.reclaim()?;
        }
        let used = used_memory(comm.context());
        comm.exchange(&[])?;
        Ok(used)
    };
    let (before, after) = (used_after(21)?, used_after(1000)?);
    println!(
        "{} MiB in use before, and {} MiB after",
        before >> 20,
        after >> 20
    );
    assert!(after <= before + SLACK);
    Ok(())
}
