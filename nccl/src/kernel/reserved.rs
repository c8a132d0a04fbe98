//! What every devcomm reserves for the helpers in `nccl_rs.cuh`, beyond what its user asked for.

/// Bytes a rank in which put-values wait for the proxy: 4 contexts of 32 slots of 8 bytes.
const STAGING_BYTES_PER_RANK: usize = 1024;

/// GIN signals to add after the user's own, where GIN is on.
///
/// A barrier over GIN alternates between two signals. A world barrier is two such barriers: one
/// along the rail, and one among all ranks for when it must also settle puts.
pub(crate) fn signals(rail_barriers: u32, world_barriers: u32) -> u64 {
    2 * u64::from(rail_barriers) + 4 * u64::from(world_barriers)
}

/// The size of a resource buffer that must come **last** in the requirements' list: kernels find
/// its end through the signal shadows, which NCCL places straight after it.
///
/// It starts with the state of the world barriers' LSA stage and ends with the staging slots.
pub(crate) fn buffer_bytes(world_barriers: u32, ranks: usize, lsa_ranks: usize) -> usize {
    let barriers = world_barriers as usize * (3 + lsa_ranks) * size_of::<u32>();
    barriers.next_multiple_of(128) + ranks * STAGING_BYTES_PER_RANK
}
