//! The one path from a call to NCCL.
//!
//! `methods` and `send_recv` are what users call. Each has `describe` check its arguments and lease
//! its buffers into the `draft` of an `operation`. `launch` takes those, or a `group`'s, checks them
//! `together`, records them, gets their `clearance` and has `issue` make the C calls.

mod clearance;
mod describe;
mod describe_uneven;
mod draft;
mod group;
mod issue;
mod launch;
mod methods;
mod operation;
mod send_recv;
mod together;

pub use group::{Group, InGroup, estimate, group};
pub(crate) use launch::{Entered, enter_all, fail_all, launch_kernel};
pub(crate) use together::check_ranges;
