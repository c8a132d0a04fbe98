//! A rank's two buffers, and a case's calls on them through this crate.

use anyhow::{Context, Result};
use nccl::{AsDType, Buffer, Comm, Local, OnStream, Symmetric};

use crate::case::{Case, Collective, ROOT};
use crate::check::{Region, Regions};
use crate::ranks::apart;
use crate::run::{self, Launch, Run};

pub struct Pair<K = Local> {
    pub send: Buffer<u8, K>,
    /// Also the one buffer of calls in place.
    pub recv: Buffer<u8, K>,
}

impl Pair {
    /// Buffers for cases of up to `max_bytes`. All ranks call this together.
    pub fn new(comm: &Comm, max_bytes: usize) -> Result<Self> {
        let bytes = Case::capacity(comm.size(), max_bytes);
        let alloc = || {
            comm.alloc(bytes)
                .with_context(|| format!("cannot allocate two buffers of {bytes} bytes; lower -e"))
        };
        apart(comm, || {
            Ok(Self {
                send: alloc()?,
                recv: alloc()?,
            })
        })
    }
}

impl Pair<Symmetric> {
    /// Windows for cases of up to `max_bytes`. All ranks call this together.
    pub fn of_windows(comm: &Comm, max_bytes: usize) -> Result<Self> {
        let window = || comm.window(Case::capacity(comm.size(), max_bytes));
        apart(comm, || {
            Ok(Self {
                send: window()?,
                recv: window()?,
            })
        })
    }
}

impl<K> Pair<K> {
    /// # Safety
    ///
    /// The pair outlives them, and the work that is queued on them.
    pub unsafe fn regions(&self) -> Regions {
        // SAFETY: the caller's promise.
        let of = |buffer: &Buffer<u8, K>| unsafe { Region::new(buffer.address(), buffer.len()) };
        Regions {
            send: of(&self.send),
            recv: of(&self.recv),
        }
    }

    /// The calls of `case`, as `Comm` makes them.
    pub fn run<'a>(&'a mut self, comm: &'a Comm, case: Case, launch: Launch) -> Result<Run<'a>> {
        run::ours(comm, launch, self, move |on, pair, calls| {
            match case.in_place {
                true => pair.queue_in_place(on, &case, calls),
                false => pair.queue_out_of_place(on, comm.rank(), &case, calls),
            }
        })
    }

    fn queue_out_of_place(
        &mut self,
        on: OnStream<'_>,
        rank: usize,
        case: &Case,
        calls: usize,
    ) -> nccl::Result<()> {
        let (op, (send_bytes, recv_bytes)) = (case.op, case.buffer_bytes());
        let (send, mut recv) = (
            self.send.slice(..send_bytes)?,
            self.recv.slice_mut(..recv_bytes)?,
        );
        let send = &AsDType::new(&send, case.dtype)?;
        let recv = &mut AsDType::new_mut(&mut recv, case.dtype)?;
        let (next, previous) = case.neighbours(rank);
        (0..calls).try_for_each(|_| match case.collective {
            Collective::AllReduce => on.all_reduce(send, recv, op),
            Collective::Broadcast => on.broadcast(send, recv, ROOT),
            Collective::Reduce => on.reduce(send, recv, op, ROOT),
            Collective::AllGather => on.all_gather(send, recv),
            Collective::ReduceScatter => on.reduce_scatter(send, recv, op),
            Collective::AllToAll => on.all_to_all(send, recv),
            Collective::Gather => on.gather(send, recv, ROOT),
            Collective::Scatter => on.scatter(send, recv, ROOT),
            Collective::SendRecv => on.send_recv(send, next, recv, previous),
        })
    }

    fn queue_in_place(&mut self, on: OnStream<'_>, case: &Case, calls: usize) -> nccl::Result<()> {
        let op = case.op;
        let mut buffer = self.recv.slice_mut(..case.bytes())?;
        let buffer = &mut AsDType::new_mut(&mut buffer, case.dtype)?;
        (0..calls).try_for_each(|_| match case.collective {
            Collective::AllReduce => on.all_reduce_in_place(buffer, op),
            Collective::Broadcast => on.broadcast_in_place(buffer, ROOT),
            Collective::Reduce => on.reduce_in_place(buffer, op, ROOT),
            Collective::AllGather => on.all_gather_in_place(buffer),
            Collective::ReduceScatter => on.reduce_scatter_in_place(buffer, op),
            Collective::Gather => on.gather_in_place(buffer, ROOT),
            Collective::Scatter => on.scatter_in_place(buffer, ROOT),
            Collective::AllToAll | Collective::SendRecv => unreachable!("it has no form in place"),
        })
    }
}
