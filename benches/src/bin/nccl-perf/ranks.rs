//! What ranks agree on between their calls, without the GPU.

use anyhow::Result;
use nccl::Comm;

/// Returns once all ranks have called it.
pub fn meet(comm: &Comm) -> Result<()> {
    Ok(comm.exchange(&[]).map(drop)?)
}

/// The sum of all ranks' `value`.
pub fn total(comm: &Comm, value: u64) -> Result<u64> {
    let all = comm.exchange(&value.to_le_bytes())?;
    all.iter()
        .map(|bytes| Ok(u64::from_le_bytes(bytes[..].try_into()?)))
        .sum()
}

/// Does `work` while no rank does anything else. All ranks must be idle.
///
/// On a shared GPU, an allocation, a load or a copy can hold up a launch that a peer's kernel waits
/// for, and itself wait for that kernel.
pub fn apart<T>(comm: &Comm, work: impl FnOnce() -> Result<T>) -> Result<T> {
    meet(comm)?;
    let value = work()?;
    comm.wait()?;
    meet(comm)?;
    Ok(value)
}
