//! What ranks say to each other, and its framing: a little-endian `u32` length, then postcard.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Failure, engine::RankSet};

/// The longest frame that is accepted.
pub(crate) const MAX_FRAME: usize = 80 << 20;
const HEADER: usize = size_of::<u32>();

/// Names a comm or a family. Every member derives the same id without talking.
pub(crate) type Id = u64;
/// An encoded message, shared by all its recipients.
pub(crate) type Frame = Arc<[u8]>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    To(Id, Body),
    Ping,
    Pong,
    /// The last message on a connection that is closed on purpose.
    Bye,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Body {
    Progress(Flow, Report),
    /// The sender's calls from number `first` on, to find the one that differs or because it leaves.
    Show {
        flow: Flow,
        first: u64,
        calls: Vec<ShownCall>,
    },
    /// The parts of the sender's subtree, by rank.
    GatherUp {
        key: u64,
        parts: Vec<(usize, Vec<u8>)>,
    },
    GatherDown {
        key: u64,
        parts: Vec<Vec<u8>>,
    },
    /// A value for the lane, on its way to the rank that decides.
    Propose(Flow, u64),
    Chosen(Flow, u64),
    Failed(Box<Failure>),
    /// Every responsive rank within this many hops of the sender knows of the failure.
    Knows {
        radius: u32,
    },
    /// The sender's program knows that the comm has failed, so it will not trust its results.
    Braced,
    /// The sender has dropped the comm or family, perhaps for a successor.
    Closed {
        went_on: bool,
    },
    /// A wait has timed out; `blamed` says that the recipient holds it up.
    Inquire {
        limit: Duration,
        operation: String,
        blamed: bool,
    },
    /// Whether a blamed rank is itself waiting for someone.
    Answer {
        waiting: bool,
    },
    Ballot(Box<Ballot>),
    /// The ranks that go on have all voted for this.
    Decided(Box<Ballot>),
}

/// Which of the sender's sequences of calls a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Flow {
    Collectives,
    Sends,
    Receives,
}

/// How far the sender has come in one sequence of calls. All fields but `digest` count calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub made: u64,
    /// Covers all `made` calls.
    pub digest: u64,
    /// The sender and the recipient are known to match this far.
    pub agreed: u64,
    /// Every rank on the sender's side of the tree matches it this far.
    pub through: u64,
    /// The most that any rank on the sender's side has made.
    pub highest: u64,
    /// A rank on the sender's side is waiting to have this many confirmed.
    pub want: u64,
    /// The sender's collectives so far, if it owes the recipient a send or receive.
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShownCall {
    pub digest: u64,
    pub epoch: u64,
    pub text: String,
}

/// One rank's view of a recovery. The first two sets only grow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    /// Ranks that will never go on.
    pub dead: RankSet,
    /// Ranks that are given up on, but may be alive.
    pub excluded: RankSet,
    /// Ranks that are in `recover` and agree to go on with all the others.
    pub votes: RankSet,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("a frame of {0} bytes is too long")]
    Oversized(usize),
    #[error("a frame does not decode: {0}")]
    Undecodable(#[from] postcard::Error),
    #[error("a frame has bytes left over")]
    Trailing,
}

pub(crate) fn encode(message: &impl Serialize) -> Frame {
    let mut bytes = Vec::with_capacity(96);
    bytes.extend([0; HEADER]);
    let mut bytes = postcard::to_extend(message, bytes).expect("every message type encodes");
    let length = (bytes.len() - HEADER) as u32;
    bytes[..HEADER].copy_from_slice(&length.to_le_bytes());
    bytes.into()
}

/// Moves every whole message from the front of `input` to `messages`.
pub(crate) fn decode<T: DeserializeOwned>(
    input: &mut Vec<u8>,
    messages: &mut Vec<T>,
) -> Result<(), Malformed> {
    let mut rest = input.as_slice();
    while let Some((header, after)) = rest.split_first_chunk::<HEADER>() {
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_FRAME {
            return Err(Malformed::Oversized(length));
        }
        let Some((frame, after)) = after.split_at_checked(length) else {
            break;
        };
        match postcard::take_from_bytes(frame)? {
            (message, []) => messages.push(message),
            _ => return Err(Malformed::Trailing),
        }
        rest = after;
    }
    let used = input.len() - rest.len();
    input.drain(..used);
    if input.is_empty() {
        input.shrink_to(4096);
    }
    Ok(())
}
