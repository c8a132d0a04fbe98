//! The simulator's own tests. Each runs in child processes that load it as users' programs do.

#![cfg(target_os = "linux")]

#[macro_use]
mod harness;

mod collectives;
mod device_api;
mod driver;
mod failures;
mod misuse;
