//! Compiles CUDA C++ kernels that use NCCL's device API, and generates their typed launchers.
//!
//! ```no_run
//! // build.rs
//! nccl_device::Build::new().file("kernels/ring.cu").compile("ring");
//! ```
//!
//! The program then says `nccl::include_kernels!(unsafe mod ring);`. Kernels may include
//! `<nccl_rs.cuh>` for this crate's helpers, or `<nccl_device.h>` for NCCL's API alone.
//!
//! Building needs nvcc and NCCL's headers, which `nccl fetch --nvcc` gets, but no GPU. These
//! variables stand in for settings that the build script leaves open:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NVCC`, `CUDA_HOME` | The compiler, or its toolkit |
//! | `NCCL_RS_KERNEL_ARCHS` | Architectures, such as `90` or `80,90a` |
//! | `NCCL_RS_KERNEL_NCCL` | Releases of NCCL or folders of headers, such as `2.28.7,2.32.7` |

#![forbid(unsafe_code)]

mod build;
mod error;
mod generate;
mod signature;

// For `nccl doctor`, which reports what a build would find. They are no part of the API.
#[doc(hidden)]
pub mod cargo;
#[doc(hidden)]
pub mod headers;
#[doc(hidden)]
pub mod nvcc;

pub use build::Build;
pub use error::Error;

type Result<T> = std::result::Result<T, Error>;
