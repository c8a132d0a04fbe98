//! Waiting for a comm's work, in a way that ends and never passes garbage off as success.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaStream, result};
use nccl_host::{Channel, Mark, Receipt};

use super::queue::Queue;
use super::{Comm, Core, OnStream};
use crate::memory::{Usage, byte_size};
use crate::poller::Backoff;
use crate::{Element, Error, Result, Source, cuda};

/// Work whose success is not yet known: its events, and the calls that the peers must have matched.
pub(super) struct Pending {
    events: Vec<Arc<CudaEvent>>,
    mark: Mark,
    receipt: Option<Receipt>,
    /// The channel has been asked to confirm the mark.
    is_requested: AtomicBool,
    launches: u64,
    /// The handle of the one stream that the events cover, if not all.
    only: Option<usize>,
}

/// Polls until `is_done`. After `limit` it fails the comm of `channel`, naming whoever is behind.
pub(super) fn poll_until(
    channel: &Channel,
    call: &'static str,
    limit: Duration,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let (waited, _polling) = (Backoff::start(), cuda::Polling::begin());
    while !is_done()? {
        if waited.elapsed() > limit {
            return Err(Error::Failed(channel.time_out(call)));
        }
        waited.pause();
    }
    Ok(())
}

impl Core {
    /// Starts the comparison with the peers, so that it overlaps the GPU's work.
    fn pending(
        &self,
        queue: &Queue,
        events: Vec<Arc<CudaEvent>>,
        only: Option<&CudaStream>,
    ) -> Pending {
        let pending = Pending {
            events,
            mark: queue.recorder.mark(),
            receipt: queue.recorder.receipt(),
            is_requested: AtomicBool::new(false),
            launches: queue.launches(),
            only: only.map(|stream| stream.cu_stream() as usize),
        };
        self.mark_to_confirm(&pending);
        pending
    }

    /// What the channel must still confirm. It is asked to, unless the receipt can do instead.
    fn mark_to_confirm(&self, pending: &Pending) -> Mark {
        match pending.receipt.as_ref().and_then(Receipt::is_matched) {
            Some(true) => return Mark::default(),
            None if !pending.is_requested.swap(true, Relaxed) => {
                self.channel.request(&pending.mark)
            }
            _ => {}
        }
        pending.mark.clone()
    }

    /// Whether the work has succeeded. A failure is returned, but not yet counted as collected.
    pub(super) fn poll(&self, pending: &Pending) -> Result<bool> {
        let (mark, mut done) = (self.mark_to_confirm(pending), true);
        for event in &pending.events {
            done = done
                && cuda::is_complete(event)
                    .map_err(|error| super::core::fail_channel(&self.channel, error.into()))?;
        }
        let done = done && self.channel.confirmed(&mark);
        self.heed_kernels();
        // Last, because stopped work looks like finished work.
        match self.channel.failure() {
            Some(failure) => Err(Error::Failed(failure)),
            None => Ok(done),
        }
    }

    /// Notes that the work has succeeded, so that a later failure puts none of it at risk.
    pub(super) fn settle(&self, pending: &Pending) {
        if let Some(mut inside) = self.handle.try_enter_live() {
            if pending.receipt.is_some() {
                inside.recorder.vouch_for(&pending.mark);
            }
            inside.settle(pending.launches, |stream| {
                pending
                    .only
                    .is_none_or(|only| only == stream.cu_stream() as usize)
            });
        }
    }

    fn finish(&self, call: &'static str, pending: &Pending) -> Result<()> {
        poll_until(&self.channel, call, self.timeout(), || self.poll(pending))
    }

    /// Waits until the peers have made calls that match this rank's, up to `mark`.
    pub(crate) fn await_agreement(&self, call: &'static str, mark: Mark) -> Result<()> {
        if !self.channel.confirmed(&mark) {
            self.channel.request(&mark);
            return self.await_channel(call, || self.channel.confirmed(&mark));
        }
        Ok(())
    }

    /// For a launch that writes into peers' memory. A rank that was stopped must first learn whether
    /// the others have gone on without it, and use that memory for something else.
    #[inline]
    pub(crate) fn await_news(&self, call: &'static str) -> Result<()> {
        self.await_agreement(call, Mark::default())
    }

    /// Waits for something that the host channel brings about.
    pub(crate) fn await_channel(
        &self,
        call: &'static str,
        has_come: impl Fn() -> bool,
    ) -> Result<()> {
        let poll = || self.check().map(|()| has_come());
        self.collecting(poll_until(&self.channel, call, self.timeout(), poll))
    }

    /// Waits for all the comm's work, and for whatever is on `also`. Like `poll`, it collects no failure.
    pub(crate) fn drain(&self, call: &'static str, also: Option<&Arc<CudaStream>>) -> Result<()> {
        let mut inside = self.handle.enter();
        let events = inside.tail(call, also)?;
        let pending = self.pending(&inside, events, None);
        drop(inside);
        self.finish(call, &pending).map(|()| self.settle(&pending))
    }
}

impl Comm {
    /// Waits for the comm's stream, and for the comm's work on every other stream.
    ///
    /// `Ok` means that the work has finished, that every peer made matching calls and that none
    /// failed. cudarc's own waits know nothing of peers: they hang when one fails.
    pub fn wait(&self) -> Result<()> {
        self.core.check()?;
        self.core
            .collecting(self.core.drain("wait", Some(self.stream_ref())))
    }

    /// Returns once all ranks have called it and their streams have come this far.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        OnStream::from(self).barrier()
    }

    /// Copies a buffer to the host. Unlike cudarc's copies, it returns the comm's failure where they
    /// would hang or give garbage. It vouches only for this comm's work on the buffer.
    pub fn download<T: Element>(&self, buffer: &impl Source<Element = T>) -> Result<Vec<T>> {
        OnStream::from(self).download(buffer)
    }
}

impl OnStream<'_> {
    /// Like [`Comm::wait`], but only for the GPU work on this stream. The peers must still have
    /// matched all of the comm's earlier calls, since any of them may have fed that work.
    pub fn wait(&self) -> Result<()> {
        let core = &self.comm.core;
        let pending = self.pending("wait")?;
        core.collecting(core.finish("wait", &pending))
            .map(|()| core.settle(&pending))
    }

    /// Like [`Comm::barrier`], on this stream.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        Usage::new("barrier", &self.comm.core, self.stream)?.eager()?;
        self.stream_barrier()?;
        self.wait()
    }

    /// Like [`Comm::download`], on this stream.
    pub fn download<T: Element>(&self, buffer: &impl Source<Element = T>) -> Result<Vec<T>> {
        self.comm.core.attend().end(self.copy_to_host(buffer))
    }

    fn copy_to_host<T: Element>(&self, buffer: &impl Source<Element = T>) -> Result<Vec<T>> {
        const CALL: &str = "download";
        let len = buffer.nccl_shape().len;
        byte_size(CALL, "buffer", len, size_of::<T>())?;
        let usage = Usage::new(CALL, &self.comm.core, self.stream)?.eager()?;
        let lease = buffer.nccl_read(usage, "buffer")?;
        // The copy blocks without a bound, so nothing that can get stuck may be ahead of it.
        self.wait()?;
        // SAFETY: every bit pattern is an element.
        let mut values = vec![unsafe { std::mem::zeroed::<T>() }; len];
        if len > 0 {
            // SAFETY: the lease covers `len` elements, and a copy to pageable memory has finished
            // when it returns.
            unsafe {
                result::memcpy_dtoh_async(&mut values, lease.address, self.stream.cu_stream())
            }?;
        }
        Ok(values)
    }

    /// All that is on this stream now.
    pub(super) fn pending(&self, call: &'static str) -> Result<Pending> {
        let core = &self.comm.core;
        Usage::new(call, core, self.stream)?.eager()?;
        let mut inside = core.enter()?;
        let events = vec![inside.tail_of(self.stream)?];
        Ok(core.pending(&inside, events, Some(self.stream)))
    }
}

impl Pending {
    pub(super) fn events(&self) -> &[Arc<CudaEvent>] {
        &self.events
    }
}
