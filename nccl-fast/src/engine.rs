//! The kernels that talk to peers: their scratch window, their grids and their launches.

use std::sync::Arc;

use nccl::cudarc::driver::{DriverError, sys};
use nccl::kernel_rt::{self as rt, Patience, RawLaunch};
use nccl::{Buffer, Comm, DevComm, Requirements, Result};
use nccl_host::{Call, CallKind};

use crate::Algorithm;
use crate::abi::{Arithmetic, Job, List, Team};
use crate::kernels::Kernels;
use crate::limits::{GROUP_BYTES, MOST_TENSORS, SCRATCH_BYTES};
use crate::work::digest;

const PACK_BYTES: u64 = 16;
/// One for each lane of a warp.
const MOST_PIECES: u64 = 32;

pub struct Engine {
    pub kernels: Arc<Kernels>,
    /// It orders the launches, which share the scratch window, and carries their failures.
    dev: DevComm,
    scratch: Buffer<u8>,
    scratch_id: u32,
    team: Team,
    blocks: usize,
    hands_over_early: bool,
}

impl Engine {
    /// All ranks call it, with equal `blocks`, and form one LSA team of 2 to `MOST_RANKS`. `room` is
    /// how many blocks this rank's share of its GPU holds, and is no less.
    #[track_caller]
    pub fn new(comm: &Comm, kernels: Arc<Kernels>, blocks: usize, room: usize) -> Result<Self> {
        let dev = comm.dev_comm(Requirements::new())?;
        let (scratch, mapping) = rt::mapped_window(comm, blocks * SCRATCH_BYTES)?;
        let team = Team {
            first: mapping.first,
            stride: mapping.stride,
            rank: comm.rank() as u32,
            size: comm.size() as u32,
            patience: Patience::new(&dev, "nccl-fast"),
        };
        Ok(Self {
            kernels,
            dev,
            scratch,
            scratch_id: mapping.id,
            team,
            blocks,
            // The next kernel must not take the room of a peer's that this one waits for.
            hands_over_early: 2 * blocks <= room,
        })
    }

    /// Queues one of the four collectives, or an all-reduce with a norm.
    ///
    /// # Safety
    ///
    /// `launch` has leased all the memory that `job` describes, and `algorithm` is one of its collective's.
    #[inline]
    pub unsafe fn collective<'l>(
        &'l self,
        launch: &mut RawLaunch<'l>,
        call: Call,
        algorithm: Algorithm,
        mut job: Job,
    ) -> Result<()> {
        let kernel = match call.kind {
            CallKind::FastAllGather | CallKind::FastAllToAll => &self.kernels.copy,
            _ => &self.kernels.sum,
        };
        (job.team, job.algorithm, job.hands_over_early) =
            (self.team, algorithm as u32, self.hands_over_early.into());
        let blocks = divide(&mut job, self.blocks as u64);
        // SAFETY: the caller's promise, and `queue` leases the scratch of up to `self.blocks`.
        self.queue(launch, call, |stream| unsafe {
            kernel.launch(stream, blocks, &job)
        })
    }

    /// Queues an all-reduce in place of each of `tensors`, which are addresses and sizes.
    ///
    /// # Safety
    ///
    /// `launch` has leased them for writing.
    pub unsafe fn list<'l>(
        &'l self,
        launch: &mut RawLaunch<'l>,
        call: Call,
        arithmetic: Arithmetic,
        tensors: &[[u64; 2]],
    ) -> Result<()> {
        self.queue(launch, call, |stream| {
            tensors.chunks(MOST_TENSORS).try_for_each(|some| {
                let mut list = List {
                    team: self.team,
                    arithmetic,
                    count: some.len() as u64,
                    tensors: [[0; 2]; MOST_TENSORS],
                };
                list.tensors[..some.len()].copy_from_slice(some);
                // SAFETY: as in `collective`.
                unsafe { self.kernels.list.launch(stream, self.blocks, &list) }
            })
        })
    }

    /// Queues an all-reduce in place of the range of a window that rank 0 has at `job.recv`.
    ///
    /// # Safety
    ///
    /// The window is this comm's, `launch` has leased this rank's range for writing, and both its
    /// ends are multiples of 16 bytes.
    pub unsafe fn bucket<'l>(
        &'l self,
        launch: &mut RawLaunch<'l>,
        call: Call,
        mut job: Job,
    ) -> Result<()> {
        job.team = self.team;
        // SAFETY: as in `collective`. A window has one size on all ranks, stays mapped on all while
        // one uses it, and may be written by peers at any time.
        self.queue(launch, call, |stream| unsafe {
            self.kernels.bucket.launch(stream, self.blocks, &job)
        })
    }

    #[inline]
    fn queue<'l>(
        &'l self,
        launch: &mut RawLaunch<'l>,
        mut call: Call,
        kernels: impl FnOnce(sys::CUstream) -> Result<(), DriverError>,
    ) -> Result<()> {
        // A read keeps it alive. The devcomm keeps its uses apart.
        launch.read("scratch", &self.scratch)?;
        call.peer = digest([self.scratch_id, call.peer].map(u64::from));
        launch.queue(&call, Some(&self.dev), kernels)
    }
}

/// Shares `job` out among at most `most` blocks, and gives their number. Each gets some of it.
#[inline]
pub fn divide(job: &mut Job, most: u64) -> usize {
    const LEAST_SPAN: u64 = 512;
    if job.norm.row_bytes == 0 {
        job.span = job
            .bytes
            .div_ceil(most)
            .next_multiple_of(8 * PACK_BYTES)
            .max(LEAST_SPAN);
        return job.bytes.div_ceil(job.span) as usize;
    }
    let row_bytes = u64::from(job.norm.row_bytes);
    let rows = job.bytes / row_bytes;
    // Without a team, blocks have no scratch through which to share a row.
    let pieces = if job.team.size == 0 {
        1
    } else {
        (most / rows).clamp(1, MOST_PIECES)
    };
    job.span = row_bytes
        .div_ceil(pieces)
        .next_multiple_of(GROUP_BYTES as u64);
    job.norm.pieces = row_bytes.div_ceil(job.span) as u32;
    if job.norm.pieces > 1 {
        return rows as usize * job.norm.pieces as usize;
    }
    job.span = rows.div_ceil(most) * row_bytes;
    job.bytes.div_ceil(job.span) as usize
}
