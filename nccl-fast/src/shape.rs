//! How a job is shared among blocks and threads. The kernels do not divide, so it is all worked out here.

use crate::Algorithm;
use crate::abi::Job;
use crate::limits::{BULK_THREADS, GROUP_BYTES, KEPT_GROUPS, LINES_THREADS, MOST_GROUPS};

const WARP: u64 = 32;
/// Blocks start at whole cache lines.
const SPAN_STEP: u64 = 128;
const LEAST_SPAN: u64 = 512;
/// For the kernels that involve no peer, and so need not all be resident.
const MOST_LOCAL_BLOCKS: u64 = 1024;

/// A launch's grid and block, in two dimensions each.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: (u32, u32),
    pub block: (u32, u32),
}

impl Shape {
    /// All of `blocks`, with full crews.
    pub fn largest(blocks: u32, ranks: u32) -> Self {
        Self {
            grid: (blocks, 1),
            block: crews(u64::MAX, ranks - 1, BULK_THREADS),
        }
    }

    /// For a kernel that loops over elements.
    pub fn for_elements(count: usize) -> Self {
        let blocks = (count.div_ceil(BULK_THREADS) as u64).min(MOST_LOCAL_BLOCKS);
        Self {
            grid: (blocks as u32, 1),
            block: crews(count as u64, 1, BULK_THREADS),
        }
    }

    /// Shares `job`, which is not empty, among at most `blocks`. Each gets some of it.
    #[inline]
    pub fn for_collective(job: &mut Job, algorithm: Algorithm, blocks: u32) -> Self {
        let (blocks, ranks) = (u64::from(blocks), job.team.size);
        let grid = match job.norm.rows {
            0 => share_bytes(job, blocks),
            // A block tells the others on its row through a lane for each.
            rows => share_rows(job, blocks, (blocks / rows).clamp(1, WARP)),
        };
        let slices = if algorithm.is_two_shot() {
            ranks.into()
        } else {
            1
        };
        let packs = job.span.min(job.bytes).div_ceil(16 * slices);
        let (wanted, most) = match algorithm.uses_lines() {
            true => (2 * packs, LINES_THREADS),
            false => (packs, BULK_THREADS),
        };
        Self {
            grid,
            block: crews(wanted, ranks - 1, most),
        }
        .batching(job, most)
    }

    /// For a norm with no team, whose blocks have no scratch through which to share a row.
    pub fn for_norm_alone(job: &mut Job) -> Self {
        let grid = share_rows(job, MOST_LOCAL_BLOCKS, 1);
        Self {
            grid,
            block: crews(job.span.div_ceil(16), 1, BULK_THREADS),
        }
        .batching(job, BULK_THREADS)
    }

    /// Has a norm take as many rows at once as this block's registers hold.
    #[inline]
    fn batching(self, job: &mut Job, most_threads: usize) -> Self {
        const _: () = assert!(KEPT_GROUPS <= MOST_GROUPS);
        if job.norm.rows > 0 {
            let groups = job.norm.row_bytes.div_ceil(GROUP_BYTES as u32);
            let kept = KEPT_GROUPS as u32 * self.block.0 * self.block.1 / most_threads as u32;
            job.norm.batch_rows = (kept / groups).max(1);
            job.norm.per_group = (1_u32 << 20).div_ceil(groups);
        }
        self
    }
}

/// A block of `count` crews that each have `wanted` threads, or as many as fit, in whole warps.
#[inline]
fn crews(wanted: u64, count: u32, most_threads: usize) -> (u32, u32) {
    let most_warps = most_threads as u64 / WARP / u64::from(count);
    ((wanted.div_ceil(WARP).min(most_warps) * WARP) as u32, count)
}

#[inline]
fn share_bytes(job: &mut Job, blocks: u64) -> (u32, u32) {
    job.band = job.bytes;
    job.span = job
        .bytes
        .div_ceil(blocks)
        .next_multiple_of(SPAN_STEP)
        .max(LEAST_SPAN);
    (job.bytes.div_ceil(job.span) as u32, 1)
}

/// Gives each block whole rows, or if `pieces` is more than 1, whole groups of one row.
#[inline]
fn share_rows(job: &mut Job, blocks: u64, pieces: u64) -> (u32, u32) {
    job.norm.band_rows = job.norm.rows.div_ceil(blocks);
    job.band = job.norm.band_rows * u64::from(job.norm.row_bytes);
    job.span = job
        .band
        .div_ceil(pieces)
        .next_multiple_of(GROUP_BYTES as u64);
    (
        job.band.div_ceil(job.span) as u32,
        job.bytes.div_ceil(job.band) as u32,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernels' soundness rests on all of this.
    #[test]
    fn blocks_cover_a_job_once_and_stay_within_their_limits() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..20_000 {
            let mut any = |most: usize| (most as f64).powf(rng.f64()).round() as u64;
            let (row_bytes, rows) = (2 * any(MOST_GROUPS * GROUP_BYTES / 2), any(100_000));
            let (blocks, algorithm) = (rng.u32(1..=64), Algorithm::ALL[rng.usize(..4)]);
            let mut job = Job {
                bytes: rows * row_bytes,
                ..Job::default()
            };
            job.team.size = rng.u32(2..=8);
            if rng.bool() {
                (job.norm.rows, job.norm.row_bytes) = (rows, row_bytes as u32);
            }
            let Shape { grid, block } = Shape::for_collective(&mut job, algorithm, blocks);
            let most = if algorithm.uses_lines() {
                LINES_THREADS
            } else {
                BULK_THREADS
            };
            assert!(grid.0 * grid.1 <= blocks && block.0 * block.1 <= most as u32);
            assert!(block.0 > 0 && block.0.is_multiple_of(32) && block.1 == job.team.size - 1);

            let mut covered = 0;
            for (y, x) in
                (0..grid.1.into()).flat_map(|y| (0..grid.0.into()).map(move |x: u64| (y, x)))
            {
                let start = y * job.band + x * job.span;
                let end = (start + job.span).min((y + 1) * job.band).min(job.bytes);
                assert!(start == covered && start < end);
                covered = end;
            }
            assert_eq!(covered, job.bytes);

            if job.norm.rows > 0 {
                assert!(grid.0 == 1 || (grid.0 <= 32 && job.norm.band_rows == 1));
                let groups = job.norm.row_bytes.div_ceil(GROUP_BYTES as u32);
                let items = groups * job.norm.batch_rows;
                assert!(items <= MOST_GROUPS as u32);
                assert!((0..items).all(|item| (item * job.norm.per_group) >> 20 == item / groups));
            }
        }
    }
}
