//! A safe API over NVIDIA's NCCL.
//!
//! ```no_run
//! use nccl::{Comm, Op};
//!
//! fn main() -> nccl::Result<()> {
//!     let comm = Comm::from_env()?;
//!     let stream = comm.stream();
//!     let mine = stream.clone_htod(&[comm.rank() as f32; 1024])?;
//!     let mut sum = stream.alloc_zeros::<f32>(1024)?;
//!     comm.all_reduce(&mine, &mut sum, Op::Sum)?;
//!     comm.wait()?;
//!     println!("{} of {}: {}", comm.rank(), comm.size(), stream.clone_dtoh(&sum)?[0]);
//!     Ok(())
//! }
//! ```
//!
//! A [`Comm`] is one rank's end of a communicator. Its collectives queue work on a CUDA stream and
//! return; [`Comm::wait`] says whether the work succeeded. They take cudarc's slices and views,
//! this crate's [`Buffer`], or a framework's own memory through [`DeviceMemory`].
//!
//! libnccl and the CUDA driver are loaded when the first comm is made, so building needs neither.

mod background;
mod comm;
mod config;
mod cuda;
mod element;
mod enqueue;
mod environment;
mod error;
mod graph;
mod guard;
mod kernel;
mod library;
mod memory;
mod op;
mod poller;
mod quirks;
mod symmetric;

use nccl_host::log;

pub use comm::*;
pub use config::{Config, CtaPolicy};
pub use element::{DType, Dynamic, Element, ElementType};
pub use enqueue::{Group, InGroup, estimate, group};
pub use environment::SHARED_GPU_VARIABLES;
pub use error::{Error, NcclError, Result};
pub use graph::{Capture, Captured, Graph, capture};
pub use kernel::Grid;
#[doc(hidden)]
pub use kernel::rt as kernel_rt;
pub use library::{device_count, version};
pub use memory::{
    Access, AsDType, Buffer, DeviceMemory, KernelArg, Local, Source, SplitError, Target, View,
    ViewMut,
};
pub use nccl_host::{Cause, Failure, UniqueId};
pub use nccl_sys::Version;
pub use op::{Op, Reduction, Scalar};
pub use symmetric::{
    Capabilities, DevComm, LowLatency, Multimem, Requirements, Resource, Support, Symmetric, Team,
    Window, WindowSource, WindowTarget,
};
pub use {cudarc, float8, half, nccl_sys as sys};

#[cfg(feature = "mpi")]
pub use mpi;
