//! Both ends of a connection prove that they know the job's secret, without sending it.
//!
//! The acceptor sends a challenge. The dialer answers with its rank, its own challenge and an HMAC
//! of both challenges and both ranks. Only then does the acceptor give its HMAC.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

/// The last byte is the version of the whole protocol.
const MAGIC: &[u8; 8] = b"nccl-rs\x01";
const NONCE: usize = 16;
const TAG: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 32]);

impl Secret {
    pub const PUBLIC: Self = Self([0; 32]);

    pub fn random() -> Self {
        Self(random())
    }

    /// A secret for one purpose, which tells nothing of this one.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        Self(self.mac(parts).finalize().into_bytes().into())
    }

    /// A number that may be shown.
    pub fn label(&self, purpose: &str) -> u64 {
        let bytes = self.derive(&[purpose.as_bytes()]).0;
        u64::from_le_bytes(std::array::from_fn(|i| bytes[i]))
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        for part in parts {
            Mac::update(&mut mac, &(part.len() as u64).to_le_bytes());
            Mac::update(&mut mac, part);
        }
        mac
    }
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system gives random bytes");
    bytes
}

/// Who this end of a connection is.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub secret: Secret,
    pub rank: usize,
}

impl Identity {
    /// The rank under which a meeting point accepts.
    pub const MEETING: usize = u32::MAX as usize;
}

pub(super) enum Handshake {
    AwaitChallenge {
        acceptor: usize,
    },
    AwaitProof {
        challenge: [u8; NONCE],
    },
    AwaitWelcome {
        acceptor: usize,
        transcript: Vec<u8>,
    },
    Done {
        peer: usize,
    },
    Refused,
}

impl Handshake {
    /// An acceptor's state and its first bytes.
    pub fn accept() -> (Self, Vec<u8>) {
        let challenge = random();
        (
            Self::AwaitProof { challenge },
            [MAGIC.as_slice(), &challenge].concat(),
        )
    }

    /// How many bytes the next step takes, if there is one.
    pub fn needs(&self) -> Option<usize> {
        match self {
            Self::AwaitChallenge { .. } => Some(MAGIC.len() + NONCE),
            Self::AwaitProof { .. } => Some(size_of::<u32>() + NONCE + TAG),
            Self::AwaitWelcome { .. } => Some(TAG),
            Self::Done { .. } | Self::Refused => None,
        }
    }

    /// Takes [`needs`](Self::needs) bytes and returns the reply.
    pub fn step(&mut self, me: &Identity, input: &[u8]) -> Vec<u8> {
        let rank_bytes = |rank: usize| (rank as u32).to_le_bytes();
        let tag = |role: &[u8], transcript: &[u8]| me.secret.derive(&[role, transcript]).0;
        let valid = |role: &[u8], transcript: &[u8], tag: &[u8]| {
            me.secret.mac(&[role, transcript]).verify_slice(tag).is_ok()
        };
        match std::mem::replace(self, Self::Refused) {
            Self::AwaitChallenge { acceptor } if input.starts_with(MAGIC) => {
                let hello = [rank_bytes(me.rank).as_slice(), &random::<NONCE>()].concat();
                let transcript = [&input[MAGIC.len()..], &rank_bytes(acceptor), &hello].concat();
                let reply = [hello.as_slice(), &tag(b"dial", &transcript)].concat();
                *self = Self::AwaitWelcome {
                    acceptor,
                    transcript,
                };
                reply
            }
            Self::AwaitProof { challenge } => {
                let (hello, proof) = input.split_at(input.len() - TAG);
                let transcript = [challenge.as_slice(), &rank_bytes(me.rank), hello].concat();
                if !valid(b"dial", &transcript, proof) {
                    // A plain refusal tells a rank of another job that the port has changed hands.
                    return vec![0; TAG];
                }
                let peer = u32::from_le_bytes(std::array::from_fn(|i| hello[i])) as usize;
                *self = Self::Done { peer };
                tag(b"accept", &transcript).to_vec()
            }
            Self::AwaitWelcome {
                acceptor,
                transcript,
            } if valid(b"accept", &transcript, input) => {
                *self = Self::Done { peer: acceptor };
                Vec::new()
            }
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a handshake with the bit `flipped` of all that is sent changed, and says who got through.
    fn shake(flipped: usize) -> [bool; 2] {
        let secret = Secret::random();
        let (acceptor, mut bytes) = Handshake::accept();
        let mut ends = [Handshake::AwaitChallenge { acceptor: 1 }, acceptor];
        let mut sent = 0;
        for rank in [0, 1, 0] {
            if ends[rank].needs() != Some(bytes.len()) {
                break;
            }
            if let Some(byte) = (flipped / 8)
                .checked_sub(sent)
                .and_then(|at| bytes.get_mut(at))
            {
                *byte ^= 1 << (flipped % 8);
            }
            sent += bytes.len();
            bytes = ends[rank].step(&Identity { secret, rank }, &bytes);
        }
        ends.map(|end| matches!(end, Handshake::Done { .. }))
    }

    #[test]
    fn no_changed_bit_goes_unnoticed() {
        let to_acceptor = 8 * (MAGIC.len() + NONCE + size_of::<u32>() + NONCE + TAG);
        let all = to_acceptor + 8 * TAG;
        for flipped in 0..=all {
            assert_eq!(
                shake(flipped),
                [flipped == all, flipped >= to_acceptor],
                "bit {flipped}"
            );
        }
    }
}
