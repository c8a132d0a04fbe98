//! The kernels that talk to peers: their scratch window, their grids and their launches.

use std::sync::Arc;

use nccl::cudarc::driver::{DriverError, sys};
use nccl::kernel_rt::{self as rt, Patience, RawLaunch};
use nccl::{Buffer, Comm, DevComm, Requirements, Result};
use nccl_host::{Call, CallKind};

use crate::Algorithm;
use crate::abi::{Arithmetic, Job, List, Team};
use crate::kernels::Kernels;
use crate::limits::{MOST_TENSORS, SCRATCH_BYTES};
use crate::shape::Shape;
use crate::work::digest;

pub struct Engine {
    pub kernels: Arc<Kernels>,
    /// It orders the launches, which share the scratch window, and carries their failures.
    dev: DevComm,
    scratch: Buffer<u8>,
    scratch_id: u32,
    team: Team,
    blocks: u32,
    /// The next kernel can move in early without taking the room of a peer's that this one waits for.
    has_spare_room: bool,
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
            reciprocal: (1_u64 << 32).div_ceil(comm.size() as u64) as u32,
            hands_over_early: 0,
            patience: Patience::new(&dev, "nccl-fast"),
        };
        Ok(Self {
            kernels,
            dev,
            scratch,
            scratch_id: mapping.id,
            team,
            blocks: blocks as u32,
            has_spare_room: 2 * blocks <= room,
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
        let copies = matches!(call.kind, CallKind::FastAllGather | CallKind::FastAllToAll);
        let kernel = match (algorithm.uses_lines(), copies) {
            (true, true) => &self.kernels.lines_copy,
            (true, false) => &self.kernels.lines_sum,
            (false, true) => &self.kernels.bulk_copy,
            (false, false) => &self.kernels.bulk_sum,
        };
        (job.team, job.is_two_shot) = (self.team, algorithm.is_two_shot().into());
        // That saves time in a graph, and costs time on a stream.
        job.team.hands_over_early = (self.has_spare_room && launch.is_captured()).into();
        let shape = Shape::for_collective(&mut job, algorithm, self.blocks);
        // SAFETY: the caller's promise, and `queue` leases the scratch of up to `self.blocks`.
        self.queue(launch, call, |stream| unsafe {
            kernel.launch(stream, shape, &job)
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
                unsafe {
                    self.kernels
                        .list
                        .launch(stream, self.largest_shape(), &list)
                }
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
            self.kernels
                .bucket
                .launch(stream, self.largest_shape(), &job)
        })
    }

    fn largest_shape(&self) -> Shape {
        Shape::largest(self.blocks, self.team.size)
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
        // SAFETY: this crate makes only calls of its own kinds.
        unsafe { launch.queue(&call, Some(&self.dev), kernels) }
    }
}
