//! Authenticated TCP connections between ranks.

mod file_limit;
mod handshake;
mod interface;
mod link;
mod lobby;
mod mesh;
mod timer;

pub(crate) use file_limit::allow_connections;
pub(crate) use handshake::{Identity, Secret};
pub use interface::public_address;
pub(crate) use interface::{Network, listen_on_first_free};
pub(crate) use link::{End, Link};
pub(crate) use lobby::Lobby;
pub(crate) use mesh::{Event, Loss, Mesh};
pub(crate) use timer::FineTimer;
