//! Everything that the ranks of an NCCL job say to each other outside NCCL: finding each other,
//! comparing their calls, naming a rank that fails and going on without it. It needs no GPU.
//!
//! Programs use it through the `nccl` crate.
//!
//! ```
//! use nccl_host::{Channel, Options, Placement};
//!
//! let channel = Channel::from_placement(&Placement::from_env()?, &Options::default())?;
//! let greetings = channel.all_gather("greeting", b"hello")?;
//! assert_eq!(greetings.len(), channel.size());
//! # Ok::<(), nccl_host::Error>(())
//! ```

#![deny(unsafe_code)]

mod call;
mod channel;
mod clock;
mod digest;
mod engine;
mod error;
mod exit;
mod failure;
#[doc(hidden)]
pub mod log;
mod net;
mod node;
mod options;
mod placement;
mod process;
mod recorder;
mod rendezvous;
#[cfg(test)]
mod simulation;
pub mod trace;
mod unique_id;
mod vars;
mod wire;

pub use call::{Call, CallKind, Memory, Place};
pub use channel::Channel;
pub use clock::Stopwatch;
pub use engine::LaneKey;
pub use error::Error;
pub use exit::leave_all;
pub use failure::{Cause, Failure, RankCall};
#[doc(hidden)]
pub use net::public_address;
pub use options::Options;
pub use placement::{Launcher, Placement};
#[doc(hidden)]
pub use process::process_token;
pub use recorder::{Mark, Receipt, Recorder};
pub use rendezvous::MAX_RANKS;
pub use unique_id::UniqueId;
