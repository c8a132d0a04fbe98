//! The plugin, driven through its C tables with a fake CUDA driver.

mod calls;
mod gin;
mod gin_faults;
mod gpu;
mod net;
mod process;
