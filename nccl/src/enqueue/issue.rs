//! The C calls that each operation turns into.

use std::ffi::{c_int, c_void};

use cudarc::driver::result::memcpy_dtod_async;
use nccl_host::CallKind;
use nccl_sys::{Library, ncclComm_t, ncclRedOp_t, ncclResult_t, ncclScalarResidence_t};

use super::operation::Operation;
use crate::Op;
use crate::library::{Refusal, call};

/// The arguments of one C call.
#[derive(Clone, Copy)]
struct Piece {
    kind: CallKind,
    send: u64,
    recv: u64,
    count: usize,
    peer: usize,
}

/// Makes `calls` in one of NCCL's groups, which `end` closes on every path.
#[inline(always)]
pub(super) fn in_group_until(
    nccl: &Library,
    calls: impl FnOnce() -> Result<(), Refusal>,
    end: impl FnOnce() -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    // SAFETY: it takes no arguments.
    unsafe { call!(nccl, ncclGroupStart()) }?;
    calls().and(end())
}

/// Makes `calls` in one of NCCL's groups, and launches it.
#[inline(always)]
pub(super) fn in_group(
    nccl: &Library,
    calls: impl FnOnce() -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    // SAFETY: it takes no arguments, and what `calls` borrows is still alive.
    in_group_until(nccl, calls, || unsafe { call!(nccl, ncclGroupEnd()) })
}

impl Operation<'_> {
    /// Whether it is several C calls, which must stand in one group.
    #[inline(always)]
    pub fn is_composite(&self) -> bool {
        !self.counts.is_empty()
    }

    /// Whether it is sure to be exactly one C call.
    #[inline(always)]
    pub fn is_one_call(&self) -> bool {
        !self.is_composite() && !self.is_scaled() && self.count > 0 && !self.usage.core.copies_alone
    }

    #[inline(always)]
    fn is_scaled(&self) -> bool {
        matches!(self.op, Some(Op::PreMulSum(_)))
    }

    /// Whether it goes to NCCL, which may leak on a call that it makes no task of: see `quirks`.
    #[inline]
    pub fn needs_nccl(&self) -> bool {
        let has_elements = match self.is_composite() {
            true => (self.counts.iter().chain(self.send_counts)).any(|&count| count > 0),
            false => self.count > 0,
        };
        let is_copy = self.usage.core.copies_alone
            && !self.is_scaled()
            && self.kind != CallKind::AllToAllUneven;
        self.is_transfer() || (has_elements && !is_copy)
    }

    /// # Safety
    ///
    /// `comm` is the operation's, live and locked, its context is current, and its holds live.
    pub unsafe fn issue(&self, comm: ncclComm_t) -> Result<(), Refusal> {
        // SAFETY: the caller's promise; every piece lies within the leased buffers.
        unsafe {
            match self.op {
                _ if !self.needs_nccl() => self.for_each_piece(|piece| self.copy(piece)),
                Some(Op::PreMulSum(scalar)) if self.usage.core.copies_alone => {
                    self.beside_a_task(comm, || self.issue_scaled(comm, scalar.bits))
                }
                Some(Op::PreMulSum(scalar)) => self.issue_scaled(comm, scalar.bits),
                _ => self.for_each_piece(|piece| self.issue_piece(comm, piece, self.built_in_op())),
            }
        }
    }

    /// # Safety
    ///
    /// As for `issue`, and it `is_one_call`.
    #[inline(always)]
    pub unsafe fn issue_one_call(&self, comm: ncclComm_t) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe { self.issue_piece(comm, self.whole(), self.built_in_op()) }
    }

    /// Does what NCCL does for a collective that is empty or has one rank.
    ///
    /// # Safety
    ///
    /// As for `issue_piece`.
    unsafe fn copy(&self, piece: Piece) -> Result<(), Refusal> {
        if piece.count == 0 || piece.send == piece.recv {
            return Ok(());
        }
        let (bytes, stream) = (piece.count * self.dtype.size(), self.usage.stream);
        // SAFETY: the caller's promise; with one rank, both ends have `count` elements.
        unsafe { memcpy_dtod_async(piece.recv, piece.send, bytes, stream.cu_stream()) }
            .map_err(|_| Refusal("cuMemcpyDtoDAsync", ncclResult_t::ncclUnhandledCudaError))
    }

    /// Groups `calls`, of which NCCL makes no task, with an empty send to this rank, which is one.
    ///
    /// # Safety
    ///
    /// As for `issue`.
    #[cold]
    unsafe fn beside_a_task(
        &self,
        comm: ncclComm_t,
        calls: impl FnOnce() -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        // NCCL would drop a send whose ends have one address.
        let empty = |kind| Piece {
            kind,
            send: self.send.address,
            recv: self.send.address + self.dtype.size() as u64,
            count: 0,
            peer: self.usage.core.rank,
        };
        in_group(self.usage.core.handle.nccl, || {
            calls()?;
            [CallKind::Send, CallKind::Recv]
                .into_iter()
                .try_for_each(|kind| {
                    // SAFETY: the caller's promise; an empty piece touches no memory.
                    unsafe { self.issue_piece(comm, empty(kind), ncclRedOp_t::ncclSum) }
                })
        })
    }

    #[inline(always)]
    fn built_in_op(&self) -> ncclRedOp_t {
        match self.op {
            // The same, and it avoids NCCL's one-rank scaling kernel: see `quirks`.
            Some(Op::Avg) if self.usage.core.size == 1 => ncclRedOp_t::ncclSum,
            op => op.unwrap_or(Op::Sum).raw(),
        }
    }

    #[inline(always)]
    fn whole(&self) -> Piece {
        Piece {
            kind: self.kind,
            send: self.send.address,
            recv: self.recv.address,
            count: self.count,
            peer: self.peer,
        }
    }

    /// # Safety
    ///
    /// As for `issue`.
    #[cold]
    unsafe fn issue_scaled(&self, comm: ncclComm_t, mut bits: u64) -> Result<(), Refusal> {
        let core = self.usage.core;
        let nccl = core.handle.nccl;
        let (scalar, residence) = match Some(self.scale).filter(|scale| scale.bytes > 0) {
            Some(scale) => (
                scale.address as *mut c_void,
                ncclScalarResidence_t::ncclScalarDevice,
            ),
            None => (
                (&raw mut bits).cast(),
                ncclScalarResidence_t::ncclScalarHostImmediate,
            ),
        };
        let mut op = ncclRedOp_t::ncclSum;
        // SAFETY: the caller's promise. A host scalar is copied at once; one on the device is leased.
        unsafe {
            call!(
                nccl,
                ncclRedOpCreatePreMulSum(&mut op, scalar, self.dtype.raw(), residence, comm)
            )
        }?;
        let issued = self.for_each_piece(|piece| {
            let head = if core.size == 1 {
                core.quirks.scaled_by_one_rank(piece.count, self.dtype)
            } else {
                piece.count
            };
            let skipped = (head * self.dtype.size()) as u64;
            let tail = Piece {
                send: piece.send + skipped,
                recv: piece.recv + skipped,
                count: piece.count - head,
                ..piece
            };
            // SAFETY: the caller's promise; the head and the tail make up the piece.
            unsafe {
                self.issue_piece(
                    comm,
                    Piece {
                        count: head,
                        ..piece
                    },
                    op,
                )?;
                if tail.count > 0 {
                    self.issue_piece(comm, tail, op)
                } else {
                    Ok(())
                }
            }
        });
        // SAFETY: NCCL has copied what it needs of the operator, even inside a group.
        issued.and(unsafe { call!(nccl, ncclRedOpDestroy(op, comm)) })
    }

    #[inline]
    fn for_each_piece(
        &self,
        mut issue: impl FnMut(Piece) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let whole = self.whole();
        if self.is_composite() {
            self.for_each_part(whole, &mut issue)
        } else {
            issue(whole)
        }
    }

    /// An uneven collective is a broadcast, a reduce, or a send and a receive, for each rank.
    fn for_each_part(
        &self,
        whole: Piece,
        issue: &mut dyn FnMut(Piece) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let rank = self.usage.core.rank;
        let mut parts = |counts: &[usize], start: u64, piece: &dyn Fn(u64, bool) -> Piece| {
            let mut address = start;
            for (peer, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
                issue(Piece {
                    count,
                    peer,
                    ..piece(address, peer == rank)
                })?;
                address += (count * self.dtype.size()) as u64;
            }
            Ok(())
        };
        match self.kind {
            CallKind::AllGatherUneven => parts(self.counts, whole.recv, &|recv, own| Piece {
                kind: CallKind::Broadcast,
                send: if own { whole.send } else { recv },
                recv,
                ..whole
            }),
            CallKind::ReduceScatterUneven => parts(self.counts, whole.send, &|send, own| Piece {
                kind: CallKind::Reduce,
                send,
                recv: if own { whole.recv } else { send },
                ..whole
            }),
            _ => {
                parts(self.send_counts, whole.send, &|send, _| Piece {
                    kind: CallKind::Send,
                    send,
                    ..whole
                })?;
                parts(self.counts, whole.recv, &|recv, _| Piece {
                    kind: CallKind::Recv,
                    recv,
                    ..whole
                })
            }
        }
    }

    /// # Safety
    ///
    /// As for `issue`, and all that NCCL touches for `piece` lies within the leased buffers.
    #[inline(always)]
    unsafe fn issue_piece(
        &self,
        comm: ncclComm_t,
        piece: Piece,
        op: ncclRedOp_t,
    ) -> Result<(), Refusal> {
        let nccl = self.usage.core.handle.nccl;
        let (send, recv) = (piece.send as *const c_void, piece.recv as *mut c_void);
        let (count, dtype, peer) = (piece.count, self.dtype.raw(), piece.peer as c_int);
        let stream = self.usage.stream.cu_stream().cast();
        // SAFETY: the caller's promise. The leases keep the memory until the stream has done the work.
        unsafe {
            match piece.kind {
                CallKind::AllReduce | CallKind::Barrier => call!(
                    nccl,
                    ncclAllReduce(send, recv, count, dtype, op, comm, stream)
                ),
                CallKind::Broadcast => call!(
                    nccl,
                    ncclBroadcast(send, recv, count, dtype, peer, comm, stream)
                ),
                CallKind::Reduce => call!(
                    nccl,
                    ncclReduce(send, recv, count, dtype, op, peer, comm, stream)
                ),
                CallKind::AllGather => {
                    call!(nccl, ncclAllGather(send, recv, count, dtype, comm, stream))
                }
                CallKind::ReduceScatter => call!(
                    nccl,
                    ncclReduceScatter(send, recv, count, dtype, op, comm, stream)
                ),
                CallKind::AllToAll => {
                    call!(nccl, ncclAlltoAll(send, recv, count, dtype, comm, stream))
                }
                CallKind::Gather => call!(
                    nccl,
                    ncclGather(send, recv, count, dtype, peer, comm, stream)
                ),
                CallKind::Scatter => call!(
                    nccl,
                    ncclScatter(send, recv, count, dtype, peer, comm, stream)
                ),
                CallKind::Send => call!(nccl, ncclSend(send, count, dtype, peer, comm, stream)),
                CallKind::Recv => call!(nccl, ncclRecv(recv, count, dtype, peer, comm, stream)),
                _ => unreachable!("it is no single call of NCCL's"),
            }
        }
    }
}
