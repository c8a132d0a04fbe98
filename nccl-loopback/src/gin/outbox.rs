//! The puts to one rank, on their way from the GPU to the socket.

use std::collections::VecDeque;

use super::copier::Copier;
use super::frame::{Encoded, HEADER_BYTES, Header, Lane};
use super::regions::{Memory, host_pointer};
use crate::error::{Error, Result};
use crate::socket::Socket;

pub enum Source {
    /// A copy of an inline value, whose buffer NCCL frees before it deregisters it.
    Value([u8; 8]),
    Region {
        region: u64,
        next: Memory,
    },
}

/// What is left to stage of a put.
pub struct Put {
    pub source: Source,
    pub rest: Header,
}

pub struct Outbox {
    socket: Socket,
    lane: Lane,
    unstaged: VecDeque<Put>,
    /// Where in the lane each staged put ends.
    unsent: VecDeque<usize>,
    /// Ends, in the lane, of what is being copied, what has been copied, and what has been sent.
    staged: usize,
    ready: usize,
    sent: usize,
    posted_puts: u64,
    sent_puts: u64,
    sent_bytes: u64,
    /// The latest put to name each region, for the puts that are still here.
    last_uses: Vec<(u64, u64)>,
    fault: Option<Error>,
}

impl Outbox {
    pub fn new(socket: Socket, lane: Lane) -> Self {
        Self {
            socket,
            lane,
            unstaged: VecDeque::new(),
            unsent: VecDeque::new(),
            staged: 0,
            ready: 0,
            sent: 0,
            posted_puts: 0,
            sent_puts: 0,
            sent_bytes: 0,
            last_uses: Vec::new(),
            fault: None,
        }
    }

    /// Queues a put and returns its ticket, which is never zero.
    ///
    /// # Safety
    /// The source stays valid while [`Self::uses`] its region, and until the copier is idle.
    pub unsafe fn post(&mut self, put: Put) -> Result<u64> {
        self.fault.clone().map_or(Ok(()), Err)?;
        // Posting is the only call whose error NCCL reports, so look for a dead peer now.
        self.socket.check_open()?;
        self.posted_puts += 1;
        let source = match put.source {
            Source::Region { region, .. } => Some(region),
            Source::Value(_) => None,
        };
        for region in put.rest.regions().chain(source) {
            self.last_uses
                .retain(|&(other, ticket)| other != region && ticket > self.sent_puts);
            self.last_uses.push((region, self.posted_puts));
        }
        self.unstaged.push_back(put);
        Ok(self.posted_puts)
    }

    /// Whether a put has left, so that it arrives even if this process exits.
    pub fn has_sent(&self, ticket: u64) -> Result<bool> {
        match &self.fault {
            Some(fault) if ticket > self.sent_puts => Err(fault.clone()),
            _ => Ok(ticket <= self.sent_puts),
        }
    }

    /// Whether a put that has not left names this region.
    pub fn uses(&self, region: u64) -> bool {
        let mut uses = self.last_uses.iter();
        uses.any(|&(used, ticket)| used == region && ticket > self.sent_puts)
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// Starts copying as many puts as fit into the lane. Returns whether there were any.
    pub fn stage(&mut self, copier: &mut Copier) -> Result<bool> {
        if self.sent == self.staged {
            (self.staged, self.ready, self.sent) = (0, 0, 0);
        }
        while let Some(put) = self.unstaged.front_mut() {
            let bytes = self.lane.max_payload().min(put.rest.bytes as usize);
            let end = self.staged + HEADER_BYTES + bytes;
            if end > self.lane.bytes {
                break;
            }
            // SAFETY: the frame fits in a part of the lane that nothing uses.
            unsafe { put.stage_frame(self.lane.at(self.staged), bytes, copier) }?;
            self.staged = end;
            if put.rest.bytes == 0 {
                self.unstaged.pop_front();
                self.unsent.push_back(end);
            }
        }
        Ok(self.staged > self.ready)
    }

    /// Notes that the copies of [`Self::stage`] have finished.
    pub fn copied(&mut self) {
        self.ready = self.staged;
    }

    /// Sends what the socket takes. A dead peer stops only the puts to itself.
    pub fn send(&mut self) {
        if self.sent == self.ready || self.fault.is_some() {
            return;
        }
        // SAFETY: the range is in the lane, and its copies have finished.
        match unsafe {
            self.socket
                .send(self.lane.at(self.sent), self.ready - self.sent)
        } {
            Ok(bytes) => {
                self.sent += bytes;
                self.sent_bytes += bytes as u64;
                while self.unsent.front().is_some_and(|&end| end <= self.sent) {
                    self.unsent.pop_front();
                    self.sent_puts += 1;
                }
            }
            Err(error) => {
                error.log();
                self.fail(error);
            }
        }
    }

    /// Drops the puts that have not left, and refuses new ones.
    pub fn fail(&mut self, error: Error) {
        self.socket.hang_up();
        self.unstaged.clear();
        self.last_uses.clear();
        self.fault.get_or_insert(error);
    }
}

impl Put {
    /// # Safety
    /// `frame` has room for a header and `bytes`, and is left alone until the copier is idle.
    unsafe fn stage_frame(&mut self, frame: *mut u8, bytes: usize, copier: &mut Copier) -> Result {
        let length = bytes as u64;
        let header = Header {
            bytes: length,
            signal: self.rest.signal.filter(|_| length == self.rest.bytes),
            ..self.rest
        };
        let payload = frame.wrapping_add(HEADER_BYTES);
        // SAFETY: the caller vouches for the frame, and `Outbox::post`'s for the source.
        unsafe {
            frame.cast::<Encoded>().write_unaligned(header.encode());
            match &mut self.source {
                Source::Value(value) => payload.copy_from(value[..bytes].as_ptr(), bytes),
                Source::Region { next, .. } => {
                    match *next {
                        Memory::Host(from) => payload.copy_from(host_pointer(from), bytes),
                        Memory::Device(from) => copier.download(payload, from, bytes)?,
                    }
                    *next = next.after(length);
                }
            }
        }
        self.rest.target.offset += length;
        self.rest.bytes -= length;
        Ok(())
    }
}
