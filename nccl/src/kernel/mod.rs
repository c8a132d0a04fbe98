//! Launching users' kernels.

pub(crate) mod reserved;
pub(crate) mod status;
