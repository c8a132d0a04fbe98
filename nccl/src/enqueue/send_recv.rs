//! A send and a receive as one call, which is cheaper than a group of the two.

use std::panic::Location;

use nccl_host::CallKind;

use super::draft::{Draft, Holds};
use super::launch::launch_pair;
use super::operation::Operation;
use crate::memory::Usage;
use crate::{Comm, OnStream, Result, Source, Target};

impl Comm {
    /// Sends `send` to rank `to` and fills `recv` from rank `from`, as a [`group`](crate::group) of
    /// the two would. The peers may use either form.
    #[inline]
    #[track_caller]
    pub fn send_recv(
        &self,
        send: &impl Source,
        to: usize,
        recv: &mut impl Target,
        from: usize,
    ) -> Result<()> {
        OnStream::from(self).send_recv(send, to, recv, from)
    }
}

impl OnStream<'_> {
    /// Like [`Comm::send_recv`], on this stream.
    #[inline]
    #[track_caller]
    pub fn send_recv(
        &self,
        send: &impl Source,
        to: usize,
        recv: &mut impl Target,
        from: usize,
    ) -> Result<()> {
        let core = &self.comm.core;
        // Held around the leases too, as for any single call.
        let mut inside = core.handle.enter();
        {
            let (usage, site) = (
                Usage::new("send_recv", core, self.stream)?,
                Location::caller(),
            );
            let mut sending = Draft {
                operation: Operation::new(usage, CallKind::Send, site),
                holds: &mut Holds::default(),
            };
            let mut receiving = Draft {
                operation: Operation::new(usage, CallKind::Recv, site),
                holds: &mut Holds::default(),
            };
            sending.send_to(send, to, ["send", "to"])?;
            receiving.recv_from(recv, from, ["recv", "from"])?;
            launch_pair(sending.operation, receiving.operation, &mut inside)?;
        }
        core.check()
    }
}
