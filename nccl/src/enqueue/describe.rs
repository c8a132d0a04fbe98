//! The shape of each collective: which buffers it has, and how long they must be.

use super::draft::Draft;
use crate::memory::{Readable, Writable};
use crate::{Error, Reduction, Result};

/// Which of an in-place collective's two addresses is that of this rank's own part.
#[derive(Clone, Copy)]
pub(super) enum OwnPart {
    Sent,
    Received,
}

impl<'a> Draft<'_, 'a> {
    /// The length of a buffer that holds `count` elements of every rank.
    #[inline(always)]
    fn times_size(&self, argument: &'static str) -> Result<usize> {
        let (count, size) = (self.count, self.usage.core.size);
        let bytes = (count as u128 * size as u128).saturating_mul(self.dtype.size() as u128);
        count.checked_mul(size).ok_or(Error::Overflow {
            call: self.usage.call,
            argument,
            bytes,
        })
    }

    #[inline(always)]
    fn per_rank(&self, argument: &'static str, len: usize) -> Result<usize> {
        let multiple = self.usage.core.size;
        if !len.is_multiple_of(multiple) {
            return Err(Error::Indivisible {
                call: self.usage.call,
                argument,
                multiple,
                actual: len,
            }
            .unlikely());
        }
        Ok(len / multiple)
    }

    /// Whether this rank's call needs the buffer that only the root uses. With registered memory all
    /// do: NCCL picks its path, and finds the root's buffer, by the addresses that each rank passes.
    #[inline(always)]
    fn needs_roots_buffer(&self, buffer: &impl Readable) -> bool {
        self.peer == self.usage.core.rank || self.is_exposed() || buffer.nccl_shape().is_tied
    }

    /// A send and a receive buffer of one length.
    #[inline(always)]
    pub fn elementwise(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
    ) -> Result<()> {
        self.count = self.typed_as(send);
        let len = self.count;
        self.reads("send", send, len)?;
        let len = self.count;
        self.writes("recv", recv, len)
    }

    #[inline(always)]
    pub fn in_place(&mut self, buffer: &'a mut impl Writable) -> Result<()> {
        self.count = self.typed_as(buffer);
        let len = self.count;
        self.writes("buffer", buffer, len)?;
        (self.send.address, self.send.place) = (self.recv.address, self.recv.place);
        Ok(())
    }

    /// One buffer that holds an equal part for each rank.
    #[inline(always)]
    pub fn in_place_parts(&mut self, buffer: &'a mut impl Writable, own: OwnPart) -> Result<()> {
        self.in_place(buffer)?;
        self.count = self.per_rank("buffer", self.count)?;
        let before = self.usage.core.rank * self.count;
        self.skip_to(own, before);
        Ok(())
    }

    #[inline(always)]
    pub fn skip_to(&mut self, own: OwnPart, elements: usize) {
        let bytes = (elements * self.dtype.size()) as u64;
        match own {
            OwnPart::Sent => self.send.address += bytes,
            OwnPart::Received => self.recv.address += bytes,
        }
    }

    #[inline(always)]
    pub fn broadcast(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        root: usize,
    ) -> Result<()> {
        self.with_peer("root", root)?;
        self.count = self.typed_as(recv);
        let len = self.count;
        self.writes("recv", recv, len)?;
        self.send.address = self.recv.address;
        if self.needs_roots_buffer(send) {
            let len = self.count;
            self.reads("send", send, len)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn reduce(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        op: Reduction<'a>,
        root: usize,
    ) -> Result<()> {
        self.with_peer("root", root)?;
        self.count = self.typed_as(send);
        let len = self.count;
        self.reads("send", send, len)?;
        self.recv.address = self.send.address;
        if self.needs_roots_buffer(recv) {
            let len = self.count;
            self.writes("recv", recv, len)?;
        }
        self.reduces(op)
    }

    /// An all-gather, or with a root a gather.
    #[inline(always)]
    pub fn gather(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        root: Option<usize>,
    ) -> Result<()> {
        self.with_peer("root", root.unwrap_or(0))?;
        self.count = self.typed_as(send);
        let len = self.count;
        self.reads("send", send, len)?;
        self.recv.address = self.send.address;
        if root.is_none() || self.needs_roots_buffer(recv) {
            let len = self.times_size("recv")?;
            self.writes("recv", recv, len)?;
        }
        Ok(())
    }

    /// The buffers of a reduce-scatter, or with a root a scatter.
    #[inline(always)]
    pub fn scatter(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        root: Option<usize>,
    ) -> Result<()> {
        self.with_peer("root", root.unwrap_or(0))?;
        self.count = self.typed_as(recv);
        let len = self.count;
        self.writes("recv", recv, len)?;
        self.send.address = self.recv.address;
        if root.is_none() || self.needs_roots_buffer(send) {
            let len = self.times_size("send")?;
            self.reads("send", send, len)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn all_to_all(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
    ) -> Result<()> {
        self.elementwise(send, recv)?;
        self.count = self.per_rank("send", self.count)?;
        Ok(())
    }

    /// `names` are those of the two arguments.
    #[inline(always)]
    pub fn send_to(
        &mut self,
        buffer: &'a impl Readable,
        peer: usize,
        names: [&'static str; 2],
    ) -> Result<()> {
        self.with_peer(names[1], peer)?;
        self.count = self.typed_as(buffer);
        let len = self.count;
        self.reads(names[0], buffer, len)
    }

    #[inline(always)]
    pub fn recv_from(
        &mut self,
        buffer: &'a mut impl Writable,
        peer: usize,
        names: [&'static str; 2],
    ) -> Result<()> {
        self.with_peer(names[1], peer)?;
        self.count = self.typed_as(buffer);
        let len = self.count;
        self.writes(names[0], buffer, len)
    }

    /// Sums a zero in place. Since that changes nothing, it counts as a read, which many may share.
    pub fn barrier(&mut self) -> Result<()> {
        self.count = 1;
        let core = self.usage.core;
        self.reads("scratch", &core.scratch, 1)?;
        self.recv.address = self.send.address;
        self.reduces(crate::Op::Sum.into())
    }
}
