//! What travels between ranks: a put is one or more frames, and its last one holds the signal.

use super::regions::Place;

/// An addition to a word of the target's device memory.
#[derive(Clone, Copy)]
pub struct Signal {
    pub place: Place,
    pub addend: u64,
}

/// Precedes `bytes` of payload.
#[derive(Clone, Copy)]
pub struct Header {
    pub target: Place,
    pub bytes: u64,
    pub signal: Option<Signal>,
}

pub type Encoded = [u64; 6];
pub const HEADER_BYTES: usize = size_of::<Encoded>();

impl Header {
    pub fn encode(&self) -> Encoded {
        let Place { region, offset } = self.target;
        let (signal, addend) = self
            .signal
            .map(|it| (it.place, it.addend))
            .unwrap_or_default();
        [
            region,
            offset,
            self.bytes,
            signal.region,
            signal.offset,
            addend,
        ]
    }

    pub fn decode([region, offset, bytes, signals, signal_offset, addend]: Encoded) -> Self {
        let place = Place {
            region: signals,
            offset: signal_offset,
        };
        Self {
            target: Place { region, offset },
            bytes,
            signal: (signals != 0).then_some(Signal { place, addend }),
        }
    }

    /// The regions that the frame writes to.
    pub fn regions(&self) -> impl Iterator<Item = u64> {
        let target = (self.bytes > 0).then_some(self.target.region);
        target
            .into_iter()
            .chain(self.signal.map(|signal| signal.place.region))
    }
}

/// Pinned memory for the frames to or from one rank.
#[derive(Clone, Copy)]
pub struct Lane {
    pub start: *mut u8,
    pub bytes: usize,
}

// SAFETY: a lane has one user, which lives beside the owner of its memory.
unsafe impl Send for Lane {}

impl Lane {
    pub fn at(self, offset: usize) -> *mut u8 {
        assert!(offset <= self.bytes);
        self.start.wrapping_add(offset)
    }

    /// Small enough that the receiver uploads some frames while the next arrive.
    pub fn max_payload(self) -> usize {
        self.bytes / 4
    }
}
