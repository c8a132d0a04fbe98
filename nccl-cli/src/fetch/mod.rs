//! `nccl fetch`: gets NVIDIA's pinned wheels into the cache.

mod cache;
mod pins;
mod wheel;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nccl_sys::Version;

pub use cache::Cache;
pub use pins::{Arch, Release};

use crate::note;

/// The first release whose wheel has the DOCA headers, which kernels for 2.28.7 borrow.
pub const DOCA_HEADERS: Version = Version::new(2, 28, 9);

/// The options of `nccl fetch`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// The release: 2.28.7, 2.28.9, 2.30.7 or 2.32.7 [default: 2.28.7]
    #[arg(long)]
    version: Option<Version>,
    /// The major version of CUDA: 12 or 13 [default: to suit the driver, or 13 without one]
    #[arg(long, value_name = "MAJOR", value_parser = parse_cuda)]
    cuda: Option<u32>,
    /// The architecture of the machine that will run it [default: this machine's]
    #[arg(long, visible_alias = "arch", value_parser = Arch::parse)]
    target: Option<Arch>,
    /// Also get nvcc 13.0 and the headers that kernels need
    #[arg(long)]
    nvcc: bool,
    /// Unpack this NCCL wheel and do not download one
    #[arg(long, value_name = "FILE")]
    wheel: Option<PathBuf>,
    /// Expect this hash of the NCCL wheel in place of the pinned one, for a site's own build
    #[arg(long, value_name = "HEX", value_parser = parse_sha256)]
    sha256: Option<String>,
    /// The cache folder to fill [default: NCCL_RS_CACHE, or nccl-rs in the user's cache folder]
    #[arg(long, value_name = "DIR")]
    dest: Option<PathBuf>,
}

/// Fetches what `args` asks for, and prints each folder on standard output.
pub fn run(args: &Args) -> Result<()> {
    let cache = args.dest.as_deref().map_or_else(Cache::user, Cache::at)?;
    let local = args.wheel.as_deref();
    let local_sha256 = local.map(wheel::sha256).transpose()?;
    // A pinned wheel is known by its hash, whatever the file is called.
    let known = local_sha256.as_deref().and_then(Release::with_sha256);
    let release = Release {
        version: args
            .version
            .or(known.map(|known| known.version))
            .unwrap_or(Version::MINIMUM),
        cuda: args
            .cuda
            .or(known.map(|known| known.cuda))
            .map_or_else(cuda_for_driver, Ok)?,
        arch: args
            .target
            .or(known.map(|known| known.arch))
            .map_or_else(Arch::host, Ok)?,
    };
    let mut wheel = release.wheel()?;
    if let Some(sha256) = &args.sha256 {
        wheel.sha256.clone_from(sha256);
    }
    if let (Some(path), Some(actual)) = (local, &local_sha256) {
        wheel.check(path, actual)?;
    }

    let mut folders = vec![cache.nccl_from(release, &wheel, local)?];
    if release.version != Version::MINIMUM {
        note!(
            "of the fetched releases, programs load the oldest; to choose this one, set NCCL_RS_LIBRARY={}",
            folders[0].display()
        );
    }
    if args.nvcc {
        folders.push(cache.nvcc(release.arch)?);
        if release.version < DOCA_HEADERS {
            folders.push(cache.nccl(Release {
                version: DOCA_HEADERS,
                ..release
            })?);
        }
    }
    for folder in folders {
        writeln!(std::io::stdout(), "{}", folder.display())?;
    }
    Ok(())
}

impl Release {
    /// The wheel of `version` that suits this machine and its driver.
    pub fn for_host(version: Version) -> Result<Self> {
        Ok(Self {
            version,
            cuda: cuda_for_driver()?,
            arch: Arch::host()?,
        })
    }
}

fn cuda_for_driver() -> Result<u32> {
    let Ok(driver) = nccl_sys::driver_version() else {
        return Ok(nccl_sys::cache::CUDA_MAJORS[0]);
    };
    nccl_sys::cache::CUDA_MAJORS.into_iter().find(|&major| major <= driver.major).with_context(|| {
        format!("the driver supports only CUDA {driver}, and NCCL needs 12 or later; update it, or pass --cuda to fetch for another machine")
    })
}

fn parse_cuda(text: &str) -> Result<u32> {
    match text
        .trim()
        .trim_start_matches("cu")
        .split('.')
        .next()
        .map(str::parse)
    {
        Some(Ok(major)) if nccl_sys::cache::CUDA_MAJORS.contains(&major) => Ok(major),
        _ => bail!("expected 12 or 13"),
    }
}

fn parse_sha256(text: &str) -> Result<String> {
    let bytes = hex::decode(text.trim().trim_start_matches("sha256:")).unwrap_or_default();
    ensure!(bytes.len() == 32, "expected 64 hexadecimal digits");
    Ok(hex::encode(bytes))
}
