//! An NCCL 2.28 network and GIN plugin for ranks on one Linux host, so that GIN programs can be
//! developed and tested without InfiniBand.
//!
//! # Carrying the plugin in a program
//!
//! Depend on this crate. [`LIBRARY`] holds the finished shared library, also after a plain
//! `cargo install`. Write it to a file, and name that file in every rank's `NCCL_NET_PLUGIN`:
//!
//! ```
//! let folder = tempfile::tempdir()?;
//! let plugin = folder.path().join(nccl_loopback::FILE_NAME);
//! std::fs::write(&plugin, nccl_loopback::LIBRARY)?;
//!
//! let mut rank = std::process::Command::new("my-program");
//! rank.env("NCCL_NET_PLUGIN", &plugin);
//! rank.env("NCCL_NET", nccl_loopback::NETWORK_NAME);
//! # std::io::Result::Ok(())
//! ```
//!
//! NCCL splits that path at commas and ignores it if it is longer than 254 bytes. The file must
//! not be rewritten in place while a rank has it loaded. `NCCL_NET` is optional: it turns a plugin
//! that did not load into an error, where NCCL would otherwise use its own sockets and lose GIN.
//!
//! # How it works
//!
//! Every connection is a one-way Unix socket in the abstract namespace. The plugin starts no
//! thread: NCCL's proxy threads drive it through [`NET_PLUGIN`] and [`GIN_PLUGIN`]. It uses the
//! standard library alone, and opens the CUDA driver only when GIN is first used.

pub mod abi;
mod adapter;
mod error;
mod gin;
mod net;
mod registry;
mod socket;

pub use gin::GIN_PLUGIN;
pub use net::NET_PLUGIN;

/// The plugin as a shared library for the target being built, optimised and stripped.
#[cfg(not(embedded))]
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libnccl_loopback.so"));

/// The usual name of a file that holds [`LIBRARY`].
pub const FILE_NAME: &str = "libnccl_loopback.so";

/// The network's name in NCCL's log and in `NCCL_NET`.
pub const NETWORK_NAME: &str = match adapter::NAME.to_str() {
    Ok(name) => name,
    Err(_) => unreachable!(),
};
