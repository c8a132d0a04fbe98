//! The wheels that can be fetched, each pinned by its hash in `pins.txt`.

use anyhow::{Context, Result, bail};
use nccl_sys::{Version, cache};

use super::wheel::Wheel;

/// An architecture that NVIDIA builds wheels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// x86-64.
    X86_64,
    /// 64-bit Arm, as in Grace.
    Aarch64,
}

impl Arch {
    /// This machine's.
    pub fn host() -> Result<Self> {
        Self::parse(std::env::consts::ARCH)
    }

    /// Takes a name such as `aarch64` or `arm64`, or a whole target triple.
    pub(super) fn parse(text: &str) -> Result<Self> {
        match text
            .trim()
            .to_lowercase()
            .replace("x86-64", "x86_64")
            .split('-')
            .next()
        {
            Some("x86_64" | "amd64") => Ok(Self::X86_64),
            Some("aarch64" | "arm64") => Ok(Self::Aarch64),
            _ => bail!("there are wheels for x86_64 and aarch64, but none for {text:?}"),
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

/// One build of NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// NCCL's version.
    pub version: Version,
    /// The major version of CUDA that it is built for.
    pub cuda: u32,
    /// The architecture that it is built for.
    pub arch: Arch,
}

impl Release {
    pub(super) fn wheel(self) -> Result<Wheel> {
        pins()
            .find(|pin| Self::of(pin) == Some(self))
            .with_context(|| {
                let known = cache::VERSIONS
                    .map(|version| version.to_string())
                    .join(", ");
                format!(
                    "NCCL {} cannot be fetched; choose one of {known}",
                    self.version
                )
            })
    }

    pub(super) fn with_sha256(sha256: &str) -> Option<Self> {
        Self::of(&pins().find(|pin| pin.sha256 == sha256)?)
    }

    fn of(wheel: &Wheel) -> Option<Self> {
        Some(Self {
            version: wheel.version.parse().ok()?,
            cuda: wheel.package.strip_prefix("nvidia-nccl-cu")?.parse().ok()?,
            arch: wheel.arch,
        })
    }
}

/// The wheels that together make up nvcc and CUDA's headers.
pub(super) fn compiler(arch: Arch) -> Vec<Wheel> {
    pins()
        .filter(|pin| pin.arch == arch && Release::of(pin).is_none())
        .collect()
}

fn pins() -> impl Iterator<Item = Wheel> {
    include_str!("pins.txt").lines().filter_map(|line| {
        let mut fields = line.split_whitespace();
        Some(Wheel {
            package: fields.next()?,
            version: fields.next()?,
            arch: Arch::parse(fields.next()?).ok()?,
            sha256: fields.next()?.to_owned(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_release_that_the_search_knows_has_a_pin_of_its_own() {
        for arch in [Arch::X86_64, Arch::Aarch64] {
            assert_eq!(compiler(arch).len(), 5);
            for version in cache::VERSIONS {
                for cuda in cache::CUDA_MAJORS {
                    let release = Release {
                        version,
                        cuda,
                        arch,
                    };
                    let sha256 = release.wheel().unwrap().sha256;
                    assert_eq!(hex::decode(&sha256).unwrap().len(), 32);
                    assert_eq!(Release::with_sha256(&sha256), Some(release));
                }
            }
        }
    }
}
