//! Sizes that the host and the kernels share. The build script passes them to nvcc.

/// In each block.
pub const THREADS: usize = 512;
pub const MOST_RANKS: usize = 8;
/// In one launch, whose parameters may take 4 KiB.
pub const MOST_TENSORS: usize = 200;
/// A norm divides each row into groups.
pub const MOST_GROUPS: usize = 1024;
pub const GROUP_BYTES: usize = 512;
/// What a block moves between two meetings of the ranks.
pub const TILE_BYTES: usize = 256 << 10;
/// Each block's part of the scratch window.
pub const SCRATCH_BYTES: usize = 4 * TILE_BYTES + (16 << 10);
