//! Versions of NCCL and of the CUDA driver.

use std::fmt;
use std::str::FromStr;

/// A release of NCCL, such as 2.28.7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 2 of 2.28.7.
    pub major: u32,
    /// The 28 of 2.28.7.
    pub minor: u32,
    /// The 7 of 2.28.7.
    pub patch: u32,
}

impl Version {
    /// The release that the bindings come from, and the oldest that is loaded.
    pub const MINIMUM: Self = Self::from_code(crate::NCCL_VERSION_CODE);

    /// The release `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }

    /// Decodes what `ncclGetVersion` reports.
    pub const fn from_code(code: i32) -> Self {
        let code = if code < 0 { 0 } else { code as u32 };
        let scale = if code < 10_000 { 1_000 } else { 10_000 };
        Self::new(code / scale, code % scale / 100, code % 100)
    }

    /// The number that `ncclGetVersion` reports, such as 22807.
    #[doc(alias = "NCCL_VERSION")]
    pub const fn code(self) -> i32 {
        let scale = if self.major <= 2 && self.minor <= 8 {
            1_000
        } else {
            10_000
        };
        (self.major * scale + self.minor * 100 + self.patch) as i32
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Text that is not a [`Version`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("expected a version such as 2.28.7, got {0:?}")]
pub struct ParseVersionError(String);

impl FromStr for Version {
    type Err = ParseVersionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts: Result<Vec<u8>, _> = text.trim().split('.').map(str::parse).collect();
        match parts.as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self::new(major.into(), minor.into(), patch.into())),
            _ => Err(ParseVersionError(text.to_owned())),
        }
    }
}

/// The newest CUDA that a driver supports, such as 13.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CudaVersion {
    /// The 12 of 12.8.
    pub major: u32,
    /// The 8 of 12.8.
    pub minor: u32,
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
