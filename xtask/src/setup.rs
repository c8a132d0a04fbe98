//! Installs what a task needs and the machine lacks: system packages with apt, wheels with the
//! logic of `nccl fetch`.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nccl_cli::fetch::{Arch, Cache, DOCA_HEADERS, Release};
use nccl_sys::Version;
use nccl_sys::device::v2_32;

use crate::execute;

/// The releases whose device API is supported.
pub const DEVICE_API_RELEASES: [Version; 3] =
    [Version::MINIMUM, DOCA_HEADERS, *v2_32::VERSIONS.end()];

pub const AARCH64_LINKER: &str = "aarch64-linux-gnu-gcc";

/// Something that comes from the system's packages.
#[derive(Clone, Copy)]
pub enum Tool {
    /// Whichever MPI the `mpi` crate builds with.
    Mpi,
    /// The launchers of both MPIs, which the rendezvous is tested under.
    Launchers,
    /// What makes hosts of namespaces, and Slurm to run on them.
    Cluster,
    /// The linker for the loopback plugin, which even a type-check of the command builds.
    Aarch64Linker,
    Libclang,
    /// nvcc's host compiler.
    Cxx,
    Pip,
}

impl Tool {
    fn is_installed(self) -> bool {
        match self {
            Self::Mpi => has("mpicc") && has("mpirun"),
            Self::Launchers => has("mpirun.openmpi") && has("mpirun.mpich"),
            Self::Cluster => ["ip", "munged", "openssl", "slurmctld", "slurmd", "srun"]
                .into_iter()
                .all(has),
            Self::Aarch64Linker => has(AARCH64_LINKER),
            Self::Libclang => {
                let exists =
                    |pattern| glob::glob(pattern).is_ok_and(|mut found| found.next().is_some());
                std::env::var_os("LIBCLANG_PATH").is_some_and(|path| !path.is_empty())
                    || ["/usr/lib/llvm-*/lib/libclang.so", "/usr/lib*/libclang.so*"]
                        .into_iter()
                        .any(exists)
            }
            Self::Cxx => has("g++"),
            Self::Pip => Command::new("python3")
                .args(["-c", "import pip"])
                .output()
                .is_ok_and(|output| output.status.success()),
        }
    }

    fn debian_packages(self) -> &'static [&'static str] {
        match self {
            Self::Mpi => &["libopenmpi-dev", "openmpi-bin", "pkg-config"],
            Self::Launchers => &["openmpi-bin", "mpich"],
            Self::Cluster => &[
                "iproute2",
                "munge",
                "openssl",
                "slurmctld",
                "slurmd",
                "slurm-client",
            ],
            Self::Aarch64Linker => &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
            Self::Libclang => &["libclang-dev"],
            Self::Cxx => &["g++"],
            Self::Pip => &["python3-pip"],
        }
    }
}

fn has(program: &str) -> bool {
    which::which(program).is_ok()
}

pub fn install(tools: &[Tool]) -> Result<()> {
    let missing = tools.iter().filter(|tool| !tool.is_installed());
    let packages: Vec<&str> = missing
        .flat_map(|tool| tool.debian_packages())
        .copied()
        .collect();
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    eprintln!("installing {names} with apt");
    // A stale list or one broken source need not stop the install, which has the last word.
    if let Err(error) = execute(apt_get().arg("update")) {
        eprintln!("warning: {error:#}");
    }
    execute(
        apt_get()
            .args(["install", "--yes", "--no-install-recommends"])
            .args(packages),
    )
    .with_context(|| format!("install {names}, or your system's equivalents, and try again"))
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

fn apt_get() -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
        "-oDPkg::Lock::Timeout=300",
    ]);
    command.stdin(Stdio::null()).stdout(io::stderr());
    command
}

/// What building with the `mpi` feature needs.
pub fn mpi() -> Result<()> {
    install(&[Tool::Mpi, Tool::Libclang])
}

/// What building with the `kernels` feature needs: nvcc, and the headers of each supported release.
pub fn kernels() -> Result<()> {
    install(&[Tool::Cxx])?;
    cache_for(nccl_sys::cache::cuda_dir())?.nvcc(Arch::host()?)?;
    DEVICE_API_RELEASES
        .into_iter()
        .try_for_each(|version| nccl(version).map(drop))
}

/// What building the workspace with all its features needs.
pub fn all_features() -> Result<()> {
    mpi()?;
    kernels()
}

/// The folder of a fetched NCCL.
pub fn nccl(version: Version) -> Result<PathBuf> {
    let release = Release::for_host(version)?;
    cache_for(nccl_sys::cache::nccl_dir(version, release.cuda))?.nccl(release)
}

/// The user's cache, with pip at hand if `entry` has yet to be fetched.
fn cache_for(entry: Option<PathBuf>) -> Result<Cache> {
    if !entry.is_some_and(|entry| entry.exists()) {
        install(&[Tool::Pip])?;
    }
    Cache::user()
}
