//! The baseline: calls straight to NCCL's C functions, and graphs straight from the driver.

use std::ffi::{CStr, c_int};

use anyhow::{Context, Result, bail};
use nccl::Comm;
use nccl::cudarc::driver::CudaStream;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::sys::{
    Library, NCCL_WIN_COLL_SYMMETRIC, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t,
    ncclUniqueId,
};

use super::bench::keep;
use crate::case::{Case, Collective, ROOT};
use crate::check::{Region, Regions};
use crate::ranks::apart;
use crate::run::{Launch, Run};

/// It is never destroyed, but ends with the job's process.
pub struct RawComm<'a> {
    nccl: &'static Library,
    handle: ncclComm_t,
    beside: &'a Comm,
}

#[inline]
fn check(nccl: &Library, code: ncclResult_t) -> Result<()> {
    if code == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL returns a static string for every code.
    let meaning = unsafe { CStr::from_ptr(nccl.ncclGetErrorString(code)) };
    bail!("raw NCCL: {}", meaning.to_string_lossy())
}

/// A new id from rank 0, on all ranks of `comm`.
pub fn shared_id(comm: &Comm) -> Result<ncclUniqueId> {
    let (nccl, mut id) = (nccl::sys::load()?, ncclUniqueId::default());
    if comm.rank() == 0 {
        // SAFETY: NCCL writes the id before it returns.
        check(nccl, unsafe { nccl.ncclGetUniqueId(&mut id) })?;
    }
    let all = comm.exchange(&id.internal.map(|byte| byte.to_ne_bytes()[0]))?;
    id.internal = std::array::from_fn(|at| std::ffi::c_char::from_ne_bytes([all[0][at]]));
    Ok(id)
}

impl<'a> RawComm<'a> {
    /// A comm with the ranks and GPUs of `comm`. All its ranks call this together.
    pub fn beside(comm: &'a Comm) -> Result<Self> {
        let (nccl, mut handle) = (nccl::sys::load()?, std::ptr::null_mut());
        let (size, rank, id) = (comm.size() as c_int, comm.rank() as c_int, shared_id(comm)?);
        comm.context().bind_to_thread()?;
        // SAFETY: NCCL writes the handle before it returns.
        check(nccl, unsafe {
            nccl.ncclCommInitRank(&mut handle, size, id, rank)
        })?;
        Ok(Self {
            nccl,
            handle,
            beside: comm,
        })
    }

    /// Makes `region` a window for NCCL's symmetric kernels. All ranks call this together.
    ///
    /// # Safety
    ///
    /// It starts an allocation of `ncclMemAlloc`'s, which outlives this comm.
    pub unsafe fn register(&self, region: Region) -> Result<()> {
        let (address, bytes, mut window) =
            (region.address() as _, region.bytes(), std::ptr::null_mut());
        // SAFETY: the caller's promise.
        check(self.nccl, unsafe {
            self.nccl.ncclCommWindowRegister(
                self.handle,
                address,
                bytes,
                &mut window,
                NCCL_WIN_COLL_SYMMETRIC,
            )
        })
    }

    /// Queues one call, which sums if it reduces.
    ///
    /// # Safety
    ///
    /// The regions are long enough for `case`, and all ranks make the same call.
    #[inline]
    pub unsafe fn call(&self, case: &Case, regions: Regions, stream: &CudaStream) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.handle, stream.cu_stream().cast());
        let (dtype, sum, root) = (
            ncclDataType_t(case.dtype as _),
            ncclRedOp_t::ncclSum,
            ROOT as c_int,
        );
        let (send, recv, count) = (
            regions.send.address() as _,
            regions.recv.address() as _,
            case.count,
        );
        // SAFETY: the caller's promise. A region outlives the work that is queued on it.
        check(nccl, unsafe {
            match case.collective {
                Collective::AllReduce => {
                    nccl.ncclAllReduce(send, recv, count, dtype, sum, comm, stream)
                }
                Collective::Broadcast => {
                    nccl.ncclBroadcast(send, recv, count, dtype, root, comm, stream)
                }
                Collective::Reduce => {
                    nccl.ncclReduce(send, recv, count, dtype, sum, root, comm, stream)
                }
                Collective::AllGather => nccl.ncclAllGather(send, recv, count, dtype, comm, stream),
                Collective::ReduceScatter => {
                    nccl.ncclReduceScatter(send, recv, count, dtype, sum, comm, stream)
                }
                Collective::AllToAll => nccl.ncclAlltoAll(send, recv, count, dtype, comm, stream),
                Collective::Gather => nccl.ncclGather(send, recv, count, dtype, root, comm, stream),
                Collective::Scatter => {
                    nccl.ncclScatter(send, recv, count, dtype, root, comm, stream)
                }
                Collective::SendRecv => {
                    let (next, previous) = case.neighbours(self.beside.rank());
                    return self.group(|| {
                        check(
                            nccl,
                            nccl.ncclSend(send, count, dtype, next as c_int, comm, stream),
                        )?;
                        check(
                            nccl,
                            nccl.ncclRecv(recv, count, dtype, previous as c_int, comm, stream),
                        )
                    });
                }
            }
        })
    }

    #[inline]
    pub fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes no argument. After an error the process exits.
        check(self.nccl, unsafe { self.nccl.ncclGroupStart() })?;
        calls()?;
        // SAFETY: the calls' own promises cover their launch.
        check(self.nccl, unsafe { self.nccl.ncclGroupEnd() })
    }

    /// The calls of `case`. All ranks call this together, and then make the same runs.
    pub fn collective(&self, case: Case, regions: Regions, launch: Launch) -> Result<Run<'_>> {
        let (send, recv) = case.buffer_bytes();
        let regions = Regions {
            send: regions.send.part(0..send),
            recv: regions.recv.part(0..recv),
        };
        // SAFETY: the regions are that long, and all ranks have the same cases.
        self.run(launch, move |stream| unsafe {
            self.call(&case, regions, stream)
        })
    }

    /// The baseline's form of [`crate::run::ours`]. It completes by synchronising the stream.
    pub fn run<'r>(
        &self,
        launch: Launch,
        mut call: impl FnMut(&CudaStream) -> Result<()> + 'r,
    ) -> Result<Run<'r>> {
        let (comm, stream) = (self.beside, self.beside.stream());
        apart(comm, || {
            call(&stream)?;
            Ok(stream.synchronize()?)
        })?;
        let Launch::Graph(calls) = launch else {
            return Ok(Box::new(move |calls| {
                (0..calls).try_for_each(|_| call(&stream))?;
                Ok(stream.synchronize()?)
            }));
        };
        let graph = apart(comm, || {
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            (0..calls).try_for_each(|_| call(&stream))?;
            let graph = stream
                .end_capture(
                    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
                )?
                .context("the capture gave no graph")?;
            graph.upload()?;
            stream.synchronize()?;
            // NCCL would free what the graph used inside a later call, where a peer may be waiting.
            Ok(keep(graph))
        })?;

        Ok(Box::new(move |replays| {
            (0..replays).try_for_each(|_| graph.launch())?;
            Ok(stream.synchronize()?)
        }))
    }
}
