//! Sizes that the host and the kernels share. The build script passes them to nvcc.

/// The most in a block of the `Lines` kernels, where each thread moves one line.
pub const LINES_THREADS: usize = 1024;
/// The most in a block of any other, where fewer threads with more loads each are faster.
pub const BULK_THREADS: usize = 512;
pub const MOST_RANKS: usize = 8;
/// In one launch, whose parameters may take 4 KiB.
pub const MOST_TENSORS: usize = 200;
/// A norm divides each row into groups.
pub const MOST_GROUPS: usize = 1024;
pub const GROUP_BYTES: usize = 512;
/// How many of them a full block keeps in registers.
pub const KEPT_GROUPS: usize = 64;
/// What a block moves between two meetings of the ranks.
pub const TILE_BYTES: usize = 256 << 10;
/// Each block's part of the scratch window.
pub const SCRATCH_BYTES: usize = 3 * TILE_BYTES + (80 << 10);
