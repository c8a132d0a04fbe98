//! The collectives as users call them: on a comm, on a stream and in a group.

use std::panic::Location;

use nccl_host::CallKind;

use super::InGroup;
use super::describe::OwnPart;
use super::draft::{Draft, Holds};
use super::launch::launch_one;
use super::operation::Operation;
use crate::memory::Usage;
use crate::{Comm, OnStream, Reduction, Result, Source, Target};

/// Buffers are borrowed for `$a`: the group's lifetime, or one that each call declares as `$fresh`.
macro_rules! collectives {
    ($a:lifetime $(, $fresh:lifetime)?) => {
        /// Combines all ranks' `send` element by element, into every rank's `recv`.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclAllReduce")]
        pub fn all_reduce<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("all_reduce", CallKind::AllReduce, |o| {
                o.elementwise(send, recv)?;
                o.reduces(op)
            })
        }

        /// An all-reduce whose result replaces its input.
        #[inline]
        #[track_caller]
        pub fn all_reduce_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("all_reduce_in_place", CallKind::AllReduce, |o| {
                o.in_place(buffer)?;
                o.reduces(op)
            })
        }

        /// Copies the root's `send` into every rank's `recv`.
        ///
        /// Only the root's `send` is used: the others may pass an empty one, unless the buffers are
        /// registered or in a window.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclBroadcast")]
        pub fn broadcast<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            root: usize,
        ) -> Result<()> {
            self.submit("broadcast", CallKind::Broadcast, |o| o.broadcast(send, recv, root))
        }

        /// Copies the root's `buffer` into every other rank's.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclBcast")]
        pub fn broadcast_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            root: usize,
        ) -> Result<()> {
            self.submit("broadcast_in_place", CallKind::Broadcast, |o| {
                o.with_peer("root", root)?;
                o.in_place(buffer)
            })
        }

        /// Combines all ranks' `send` element by element, into the root's `recv`.
        ///
        /// Only the root's `recv` is used: the others may pass an empty one, unless the buffers are
        /// registered or in a window.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclReduce")]
        pub fn reduce<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            op: impl Into<Reduction<$a>>,
            root: usize,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce", CallKind::Reduce, |o| o.reduce(send, recv, op, root))
        }

        /// A reduce whose result replaces the root's input. The other ranks' buffers stay as they are.
        #[inline]
        #[track_caller]
        pub fn reduce_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            op: impl Into<Reduction<$a>>,
            root: usize,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce_in_place", CallKind::Reduce, |o| {
                o.with_peer("root", root)?;
                o.in_place(buffer)?;
                o.reduces(op)
            })
        }

        /// Joins all ranks' `send`, in rank order, in every rank's `recv`, which is `size` times as long.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclAllGather")]
        pub fn all_gather<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
        ) -> Result<()> {
            self.submit("all_gather", CallKind::AllGather, |o| o.gather(send, recv, None))
        }

        /// An all-gather in which each rank's input already stands in its own part of `buffer`.
        #[inline]
        #[track_caller]
        pub fn all_gather_in_place<$($fresh,)? B: Target>(&self, buffer: &$a mut B) -> Result<()> {
            self.submit("all_gather_in_place", CallKind::AllGather, |o| {
                o.in_place_parts(buffer, OwnPart::Sent)
            })
        }

        /// Combines all ranks' `send`, which is `size` times as long as `recv`, and gives each rank its part.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclReduceScatter")]
        pub fn reduce_scatter<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce_scatter", CallKind::ReduceScatter, |o| {
                o.scatter(send, recv, None)?;
                o.reduces(op)
            })
        }

        /// A reduce-scatter that leaves each rank's result in its own part of `buffer`.
        #[inline]
        #[track_caller]
        pub fn reduce_scatter_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce_scatter_in_place", CallKind::ReduceScatter, |o| {
                o.in_place_parts(buffer, OwnPart::Received)?;
                o.reduces(op)
            })
        }

        /// Divides both buffers into `size` parts, and copies part `j` of rank `i`'s `send` to part `i`
        /// of rank `j`'s `recv`.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclAlltoAll")]
        pub fn all_to_all<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
        ) -> Result<()> {
            self.submit("all_to_all", CallKind::AllToAll, |o| o.all_to_all(send, recv))
        }

        /// Joins all ranks' `send`, in rank order, in the root's `recv`, which is `size` times as long.
        ///
        /// Only the root's `recv` is used: the others may pass an empty one, unless the buffers are
        /// registered or in a window.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclGather")]
        pub fn gather<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            root: usize,
        ) -> Result<()> {
            self.submit("gather", CallKind::Gather, |o| o.gather(send, recv, Some(root)))
        }

        /// A gather in which every rank passes the whole length, with its input in its own part.
        #[inline]
        #[track_caller]
        pub fn gather_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            root: usize,
        ) -> Result<()> {
            self.submit("gather_in_place", CallKind::Gather, |o| {
                o.with_peer("root", root)?;
                o.in_place_parts(buffer, OwnPart::Sent)
            })
        }

        /// Gives each rank its part of the root's `send`, which is `size` times as long as `recv`.
        ///
        /// Only the root's `send` is used: the others may pass an empty one, unless the buffers are
        /// registered or in a window.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclScatter")]
        pub fn scatter<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            root: usize,
        ) -> Result<()> {
            self.submit("scatter", CallKind::Scatter, |o| o.scatter(send, recv, Some(root)))
        }

        /// A scatter in which every rank passes the whole length, and gets its result in its own part.
        #[inline]
        #[track_caller]
        pub fn scatter_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            root: usize,
        ) -> Result<()> {
            self.submit("scatter_in_place", CallKind::Scatter, |o| {
                o.with_peer("root", root)?;
                o.in_place_parts(buffer, OwnPart::Received)
            })
        }

        /// An all-gather in which rank `i` gives `counts[i]` elements. All ranks pass the same counts.
        #[inline]
        #[track_caller]
        #[doc(alias = "allgatherv")]
        pub fn all_gather_uneven<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            counts: &$a [usize],
        ) -> Result<()> {
            self.submit("all_gather_uneven", CallKind::AllGatherUneven, |o| {
                o.gather_uneven(send, recv, counts)
            })
        }

        /// An uneven all-gather in which each rank's input already stands in its own part of `buffer`.
        #[inline]
        #[track_caller]
        pub fn all_gather_uneven_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            counts: &$a [usize],
        ) -> Result<()> {
            self.submit("all_gather_uneven_in_place", CallKind::AllGatherUneven, |o| {
                o.in_place_uneven(buffer, counts, OwnPart::Sent)
            })
        }

        /// A reduce-scatter in which rank `i` gets `counts[i]` elements. All ranks pass the same counts.
        #[inline]
        #[track_caller]
        #[doc(alias = "reducescatterv")]
        pub fn reduce_scatter_uneven<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            recv: &$a mut R,
            counts: &$a [usize],
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce_scatter_uneven", CallKind::ReduceScatterUneven, |o| {
                o.scatter_uneven(send, recv, counts)?;
                o.reduces(op)
            })
        }

        /// An uneven reduce-scatter that leaves each rank's result in its own part of `buffer`.
        #[inline]
        #[track_caller]
        pub fn reduce_scatter_uneven_in_place<$($fresh,)? B: Target>(
            &self,
            buffer: &$a mut B,
            counts: &$a [usize],
            op: impl Into<Reduction<$a>>,
        ) -> Result<()> {
            let op = op.into();
            self.submit("reduce_scatter_uneven_in_place", CallKind::ReduceScatterUneven, |o| {
                o.in_place_uneven(buffer, counts, OwnPart::Received)?;
                o.reduces(op)
            })
        }

        /// An all-to-all that sends `send_counts[i]` elements to rank `i` and receives `recv_counts[i]`
        /// from it. The parts stand in rank order, without gaps.
        #[inline]
        #[track_caller]
        #[doc(alias = "alltoallv")]
        pub fn all_to_all_uneven<$($fresh,)? S: Source, R: Target<Element = S::Element>>(
            &self,
            send: &$a S,
            send_counts: &$a [usize],
            recv: &$a mut R,
            recv_counts: &$a [usize],
        ) -> Result<()> {
            self.submit("all_to_all_uneven", CallKind::AllToAllUneven, |o| {
                o.all_to_all_uneven(send, send_counts, recv, recv_counts)
            })
        }

        /// Sends `buffer` to `peer`, which must receive as many elements. The stream waits for that,
        /// so ranks that send to each other need [`Comm::send_recv`] or a [`group`](crate::group).
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclSend")]
        pub fn send<$($fresh,)? B: Source>(&self, buffer: &$a B, peer: usize) -> Result<()> {
            self.submit("send", CallKind::Send, |o| o.send_to(buffer, peer, ["buffer", "peer"]))
        }

        /// Fills `buffer` with what `peer` sends.
        #[inline]
        #[track_caller]
        #[doc(alias = "ncclRecv")]
        pub fn recv<$($fresh,)? B: Target>(&self, buffer: &$a mut B, peer: usize) -> Result<()> {
            self.submit("recv", CallKind::Recv, |o| o.recv_from(buffer, peer, ["buffer", "peer"]))
        }

        /// Holds the stream until all ranks' streams have come this far. The host does not wait.
        #[inline]
        #[track_caller]
        pub fn stream_barrier(&self) -> Result<()> {
            self.submit("stream_barrier", CallKind::Barrier, |o| o.barrier())
        }
    };
}

/// # Collectives
///
/// Each queues its work on the comm's stream and returns. Bad arguments are refused before NCCL
/// sees them, and leave the comm usable.
impl Comm {
    collectives!('a, 'a);

    #[inline(always)]
    #[track_caller]
    fn submit<'a>(
        &'a self,
        call: &'static str,
        kind: CallKind,
        describe: impl FnOnce(&mut Draft<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        OnStream::from(self).submit(call, kind, describe)
    }
}

impl<'s> OnStream<'s> {
    collectives!('a, 'a);

    #[inline(always)]
    #[track_caller]
    fn submit<'a>(
        self,
        call: &'static str,
        kind: CallKind,
        describe: impl FnOnce(&mut Draft<'_, 'a>) -> Result<()>,
    ) -> Result<()>
    where
        's: 'a,
    {
        let core = &self.comm.core;
        // Held around the leases too: they can block on a full stream, and the watchdog frees a
        // thread that it sees inside.
        let mut inside = core.handle.enter();
        {
            let usage = Usage::new(call, core, self.stream)?;
            let (operation, holds) = (
                Operation::new(usage, kind, Location::caller()),
                &mut Holds::default(),
            );
            let mut draft = Draft { operation, holds };
            describe(&mut draft)?;
            launch_one(draft.operation, &mut inside)?;
        }
        core.check()
    }
}

impl<'env> InGroup<'_, 'env> {
    collectives!('env);
}
