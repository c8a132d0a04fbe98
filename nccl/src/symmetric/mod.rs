//! Symmetric memory and device communicators: what users' kernels communicate through.
//!
//! Making one of these is collective, and whatever NCCL needs to be equal is compared first.
//! Dropping one only retires it; the `registry` reclaims it once every rank has.
//!
//! A launch takes from here: [`DevComm::parts`], for NCCL's struct, the status block and what was
//! reserved; [`DevComm::order`], whose write lease keeps launches on one devcomm in order and the
//! devcomm alive; and `WindowSource::nccl_window`, for a range's handle and offset. It then goes
//! through `Usage::new`, the buffers' leases and `enqueue::launch_kernel`.

mod capabilities;
mod dev_comm;
mod layout;
mod provision;
mod recycle;
mod registry;
mod requirements;
mod status_block;
mod team;
mod window;

pub use capabilities::{Capabilities, Support};
pub use dev_comm::{DevComm, LowLatency, Multimem, Resource};
pub(crate) use layout::RawDevComm;
pub(crate) use registry::Registry;
pub use requirements::Requirements;
pub use team::Team;
pub(crate) use window::WindowHandle;
pub use window::{Symmetric, Window, WindowSource, WindowTarget};
