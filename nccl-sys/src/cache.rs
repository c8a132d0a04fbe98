//! Where `nccl fetch` keeps NVIDIA's wheels. A folder that exists there is complete.

use std::path::PathBuf;

use crate::Version;

/// The releases that `nccl fetch` can get, in the order in which the search prefers them.
pub const VERSIONS: [Version; 4] = [
    Version::MINIMUM,
    Version::new(2, 28, 9),
    Version::new(2, 30, 7),
    Version::new(2, 32, 7),
];

/// The major versions of CUDA that NCCL's wheels are built for, the preferred one first.
pub const CUDA_MAJORS: [u32; 2] = [13, 12];

/// `NCCL_RS_CACHE`, or else `nccl-rs` in the user's cache folder. `None` if the user has no home.
pub fn root() -> Option<PathBuf> {
    crate::env_path("NCCL_RS_CACHE").or_else(|| Some(dirs::cache_dir()?.join("nccl-rs")))
}

/// The folder that holds `lib` and `include` of an NCCL for this machine, once it is fetched.
pub fn nccl_dir(version: Version, cuda_major: u32) -> Option<PathBuf> {
    Some(root()?.join(nccl_dir_name(version, cuda_major, std::env::consts::ARCH)))
}

/// The folder that holds `bin`, `include`, `nvvm` and `lib` of nvcc, once it is fetched.
pub fn cuda_dir() -> Option<PathBuf> {
    Some(root()?.join(cuda_dir_name(std::env::consts::ARCH)))
}

/// The last component of [`nccl_dir`], for any architecture.
pub fn nccl_dir_name(version: Version, cuda_major: u32, arch: &str) -> String {
    format!("nccl-{version}-cu{cuda_major}-{arch}")
}

/// The last component of [`cuda_dir`], for any architecture.
pub fn cuda_dir_name(arch: &str) -> String {
    format!("cuda-13.0-{arch}")
}
