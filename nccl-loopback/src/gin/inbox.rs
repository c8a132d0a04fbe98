//! The puts from one rank, on their way from the socket to the GPU.

use super::copier::Copier;
use super::frame::{Encoded, HEADER_BYTES, Header, Lane};
use super::regions::{Memory, Regions, host_pointer};
use super::signals::Signals;
use crate::abi::Status;
use crate::error::{Error, Result, warn};
use crate::socket::Socket;

pub struct Inbox {
    /// Gone once the sender has closed and all that it sent has been read.
    socket: Option<Socket>,
    lane: Lane,
    /// Ends, in the lane, of the frames being copied and of what has been received.
    landing: usize,
    received: usize,
    warned_of_late_put: bool,
}

impl Inbox {
    pub fn new(socket: Socket, lane: Lane) -> Self {
        Self {
            socket: Some(socket),
            lane,
            landing: 0,
            received: 0,
            warned_of_late_put: false,
        }
    }

    pub fn receive(&mut self) -> Result {
        let Some(socket) = &self.socket else {
            return Ok(());
        };
        let room = self.lane.bytes - self.received;
        // SAFETY: the range is the unused end of the lane.
        match unsafe { socket.receive(self.lane.at(self.received), room) } {
            Ok(bytes) => self.received += bytes,
            // Ranks finish at different times. Whole frames still land.
            Err(error) if error.status == Status::RemoteError => self.socket = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Starts copying the whole frames, and collects their signals. Returns whether there were any.
    pub fn land(
        &mut self,
        regions: &Regions,
        signals: &mut Signals,
        copier: &mut Copier,
    ) -> Result<bool> {
        while !signals.is_full()
            && let Some(header) = self.next_whole_frame()?
            && !header.regions().any(|region| regions.is_to_come(region))
        {
            let (payload, bytes) = (
                self.lane.at(self.landing + HEADER_BYTES),
                header.bytes as usize,
            );
            self.landing += HEADER_BYTES + bytes;
            if header.regions().any(|region| regions.was_removed(region)) {
                if !std::mem::replace(&mut self.warned_of_late_put, true) {
                    warn("dropped a put that arrived after its window was deregistered");
                }
                continue;
            }
            if bytes > 0 {
                let target = regions.locate_target(header.target, header.bytes)?;
                // SAFETY: the target is registered and in bounds, and deregistering waits for the
                // copier. The payload stays in the lane until `landed`.
                unsafe {
                    match target {
                        Memory::Host(to) => host_pointer(to).copy_from(payload, bytes),
                        Memory::Device(to) => copier.upload(to, payload, bytes)?,
                    }
                }
            }
            if let Some(signal) = header.signal {
                // SAFETY: the word is registered, and deregistering finishes the round.
                unsafe {
                    signals.add(regions.locate_signal(signal.place)?, signal.addend, copier)
                }?;
            }
        }
        Ok(self.landing > 0)
    }

    /// Notes that the copies of [`Self::land`] have finished, and frees their part of the lane.
    pub fn landed(&mut self) {
        if self.landing > 0 {
            self.received -= self.landing;
            let rest = self.lane.at(std::mem::take(&mut self.landing));
            // SAFETY: both ranges are in the lane, which no copy is reading.
            unsafe { self.lane.start.copy_from(rest, self.received) };
        }
    }

    /// Makes the sender's next put fail.
    pub fn close(&mut self) {
        self.socket = None;
    }

    fn next_whole_frame(&self) -> Result<Option<Header>> {
        let Some(available) = (self.received - self.landing).checked_sub(HEADER_BYTES) else {
            return Ok(None);
        };
        let start = self.lane.at(self.landing).cast::<Encoded>();
        // SAFETY: a header's worth of bytes has been received there.
        let header = Header::decode(unsafe { start.read_unaligned() });
        if header.bytes > self.lane.max_payload() as u64 {
            let message =
                "a peer sent an oversized frame: use one build of the plugin on all ranks";
            return Err(Error::new(Status::RemoteError, message));
        }
        Ok((header.bytes <= available as u64).then_some(header))
    }
}
