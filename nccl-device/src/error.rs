//! What can stop a build.

use std::io;
use std::path::{Path, PathBuf};

use nccl_sys::Version;

/// Why kernels could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// There is no compiler.
    #[error("cannot find nvcc: run `nccl fetch --nvcc`, or set CUDA_HOME or NVCC")]
    NoCompiler,
    /// NCCL's headers are missing.
    #[error(
        "cannot find the headers of {wanted}: run `nccl fetch --nvcc`, or name their folder in NCCL_RS_KERNEL_NCCL"
    )]
    NoHeaders {
        /// Which NCCL.
        wanted: String,
    },
    /// The headers are of a release whose device API this crate does not know.
    #[error("{} holds NCCL {version}, but kernels can be built for 2.28.7 to 2.28.9 and 2.32.7", folder.display())]
    UnknownLayout {
        /// Where they are.
        folder: PathBuf,
        /// Their release.
        version: Version,
    },
    /// The GDAKI backend cannot be compiled.
    #[error(
        "the headers in {} lack DOCA, without which kernels cannot use GIN's GDAKI backend: run \
         `nccl fetch --nvcc` to get it from NCCL 2.28.9, or give that backend up with `Build::gdaki(false)`",
        folder.display()
    )]
    NoDoca {
        /// Where the incomplete headers are.
        folder: PathBuf,
    },
    /// nvcc rejected a file.
    #[error("nvcc could not compile {} for NCCL {nccl}:\n{messages}", file.display())]
    Compile {
        /// The source.
        file: PathBuf,
        /// The release whose headers were used.
        nccl: Version,
        /// What nvcc printed.
        messages: String,
    },
    /// nvcc rejected a file that uses none of NCCL's headers.
    #[error("nvcc could not compile {}:\n{messages}", file.display())]
    CompileImage {
        /// The source.
        file: PathBuf,
        /// What nvcc printed.
        messages: String,
    },
    /// A kernel for which no launcher can be written.
    #[error("kernel `{kernel}` {reason}")]
    Kernel {
        /// Its C++ name.
        kernel: String,
        /// What stands in the way.
        reason: String,
    },
    /// nvcc's description of the kernels makes no sense.
    #[error("cannot read the kernels' signatures from nvcc's output: {0}")]
    DebugInfo(String),
    /// A file or program could not be used.
    #[error("{}: {source}", path.display())]
    Io {
        /// Which.
        path: PathBuf,
        /// Why.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |source| Self::Io { path, source }
    }
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        Self::DebugInfo(error.to_string())
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::DebugInfo(error.to_string())
    }
}
