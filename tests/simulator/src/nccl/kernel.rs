//! What a launch does when its stream reaches it.

use super::arithmetic::Fold;
use super::call::{Call, Kind, Reduction};
use super::comm::Comm;
use super::registration::Registration;
use crate::memory::{JUNK, Span};
use crate::net::{Lost, Topic, append, detach};
use crate::wait::{Task, all, block_on};
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Kernel {
    pub collectives: Vec<Collective>,
    pub transfers: Vec<Transfer>,
    /// Each call's input and output.
    pub buffers: Vec<(Span, Span)>,
    /// Held so that deregistering them too early can be caught.
    pub registrations: Vec<Arc<Registration>>,
}

#[derive(Clone)]
pub struct Collective {
    pub call: Call,
    pub registered: bool,
    /// Its memory is registered or in a window. NCCL needs that of all ranks or none.
    pub direct: bool,
    pub sequence: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Send,
    Receive,
}

#[derive(Clone)]
pub struct Transfer {
    pub direction: Direction,
    pub peer: usize,
    pub span: Span,
    pub registered: bool,
    /// Its memory is registered or in a window. NCCL needs that of all ranks or none.
    pub direct: bool,
    pub sequence: u64,
}

impl Kernel {
    pub fn run(self, comm: &Comm) {
        let collectives = async {
            for collective in &self.collectives {
                stick_if_lost(comm, collective.run(comm)).await;
            }
        };
        let transfers = self
            .transfers
            .iter()
            .map(|transfer| Box::pin(stick_if_lost(comm, transfer.run(comm))) as Task<()>);
        let tasks = transfers
            .chain([Box::pin(collectives) as Task<()>])
            .collect();
        let aborted = block_on(comm.abort.unless_raised(all(tasks))).is_none();
        for (input, output) in &self.buffers {
            input.check_on(comm.context.device);
            output.check_on(comm.context.device);
            if aborted {
                output.fill(JUNK);
            }
        }
    }
}

/// A lost peer is reported on the side, and the kernel goes on waiting.
async fn stick_if_lost(comm: &Comm, work: impl Future<Output = Result<(), Lost>>) {
    if let Err(lost) = work.await {
        comm.status.update(|status| *status = Err(lost.into()));
        std::future::pending().await
    }
}

/// A real kernel reads its input at any time until it ends.
fn require_unchanged(input: Span, as_read: &[u8]) {
    require!(
        input.read() == as_read,
        "{}: the input at {:#x} was overwritten while the call ran",
        input.user,
        input.address
    );
}

fn write_or_junk(output: Span, received: &[u8]) {
    if received.len() == output.len {
        output.write(received)
    } else {
        output.fill(JUNK)
    }
}

impl Transfer {
    /// A send ends only once it is received, as a large one does in NCCL.
    async fn run(&self, comm: &Comm) -> Result<(), Lost> {
        let (peer, span) = (comm.roster().addresses[self.peer], self.span);
        let (data, taken) = (
            Topic::Data.lane(self.sequence),
            Topic::DataTaken.lane(self.sequence),
        );
        if self.direction == Direction::Send {
            let values = span.read();
            comm.mailbox.send(
                peer,
                data,
                append(
                    values.clone(),
                    &[self.registered.into(), self.direct.into()],
                ),
            );
            comm.mailbox.receive(peer, taken).await?;
            require_unchanged(span, &values);
            return Ok(());
        }
        let mut values = comm.mailbox.receive(peer, data).await?;
        let [theirs, direct] = detach(&mut values);
        let registered = theirs == 1 && self.registered;
        require!(
            values.len() == span.len || !registered,
            "ranks disagree on a registered buffer: rank {} sends {} bytes and rank {} receives {}",
            self.peer,
            values.len(),
            comm.roster().rank,
            span.len
        );
        if direct != u64::from(self.direct) && self.peer != comm.roster().rank {
            values.clear();
        }
        write_or_junk(span, &values);
        comm.mailbox.send(peer, taken, Vec::new()).flushed().await;
        Ok(())
    }
}

impl Collective {
    async fn run(&self, comm: &Comm) -> Result<(), Lost> {
        let Call {
            kind,
            input,
            output,
            piece,
            element,
            root,
            ref reduction,
        } = self.call;
        let as_read = input.read();
        let mut values = as_read.clone();
        if let Reduction::ScaleThenSum(scalar) = reduction {
            element.scale(&mut values, &scalar.read(comm.context.device));
        }
        let op = match reduction {
            Reduction::Plain(fold) => *fold as u64,
            Reduction::SumThenDivide => 4,
            Reduction::ScaleThenSum(_) => 5,
        };
        let mine = append(
            values,
            &[
                kind as u64,
                root as u64,
                piece as u64,
                element as u64,
                op,
                self.registered.into(),
                self.direct.into(),
            ],
        );
        let lane = Topic::Collective.lane(self.sequence);
        let result = comm
            .mailbox
            .exchange(&comm.roster().addresses, lane, mine, |each| {
                self.answer(each)
            })
            .await?;
        require_unchanged(input, &as_read);
        write_or_junk(output, &result);
        Ok(())
    }

    /// Rank 0 works out everyone's result. Ranks that differ in collective, root or registration hang, and those
    /// that differ in anything else get junk.
    fn answer(&self, mut inputs: Vec<Vec<u8>>) -> Option<Vec<Vec<u8>>> {
        let Call {
            kind, piece, root, ..
        } = self.call;
        let calls: Vec<[u64; 7]> = inputs.iter_mut().map(detach).collect();
        let differs = |fields: usize| {
            calls
                .iter()
                .position(|call| call[..fields] != calls[0][..fields])
        };
        // Only kernels on registered buffers tell each other their addresses.
        let registered: Vec<_> = (0..calls.len())
            .filter(|&rank| calls[rank][5] == 1)
            .collect();
        for pair in registered.windows(2) {
            let (one, other) = (calls[pair[0]], calls[pair[1]]);
            require!(
                one[..3] == other[..3],
                "ranks disagree on a registered buffer: rank {} has {} bytes, and rank {} another collective, root or size ({} bytes)",
                pair[0],
                one[2],
                pair[1],
                other[2]
            );
        }
        let ranks = inputs.len();
        match kind {
            _ if differs(2).is_some() || calls.iter().any(|call| call[6] != calls[0][6]) => None,
            _ if differs(5).is_some() => Some(vec![Vec::new(); ranks]),
            Kind::Broadcast => Some(vec![inputs.swap_remove(root); ranks]),
            Kind::AllGather => Some(vec![inputs.concat(); ranks]),
            Kind::AllReduce => Some(vec![self.reduce(inputs); ranks]),
            Kind::ReduceScatter => Some(self.reduce(inputs).chunks(piece).map(Vec::from).collect()),
            Kind::Reduce => {
                let mut results = vec![Vec::new(); ranks];
                results[root] = self.reduce(inputs);
                Some(results)
            }
            _ => unreachable!("{kind:?} is made of transfers"),
        }
    }

    fn reduce(&self, mut inputs: Vec<Vec<u8>>) -> Vec<u8> {
        let Call {
            element,
            ref reduction,
            ..
        } = self.call;
        let fold = if let Reduction::Plain(fold) = reduction {
            *fold
        } else {
            Fold::Sum
        };
        let mut total = std::mem::take(&mut inputs[0]);
        inputs[1..]
            .iter()
            .for_each(|input| element.fold(fold, &mut total, input));
        if let Reduction::SumThenDivide = reduction {
            element.divide(&mut total, inputs.len());
        }
        total
    }
}
