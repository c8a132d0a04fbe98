//! The loopback GIN plugin, which the command carries inside itself.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use anyhow::{Context, Result};
use nccl_cli::note;
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The plugin as a file in memory, which needs no writable folder and leaves nothing behind.
pub struct Plugin(File);

impl Plugin {
    /// Gives the plugin if the ranks will load an NCCL that has its interface.
    pub fn if_it_fits() -> Result<Option<Self>> {
        // With no NCCL the ranks say so themselves, and a stand-in that states no version has no plugins.
        let Some(version) = nccl_sys::search::candidates()
            .find_map(|place| place.verdict.ok())
            .flatten()
        else {
            return Ok(None);
        };
        if (version.major, version.minor) != (2, 28) {
            note!(
                "the loopback GIN plugin is a development aid for NCCL 2.28, and is off with NCCL {version}"
            );
            return Ok(None);
        }
        let plugin = Self::unpack()
            .context("cannot set up the loopback plugin; --no-loopback leaves it off")?;
        note!("the loopback GIN plugin is on; --no-loopback leaves it off");
        Ok(Some(plugin))
    }

    fn unpack() -> Result<Self> {
        let mut file = File::from(memfd_create(
            nccl_loopback::FILE_NAME,
            MFdFlags::MFD_CLOEXEC,
        )?);
        file.write_all(nccl_loopback::LIBRARY)?;
        Ok(Self(file))
    }

    pub fn apply(&self, rank: &mut Command) {
        // Any of the user's processes can open this path while we live.
        let path = format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd());
        rank.env("NCCL_NET_PLUGIN", path);
        // Otherwise NCCL would pass over a plugin that fails to load, and silently lose GIN.
        rank.env("NCCL_NET", nccl_loopback::NETWORK_NAME);
    }
}
