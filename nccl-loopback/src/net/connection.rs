//! One end of a one-way stream of messages, each preceded by its length.

use std::collections::VecDeque;

use crate::abi::{MAX_REQUESTS, Status};
use crate::adapter::MAX_MESSAGE_BYTES;
use crate::error::{Error, Result};
use crate::socket::Socket;

const HEADER_BYTES: usize = size_of::<usize>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Free,
    Posted,
    Done { bytes: usize },
}

struct Message {
    slot: usize,
    data: *mut u8,
    capacity: usize,
    header: [u8; HEADER_BYTES],
    header_moved: usize,
    data_moved: usize,
}

// SAFETY: the buffer is lent to the request, whichever thread tests it.
unsafe impl Send for Message {}

pub struct Connection {
    socket: Socket,
    direction: Direction,
    slots: [Slot; MAX_REQUESTS],
    unfinished: VecDeque<Message>,
    fault: Option<Error>,
}

impl Connection {
    pub fn new(socket: Socket, direction: Direction) -> Self {
        Self {
            socket,
            direction,
            slots: [Slot::Free; MAX_REQUESTS],
            unfinished: VecDeque::new(),
            fault: None,
        }
    }

    /// Queues a message and returns its slot, if one is free.
    ///
    /// # Safety
    /// `data` is valid for `bytes`, to read or to write as `direction` says, until
    /// [`Self::test`] reports the message done or the connection is dropped.
    pub unsafe fn post(
        &mut self,
        direction: Direction,
        data: *mut u8,
        bytes: usize,
    ) -> Result<Option<usize>> {
        if direction != self.direction {
            let message = format!("{direction:?} on the connection's other end");
            return Err(Error::invalid(message));
        }
        if direction == Direction::Send && bytes > MAX_MESSAGE_BYTES {
            let message = format!("a message of {bytes} bytes is over the limit of 1 GiB");
            return Err(Error::invalid(message));
        }
        let Some(slot) = self.slots.iter().position(|slot| *slot == Slot::Free) else {
            return Ok(None);
        };
        self.slots[slot] = Slot::Posted;
        self.unfinished.push_back(Message {
            slot,
            data,
            capacity: bytes,
            header: bytes.to_ne_bytes(),
            header_moved: 0,
            data_moved: 0,
        });
        Ok(Some(slot))
    }

    /// Moves what can be moved. Returns the size of the message in `slot` once it is done.
    pub fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        if self.fault.is_none()
            && let Err(error) = self.advance()
        {
            self.socket.hang_up();
            self.fault = Some(error);
        }
        // Messages that were whole before a fault still succeed.
        match self.slots[slot] {
            Slot::Done { bytes } => {
                self.slots[slot] = Slot::Free;
                Ok(Some(bytes))
            }
            Slot::Posted => self.fault.clone().map_or(Ok(None), Err),
            Slot::Free => Err(Error::invalid("the request has already completed")),
        }
    }

    fn advance(&mut self) -> Result {
        while let Some(message) = self.unfinished.front_mut() {
            let Some(bytes) = message.advance(&self.socket, self.direction)? else {
                break;
            };
            self.slots[message.slot] = Slot::Done { bytes };
            self.unfinished.pop_front();
        }
        Ok(())
    }
}

impl Message {
    fn advance(&mut self, socket: &Socket, direction: Direction) -> Result<Option<usize>> {
        let finish = |start: *mut u8, moved: &mut usize, bytes: usize| -> Result<bool> {
            if *moved < bytes {
                let (rest, left) = (start.wrapping_add(*moved), bytes - *moved);
                // SAFETY: called only with the header, or the lent buffer within its capacity.
                *moved += unsafe {
                    match direction {
                        Direction::Send => socket.send(rest, left)?,
                        Direction::Receive => socket.receive(rest, left)?,
                    }
                };
            }
            Ok(*moved == bytes)
        };
        if !finish(
            self.header.as_mut_ptr(),
            &mut self.header_moved,
            HEADER_BYTES,
        )? {
            return Ok(None);
        }
        let (bytes, capacity) = (usize::from_ne_bytes(self.header), self.capacity);
        if bytes > capacity {
            let message = format!(
                "the peer sent {bytes} bytes to a receive of {capacity}: \
                 the ranks disagree on a count, a type or an NCCL setting"
            );
            return Err(Error::new(Status::InvalidUsage, message));
        }
        Ok(finish(self.data, &mut self.data_moved, bytes)?.then_some(bytes))
    }
}
