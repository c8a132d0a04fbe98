//! One rank's side of a GIN context: a socket to and from every rank, itself included.
//!
//! Copies run in rounds. A round starts all the copies that are waiting, in both directions, so
//! that ranks which take turns on the GPU pay for one wait and not for one a put.

use std::thread;
use std::time::{Duration, Instant};

use super::copier::Copier;
use super::frame::{Header, Lane};
use super::inbox::Inbox;
use super::outbox::{Outbox, Put, Source};
use super::regions::{Memory, Place, Regions, host_pointer};
use super::signals::{SCRATCH_BYTES, Signals};
use crate::abi::Status;
use crate::error::{Error, Result};
use crate::socket::{Address, Listener, Socket};

pub const MAX_RANKS: usize = 256;

/// Pinned memory for each direction, shared out among the ranks.
const STAGING_BYTES: usize = 8 << 20;

/// How long deregistering waits for a peer that takes no data.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Context {
    /// Open until every rank has been accepted, so that connecting waits for nobody.
    listener: Option<Listener>,
    free_lanes: Vec<Lane>,
    inboxes: Vec<Inbox>,
    next_inbox: usize,
    outboxes: Vec<Outbox>,
    signals: Signals,
    regions: Regions,
    in_round: bool,
    fault: Option<Error>,
    copier: Copier,
}

impl Context {
    pub fn connect(listener: Listener, addresses: &[Address]) -> Result<Self> {
        let copier = Copier::new(SCRATCH_BYTES + 2 * STAGING_BYTES)?;
        let mut next = copier.pinned();
        let mut carve = |bytes| {
            let start = next;
            next = next.wrapping_add(bytes);
            Lane { start, bytes }
        };
        let signals = Signals::new(carve(SCRATCH_BYTES));
        let lane_bytes = STAGING_BYTES / addresses.len();
        let (mut outboxes, mut free_lanes) = (Vec::new(), Vec::new());
        for address in addresses {
            let socket = Socket::connect(address)?.ok_or_else(|| {
                Error::new(
                    Status::SystemError,
                    "a peer has too many connections waiting",
                )
            })?;
            outboxes.push(Outbox::new(socket, carve(lane_bytes)));
            free_lanes.push(carve(lane_bytes));
        }
        Ok(Self {
            listener: Some(listener),
            free_lanes,
            inboxes: Vec::new(),
            next_inbox: 0,
            outboxes,
            signals,
            regions: Regions::default(),
            in_round: false,
            fault: None,
            copier,
        })
    }

    /// # Safety
    /// The memory stays valid until [`Self::deregister`] returns or the context is dropped.
    pub unsafe fn register(&mut self, start: Memory, bytes: u64) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { self.regions.insert(start, bytes) }
    }

    /// Once this returns, nothing touches the region's memory.
    pub fn deregister(&mut self, region: u64) -> Result {
        self.send_puts_that_name(region);
        if self.fault.is_none()
            && let Err(error) = self.copier.wait().and_then(|()| self.finish_round())
        {
            self.fail(error);
        }
        let waited = self.copier.wait();
        self.regions.remove(region).and(waited)
    }

    /// Checks a put, queues it, and returns its ticket.
    pub fn put(&mut self, rank: usize, source: Place, put: Header) -> Result<u64> {
        self.fault.clone().map_or(Ok(()), Err)?;
        let source = self.source(source, put.bytes)?;
        // Windows are symmetric, so our own tell whether the peer will refuse the put.
        if put.bytes > 0 {
            self.regions.locate_target(put.target, put.bytes)?;
        }
        if let Some(signal) = put.signal {
            self.regions.locate_signal(signal.place)?;
        }
        // SAFETY: `deregister` waits for the outboxes and the copier.
        unsafe { self.outbox(rank)?.post(Put { source, rest: put }) }
    }

    pub fn outbox(&mut self, rank: usize) -> Result<&mut Outbox> {
        let ranks = self.outboxes.len();
        let outside = || Error::invalid(format!("a put to rank {rank} of {ranks}"));
        self.outboxes.get_mut(rank).ok_or_else(outside)
    }

    pub fn progress(&mut self) -> Result {
        if self.fault.is_none()
            && let Err(error) = self.advance()
        {
            self.fail(error);
        }
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn source(&self, place: Place, bytes: u64) -> Result<Source> {
        let mut value = [0; 8];
        if bytes > 0 {
            match self.regions.locate("a put's source", place, bytes)? {
                // SAFETY: the source is registered and in bounds, and fits in `value`.
                Memory::Host(from) if bytes <= 8 => unsafe {
                    host_pointer(from).copy_to(value.as_mut_ptr(), bytes as usize);
                },
                next => {
                    let region = place.region;
                    return Ok(Source::Region { region, next });
                }
            }
        }
        Ok(Source::Value(value))
    }

    fn advance(&mut self) -> Result {
        self.accept()?;
        // NCCL calls once for each rank, so one socket a call reads them all in each sweep.
        self.next_inbox = (self.next_inbox + 1) % self.outboxes.len();
        if let Some(inbox) = self.inboxes.get_mut(self.next_inbox) {
            inbox.receive()?;
        }
        if !self.in_round {
            self.start_round()?;
        }
        if self.in_round && self.copier.is_idle()? {
            self.finish_round()?;
        }
        self.outboxes.iter_mut().for_each(Outbox::send);
        Ok(())
    }

    fn accept(&mut self) -> Result {
        if let Some(listener) = &self.listener
            && let Some(socket) = listener.accept()?
        {
            self.inboxes
                .extend(self.free_lanes.pop().map(|lane| Inbox::new(socket, lane)));
            if self.free_lanes.is_empty() {
                self.listener = None;
            }
        }
        Ok(())
    }

    fn start_round(&mut self) -> Result {
        for outbox in &mut self.outboxes {
            self.in_round |= outbox.stage(&mut self.copier)?;
        }
        // Starting at a moving point keeps one rank from taking every round's signals.
        let first = self.next_inbox.min(self.inboxes.len());
        let (earlier, later) = self.inboxes.split_at_mut(first);
        for inbox in later.iter_mut().chain(earlier) {
            self.in_round |= inbox.land(&self.regions, &mut self.signals, &mut self.copier)?;
        }
        Ok(())
    }

    /// The copier must be idle.
    fn finish_round(&mut self) -> Result {
        self.in_round = false;
        // SAFETY: both callers have just seen the copier idle.
        unsafe { self.signals.publish(&mut self.copier) }?;
        self.outboxes.iter_mut().for_each(Outbox::copied);
        self.inboxes.iter_mut().for_each(Inbox::landed);
        Ok(())
    }

    /// A kernel can leave a barrier, and its host tear down, before its own signal has left.
    fn send_puts_that_name(&mut self, region: u64) {
        let mut last_change = (0, Instant::now());
        loop {
            let waiting = self
                .outboxes
                .iter_mut()
                .filter(|outbox| outbox.uses(region));
            let waiting: Vec<_> = waiting.collect();
            if waiting.is_empty() {
                return;
            }
            let sent = waiting.iter().map(|outbox| outbox.sent_bytes()).sum();
            if sent != last_change.0 {
                last_change = (sent, Instant::now());
            } else if last_change.1.elapsed() > PATIENCE {
                let message = "dropped unflushed puts to a peer that is taking no data";
                let error = Error::new(Status::RemoteError, message);
                error.log();
                return waiting.into_iter().for_each(|it| it.fail(error.clone()));
            }
            // A fault empties the outboxes, which ends the loop.
            let _ = self.progress();
            thread::yield_now();
        }
    }

    /// Stops the context. NCCL hears of it at the next put, on this rank or to it.
    fn fail(&mut self, error: Error) {
        error.log();
        self.listener = None;
        self.inboxes.iter_mut().for_each(Inbox::close);
        for outbox in &mut self.outboxes {
            outbox.fail(error.clone());
        }
        self.fault = Some(error);
    }
}
