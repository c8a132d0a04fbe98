//! A checked call: its shape, its memory, and how it is told to the peers.

use std::panic::Location;

use nccl::kernel_rt::{Facts, RawLaunch, lies_in_window};
use nccl::{DType, OnStream, Op, Result, Source, Target};
use nccl_host::{Call, CallKind};

use crate::abi::{Arithmetic, Job};
use crate::choices::Collective;

pub type Site = &'static Location<'static>;

/// A collective's buffers. Without `send` it is in place.
pub struct Operands<'a, S, R> {
    pub send: Option<&'a S>,
    pub recv: &'a mut R,
}

impl<S: Source, R: Target> Operands<'_, S, R> {
    #[inline]
    pub fn facts(&self) -> (Facts, Facts) {
        let recv = Facts::of(self.recv);
        (self.send.map_or(recv, Facts::of), recv)
    }

    pub fn lie_in_windows(&self, place: OnStream<'_>) -> bool {
        lies_in_window(place, self.recv) && self.send.is_none_or(|send| lies_in_window(place, send))
    }

    /// The addresses of both.
    #[inline]
    pub fn lease<'l>(&'l mut self, launch: &mut RawLaunch<'l>) -> Result<(u64, u64)> {
        let Some(send) = self.send else {
            return launch
                .write("buffer", self.recv)
                .map(|address| (address, address));
        };
        Ok((launch.read("send", send)?, launch.write("recv", self.recv)?))
    }
}

/// A collective that the kernels can do, on buffers of the right types and lengths.
#[derive(Clone, Copy)]
pub struct Work {
    pub collective: Collective,
    pub dtype: DType,
    /// What each rank sends to each, in elements.
    pub count: usize,
    pub ranks: usize,
    pub op: Option<Op>,
    pub arithmetic: Arithmetic,
    pub site: Site,
}

impl Work {
    /// None for all that is left to NCCL, which includes refusing bad arguments.
    #[inline]
    #[track_caller]
    pub fn of(
        collective: Collective,
        (send, recv): (Facts, Facts),
        op: Option<Op>,
        ranks: usize,
    ) -> Option<Self> {
        let (dtype, (sent, received)) = (send.dtype, collective.parts(ranks));
        let arithmetic = match op {
            Some(op) => Arithmetic::of(dtype, op, ranks)?,
            None => Arithmetic::default(),
        };
        let count = send.len / sent;
        let fits = recv.dtype == dtype
            && send.len == count * sent
            && Some(recv.len) == count.checked_mul(received);
        // The kernels move whole pairs of bytes.
        (fits && count > 0 && dtype.size() > 1).then_some(Self {
            collective,
            dtype,
            count,
            ranks,
            op,
            arithmetic,
            site: Location::caller(),
        })
    }

    /// The size of the larger buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        let (sent, received) = self.collective.parts(self.ranks);
        (self.count * sent.max(received)).saturating_mul(self.dtype.size())
    }

    /// The kernel's parameter, but for what the engine fills in. The buffers have been leased, so
    /// their sizes do not overflow.
    #[inline]
    pub fn job(&self, (send, recv): (u64, u64)) -> Job {
        let bytes = (self.count * self.dtype.size()) as u64;
        let is_scattered = self.collective.parts(self.ranks).0 > 1;
        Job {
            send,
            recv,
            bytes,
            send_stride: if is_scattered { bytes } else { 0 },
            arithmetic: self.arithmetic,
            ..Job::default()
        }
    }

    /// What the ranks compare.
    #[inline]
    pub fn call(&self) -> Call {
        let kind = match self.collective {
            Collective::AllReduce => CallKind::FastAllReduce,
            Collective::AllGather => CallKind::FastAllGather,
            Collective::ReduceScatter => CallKind::FastReduceScatter,
            Collective::AllToAll => CallKind::FastAllToAll,
        };
        let op = match self.op {
            Some(Op::Avg) => nccl::sys::ncclRedOp_t::ncclAvg.0 as u8,
            Some(_) => nccl::sys::ncclRedOp_t::ncclSum.0 as u8,
            None => u8::MAX,
        };
        Call {
            dtype: self.dtype as u8,
            op,
            ..Call::bare(kind, self.count as u64, self.site)
        }
    }
}

/// A launch that involves no peer, and is not compared.
pub fn local_call(site: Site) -> Call {
    Call::bare(CallKind::Kernel, 0, site)
}

/// Folds what else the ranks must agree on into the one number that a call has room for.
#[inline]
pub fn digest(values: impl IntoIterator<Item = u64>) -> u32 {
    let mix = |state: u64, value: u64| {
        (state.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    (values.into_iter().fold(1, mix) >> 32) as u32
}
