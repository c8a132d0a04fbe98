//! The host channel as its users see it: ranks as threads, and as processes that are killed and
//! stopped. Everything listens on loopback.

#![cfg(target_os = "linux")]

mod failures;
mod family;
mod growing;
mod job;
mod matching;
mod meeting;
mod partition;
mod placement;
mod processes;
mod recovery;
mod rejoining;
mod support;
mod traces;
