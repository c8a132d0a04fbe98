//! A rank's comm and buffers, and a case's calls on them through this crate.

use anyhow::{Context, Result};
use nccl::{AsDType, Buffer, Comm};

use crate::case::{Case, Collective, ROOT};
use crate::model::Model;

/// Stands in a receive buffer before a check. No reduction of the model's values gives it.
const UNWRITTEN: u8 = 0x7f;

pub struct Rank<'a> {
    pub comm: &'a Comm,
    pub send: Buffer<u8>,
    /// Also the one buffer of calls in place.
    pub recv: Buffer<u8>,
}

impl<'a> Rank<'a> {
    /// Allocates all that cases of up to `max_bytes` need.
    pub fn new(comm: &'a Comm, max_bytes: usize) -> Result<Self> {
        let bytes = Case::capacity(comm.size(), max_bytes);
        let alloc = || {
            comm.alloc(bytes)
                .with_context(|| format!("cannot allocate two buffers of {bytes} bytes; lower -e"))
        };
        let (send, recv) = (alloc()?, alloc()?);
        comm.wait()?;
        Ok(Self { comm, send, recv })
    }

    /// Returns once all ranks have called it. It does not use the GPU.
    pub fn meet(&self) -> Result<()> {
        Ok(self.comm.exchange(&[]).map(drop)?)
    }

    /// The sum of all ranks' `value`.
    pub fn total(&self, value: u64) -> Result<u64> {
        let all = self.comm.exchange(&value.to_le_bytes())?;
        all.iter()
            .map(|bytes| Ok(u64::from_le_bytes(bytes[..].try_into()?)))
            .sum()
    }

    /// Queues `calls` calls, and then waits once.
    pub fn run(&mut self, case: &Case, calls: usize) -> Result<()> {
        if case.in_place {
            self.queue_in_place(case, calls)?;
        } else {
            self.queue_out_of_place(case, calls)?;
        }
        Ok(self.comm.wait()?)
    }

    fn queue_out_of_place(&mut self, case: &Case, calls: usize) -> nccl::Result<()> {
        let (comm, op, (send_bytes, recv_bytes)) = (self.comm, case.op, case.buffer_bytes());
        let (send, mut recv) = (
            self.send.slice(..send_bytes)?,
            self.recv.slice_mut(..recv_bytes)?,
        );
        let send = &AsDType::new(&send, case.dtype)?;
        let recv = &mut AsDType::new_mut(&mut recv, case.dtype)?;
        let (next, previous) = case.neighbours(comm.rank());
        (0..calls).try_for_each(|_| match case.collective {
            Collective::AllReduce => comm.all_reduce(send, recv, op),
            Collective::Broadcast => comm.broadcast(send, recv, ROOT),
            Collective::Reduce => comm.reduce(send, recv, op, ROOT),
            Collective::AllGather => comm.all_gather(send, recv),
            Collective::ReduceScatter => comm.reduce_scatter(send, recv, op),
            Collective::AllToAll => comm.all_to_all(send, recv),
            Collective::Gather => comm.gather(send, recv, ROOT),
            Collective::Scatter => comm.scatter(send, recv, ROOT),
            Collective::SendRecv => nccl::group(|g| {
                g.on(comm).send(send, next)?;
                g.on(comm).recv(recv, previous)
            }),
        })
    }

    fn queue_in_place(&mut self, case: &Case, calls: usize) -> nccl::Result<()> {
        let (comm, op) = (self.comm, case.op);
        let mut buffer = self.recv.slice_mut(..case.bytes())?;
        let buffer = &mut AsDType::new_mut(&mut buffer, case.dtype)?;
        (0..calls).try_for_each(|_| match case.collective {
            Collective::AllReduce => comm.all_reduce_in_place(buffer, op),
            Collective::Broadcast => comm.broadcast_in_place(buffer, ROOT),
            Collective::Reduce => comm.reduce_in_place(buffer, op, ROOT),
            Collective::AllGather => comm.all_gather_in_place(buffer),
            Collective::ReduceScatter => comm.reduce_scatter_in_place(buffer, op),
            Collective::Gather => comm.gather_in_place(buffer, ROOT),
            Collective::Scatter => comm.scatter_in_place(buffer, ROOT),
            Collective::AllToAll | Collective::SendRecv => unreachable!("it has no form in place"),
        })
    }

    /// Has `run` complete one call on fresh data, and counts the wrong elements of all ranks.
    ///
    /// The ranks meet round each copy, since on a shared GPU it can hold up a peer's launch.
    pub fn check(
        &mut self,
        case: &Case,
        seed: usize,
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<u64> {
        let (comm, stream, model) = (self.comm, self.comm.stream(), Model::new(*case, seed));
        // In place, the shorter of the two buffers is this rank's part of the longer.
        let range = |bytes| match case.in_place && bytes < case.bytes() {
            true => comm.rank() * bytes..(comm.rank() + 1) * bytes,
            false => 0..bytes,
        };
        let (send_bytes, recv_bytes) = case.buffer_bytes();

        self.meet()?;
        stream.memcpy_htod(
            &vec![UNWRITTEN; recv_bytes],
            &mut self.recv.slice_mut(range(recv_bytes))?,
        )?;
        let send = if case.in_place {
            &mut self.recv
        } else {
            &mut self.send
        };
        stream.memcpy_htod(
            &model.input(comm.rank()),
            &mut send.slice_mut(range(send_bytes))?,
        )?;
        comm.wait()?;
        self.meet()?;
        run(self)?;
        self.meet()?;
        let received = comm.download(&self.recv.slice(range(recv_bytes))?)?;
        self.total(model.count_wrong(comm.rank(), &received) as u64)
    }
}
