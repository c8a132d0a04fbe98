//! What the tests share. `cargo xtask test` runs them on a GPU if there is one, and else on the simulator.

pub mod errors;
pub mod gpu;
pub mod jobs;
#[cfg(feature = "kernels")]
pub mod kernels;
pub mod numbers;
pub mod pool;
pub mod report;
pub mod schedule;
