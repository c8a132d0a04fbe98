//! The baseline: a case's calls straight to NCCL's C functions.

use std::ffi::{CStr, c_int};

use anyhow::{Result, bail, ensure};
use nccl::sys::{Library, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use nccl::{Comm, DType, Op};

use crate::case::{Case, Collective, ROOT};
use crate::rank::Rank;

pub struct RawComm {
    nccl: &'static Library,
    handle: ncclComm_t,
}

fn check(nccl: &Library, code: ncclResult_t) -> Result<()> {
    if code == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL returns a static string for every code.
    let meaning = unsafe { CStr::from_ptr(nccl.ncclGetErrorString(code)) };
    bail!("raw NCCL: {}", meaning.to_string_lossy())
}

pub fn unique_id() -> Result<ncclUniqueId> {
    let (nccl, mut id) = (nccl::sys::load()?, ncclUniqueId { internal: [0; _] });
    // SAFETY: NCCL writes the id before it returns.
    check(nccl, unsafe { nccl.ncclGetUniqueId(&mut id) })?;
    Ok(id)
}

impl RawComm {
    /// A comm with the ranks and GPUs of `comm`. All its ranks call this, with one `id`.
    pub fn beside(comm: &Comm, id: ncclUniqueId) -> Result<Self> {
        let (nccl, mut handle) = (nccl::sys::load()?, std::ptr::null_mut());
        let (size, rank) = (comm.size() as c_int, comm.rank() as c_int);
        comm.context().bind_to_thread()?;
        // SAFETY: NCCL writes the handle before it returns.
        check(nccl, unsafe {
            nccl.ncclCommInitRank(&mut handle, size, id, rank)
        })?;
        Ok(Self { nccl, handle })
    }

    /// Queues `calls` calls on `rank`'s buffers and stream, and then synchronises that once.
    ///
    /// # Safety
    ///
    /// This comm was made beside `rank`'s, and all its ranks make the same call.
    pub unsafe fn run(&self, rank: &mut Rank, case: &Case, calls: usize) -> Result<()> {
        ensure!((case.dtype, case.op, case.in_place) == (DType::F32, Op::Sum, false));
        ensure!(case.bytes() <= rank.send.len().min(rank.recv.len()));
        let Self { nccl, handle: comm } = *self;
        let (float, sum, root) = (
            ncclDataType_t::ncclFloat32,
            ncclRedOp_t::ncclSum,
            ROOT as c_int,
        );
        let (send, recv, count) = (
            rank.send.address() as _,
            rank.recv.address() as _,
            case.count,
        );
        let (next, previous) = case.neighbours(rank.comm.rank());
        let owned_stream = rank.comm.stream();
        let stream = owned_stream.cu_stream().cast();
        for _ in 0..calls {
            // SAFETY: the caller's promise. The buffers are long enough, and stay borrowed until
            // the stream is idle; after an error the process exits.
            let code = unsafe {
                match case.collective {
                    Collective::AllReduce => {
                        nccl.ncclAllReduce(send, recv, count, float, sum, comm, stream)
                    }
                    Collective::Broadcast => {
                        nccl.ncclBroadcast(send, recv, count, float, root, comm, stream)
                    }
                    Collective::Reduce => {
                        nccl.ncclReduce(send, recv, count, float, sum, root, comm, stream)
                    }
                    Collective::AllGather => {
                        nccl.ncclAllGather(send, recv, count, float, comm, stream)
                    }
                    Collective::ReduceScatter => {
                        nccl.ncclReduceScatter(send, recv, count, float, sum, comm, stream)
                    }
                    Collective::AllToAll => {
                        nccl.ncclAlltoAll(send, recv, count, float, comm, stream)
                    }
                    Collective::Gather => {
                        nccl.ncclGather(send, recv, count, float, root, comm, stream)
                    }
                    Collective::Scatter => {
                        nccl.ncclScatter(send, recv, count, float, root, comm, stream)
                    }
                    Collective::SendRecv => {
                        check(nccl, nccl.ncclGroupStart())?;
                        check(
                            nccl,
                            nccl.ncclSend(send, count, float, next as c_int, comm, stream),
                        )?;
                        check(
                            nccl,
                            nccl.ncclRecv(recv, count, float, previous as c_int, comm, stream),
                        )?;
                        nccl.ncclGroupEnd()
                    }
                }
            };
            check(nccl, code)?;
        }
        Ok(owned_stream.synchronize()?)
    }

    /// Not a `Drop`, which after an error would wait for kernels that never end.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the comm is live, and this is its last use.
        check(self.nccl, unsafe { self.nccl.ncclCommDestroy(self.handle) })
    }
}
