//! The shape of the collectives in which each rank's part has a length of its own.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::describe::OwnPart;
use super::draft::Draft;
use crate::memory::{Readable, Writable};
use crate::{Error, Result};

impl<'a> Draft<'_, 'a> {
    /// The sum of `counts`, which must have one entry for each rank.
    fn total(&self, argument: &'static str, counts: &[usize]) -> Result<usize> {
        let (call, expected) = (self.usage.call, self.usage.core.size);
        if counts.len() != expected {
            return Err(Error::Length {
                call,
                argument,
                expected,
                actual: counts.len(),
            });
        }
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        usize::try_from(total).map_err(|_| Error::Overflow {
            call,
            argument,
            bytes: total * self.dtype.size() as u128,
        })
    }

    /// Takes counts that all ranks must agree on, and gives this rank's and their sum.
    fn divided_by(&mut self, counts: &'a [usize]) -> Result<(usize, usize)> {
        let total = self.total("counts", counts)?;
        let mut digest = DefaultHasher::new();
        counts.hash(&mut digest);
        (self.counts, self.count) = (counts, digest.finish() as usize);
        Ok((counts[self.usage.core.rank], total))
    }

    pub fn gather_uneven(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        counts: &'a [usize],
    ) -> Result<()> {
        self.typed_as(send);
        let (mine, total) = self.divided_by(counts)?;
        self.reads("send", send, mine)?;
        self.writes("recv", recv, total)
    }

    pub fn scatter_uneven(
        &mut self,
        send: &'a impl Readable,
        recv: &'a mut impl Writable,
        counts: &'a [usize],
    ) -> Result<()> {
        self.typed_as(send);
        let (mine, total) = self.divided_by(counts)?;
        self.reads("send", send, total)?;
        self.writes("recv", recv, mine)
    }

    pub fn in_place_uneven(
        &mut self,
        buffer: &'a mut impl Writable,
        counts: &'a [usize],
        own: OwnPart,
    ) -> Result<()> {
        self.in_place(buffer)?;
        let actual = self.count;
        let (_, expected) = self.divided_by(counts)?;
        if actual != expected {
            return Err(Error::Length {
                call: self.usage.call,
                argument: "buffer",
                expected,
                actual,
            });
        }
        let before = counts[..self.usage.core.rank].iter().sum();
        self.skip_to(own, before);
        Ok(())
    }

    pub fn all_to_all_uneven(
        &mut self,
        send: &'a impl Readable,
        send_counts: &'a [usize],
        recv: &'a mut impl Writable,
        recv_counts: &'a [usize],
    ) -> Result<()> {
        self.typed_as(send);
        let len = self.total("send_counts", send_counts)?;
        self.reads("send", send, len)?;
        let len = self.total("recv_counts", recv_counts)?;
        self.writes("recv", recv, len)?;
        let rank = self.usage.core.rank;
        let (sent, received) = (send_counts[rank], recv_counts[rank]);
        if sent != received {
            let reason = format!(
                "rank {rank} sends itself {sent} elements, but `recv_counts` expects {received}"
            );
            return Err(Error::invalid(self.usage.call, reason));
        }
        (self.send_counts, self.counts) = (send_counts, recv_counts);
        Ok(())
    }
}
