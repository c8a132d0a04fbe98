//! Why NCCL or the CUDA driver could not be loaded.

use std::path::PathBuf;

use crate::search::Candidate;
use crate::{CudaVersion, Version};

/// NCCL or the CUDA driver could not be loaded, or lacks something.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// No place in the search holds a library that serves.
    #[error(
        "found no NCCL {} or later. Tried:\n{}Run `nccl fetch` (from the nccl-cli crate) to get \
         one, or set NCCL_RS_LIBRARY to the path of one.",
        Version::MINIMUM,
        .tried.iter().map(|place| format!("  {place}\n")).collect::<String>()
    )]
    NotFound {
        /// Each place, in the order of the search.
        tried: Vec<Candidate>,
    },
    /// The library that the user named does not serve.
    #[error(
        "cannot use {}, named by NCCL_RS_LIBRARY or `load_from`: {why}. Name NCCL {} or later, \
         or name none and run `nccl fetch`.",
        .path.display(),
        Version::MINIMUM
    )]
    Named {
        /// The path that was named.
        path: PathBuf,
        /// What is wrong with it.
        why: Rejection,
    },
    /// A particular library was asked for after another had been loaded.
    #[error("cannot load {}: this process already uses {}", .wanted.display(), .loaded.display())]
    AlreadyLoaded {
        /// The path that was named.
        wanted: PathBuf,
        /// The library in use.
        loaded: PathBuf,
    },
    /// [`load_resident`](crate::load_resident) found no NCCL in the process.
    #[error(
        "this process has not loaded {}, so it has no comm to borrow. An NCCL that is linked \
         statically cannot be reached.",
        crate::loader::FILE_NAME
    )]
    NoneResident,
    /// The NCCL that other code has loaded does not serve.
    #[error("cannot use {}, which this process has loaded: {why}", .path.display())]
    Resident {
        /// Its file.
        path: PathBuf,
        /// What is wrong with it.
        why: Rejection,
    },
    /// The loaded NCCL is from before what was asked for.
    #[error("this needs NCCL {needed} or later, but {loaded} is loaded")]
    TooOld {
        /// The release in use.
        loaded: Version,
        /// The first release that has it.
        needed: Version,
    },
    /// The loaded NCCL does not have the device API that was asked for.
    #[error("NCCL {loaded} is loaded, but this needs the device API of NCCL {needed}")]
    OtherDeviceApi {
        /// The release in use.
        loaded: Version,
        /// The release whose layouts were asked for.
        needed: Version,
    },
    /// NCCL or the driver lacks a function.
    #[error("{library} has no function {symbol}; a newer release is needed")]
    MissingSymbol {
        /// The library and its version.
        library: String,
        /// The function's C name.
        symbol: String,
    },
    /// The CUDA driver's library is not installed.
    #[error(
        "cannot load the CUDA driver ({0}). Install NVIDIA's driver or, in a container, give it \
         the GPUs (`docker run --gpus all`)."
    )]
    NoDriver(String),
    /// The CUDA driver is installed but does not work.
    #[error("the CUDA driver does not work: {call} gave {name} ({code}). Check `nvidia-smi`.")]
    Driver {
        /// The function that failed.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's name for that result.
        name: String,
    },
}

/// Why one place in the search was passed over.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// The place does not apply, for instance because its variable is not set.
    #[error("{0}")]
    Absent(&'static str),
    /// There is no library at the path.
    #[error("no such file")]
    NoFile,
    /// The library is older than [`Version::MINIMUM`].
    #[error("it is NCCL {0}, older than {min}", min = Version::MINIMUM)]
    TooOld(Version),
    /// The library was built for a newer CUDA than the driver supports.
    #[error("it is built for CUDA {needed}, and the driver supports only CUDA {driver}")]
    NeedsNewerDriver {
        /// The major version that the library was built with.
        needed: u32,
        /// What the driver supports.
        driver: CudaVersion,
    },
    /// The library lacks one of the bound functions.
    #[error("it has no function {0}")]
    MissingSymbol(&'static str),
    /// The file cannot be read or loaded.
    #[error("{0}")]
    Unusable(String),
}
