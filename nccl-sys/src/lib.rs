//! Raw bindings to NVIDIA's NCCL 2.28.7, and the search for a library that serves them.
//!
//! Building needs no CUDA, NCCL or libclang. [`load`] finds the library at run time and resolves
//! every function at once, so a later call cannot fail for want of a symbol.
//!
//! ```no_run
//! let nccl = nccl_sys::load()?;
//! let mut id = nccl_sys::ncclUniqueId::default();
//! // SAFETY: `id` is valid for writes.
//! let result = unsafe { nccl.ncclGetUniqueId(&mut id) };
//! assert_eq!(result, nccl_sys::ncclResult_t::ncclSuccess);
//! # Ok::<(), nccl_sys::LoadError>(())
//! ```
//!
//! Types and constants keep their C names. The device API's structs at the crate root are those
//! of NCCL 2.28; [`device`] has one module for each layout. [`later`] has functions of newer releases.

pub mod cache;
pub mod device;
mod driver;
mod error;
mod initializers;
mod inspect;
#[allow(non_snake_case)]
pub mod later;
mod library;
mod loader;
pub mod search;
mod table;
mod version;

#[allow(missing_docs, nonstandard_style, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated {
    pub mod v2_28;
    pub mod v2_32;
}

pub use driver::{Driver, driver_version, probe_driver};
pub use error::{LoadError, Rejection};
pub use generated::v2_28::*;
pub use library::{Library, load, load_from, load_resident};
pub use version::{CudaVersion, ParseVersionError, Version};

/// Reads a path from the environment. A blank variable counts as unset.
#[doc(hidden)]
pub fn env_path(name: &str) -> Option<std::path::PathBuf> {
    let value = std::env::var_os(name)?;
    let value = value.to_str().map_or(&*value, |text| text.trim().as_ref());
    (!value.is_empty()).then(|| value.into())
}

/// Reads text from the environment, without the spaces around it. A blank variable counts as unset.
#[doc(hidden)]
pub fn env_text(name: &str) -> Option<String> {
    env_path(name).map(|value| value.to_string_lossy().into_owned())
}
