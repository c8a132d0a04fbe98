//! NCCL's collectives on [candle](candle_core)'s CUDA tensors.
//!
//! ```no_run
//! use candle_core::Tensor;
//! use nccl_candle::{Op, TensorComm};
//!
//! fn main() -> candle_core::Result<()> {
//!     let comm = TensorComm::from_env()?;
//!     let mine = Tensor::full(comm.rank() as f32, (2, 3), comm.device())?;
//!     let sum = comm.all_reduce(&mine, Op::Sum)?;
//!     println!("{}", comm.to_cpu(&sum)?);
//!     Ok(())
//! }
//! ```
//!
//! A [`TensorComm`] queues its work on candle's own stream, between the model's kernels.
//! [`Backward`] says how gradients pass through it, and [`DataParallel`] averages those of a model
//! that every rank holds.

mod backward;
mod collectives;
mod comm;
mod data_parallel;
mod error;
mod in_place;
mod launch;
mod storage;

pub use backward::Backward;
pub use comm::{TensorComm, config};
pub use data_parallel::DataParallel;
pub use error::{Error, failure};
pub use nccl::Op;
pub use {nccl, nccl_fast};

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
