//! Fills the cache so that a folder in it is either whole or absent.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nccl_sys::cache;

use super::wheel::{Wheel, unpack};
use super::{Arch, Release, pins};
use crate::note;

/// A folder laid out as [`nccl_sys::cache`] describes.
#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// The cache that programs search.
    pub fn user() -> Result<Self> {
        Self::at(&cache::root().context("there is no cache folder; set NCCL_RS_CACHE")?)
    }

    /// A cache at `root`, which need not exist yet.
    pub fn at(root: &Path) -> Result<Self> {
        Ok(Self {
            root: std::path::absolute(root)?,
        })
    }

    /// The folder of an NCCL, fetched first if it is not there.
    pub fn nccl(&self, release: Release) -> Result<PathBuf> {
        self.nccl_from(release, &release.wheel()?, None)
    }

    /// `local` is a copy of the wheel whose hash has been checked.
    pub(super) fn nccl_from(
        &self,
        release: Release,
        wheel: &Wheel,
        local: Option<&Path>,
    ) -> Result<PathBuf> {
        let name = cache::nccl_dir_name(release.version, release.cuda, release.arch.name());
        let library = "lib/libnccl.so.2";
        if local.is_some() && self.root.join(&name).join(library).exists() {
            note!(
                "{name} is there already and is kept; delete it to unpack this wheel in its place"
            );
        }
        self.entry(&name, library, |scratch, folder| {
            let file = local.map_or_else(|| wheel.download(scratch), |file| Ok(file.to_owned()))?;
            unpack(&file, "nvidia/nccl", folder)
        })
    }

    /// The folder of nvcc and CUDA's headers, fetched first if it is not there.
    pub fn nvcc(&self, arch: Arch) -> Result<PathBuf> {
        self.entry(
            &cache::cuda_dir_name(arch.name()),
            "bin/nvcc",
            |scratch, folder| {
                pins::compiler(arch)
                    .iter()
                    .try_for_each(|wheel| unpack(&wheel.download(scratch)?, "nvidia/cu13", folder))
            },
        )
    }

    /// Unless the entry is there, has `fill` make it under a hidden name and then renames it.
    fn entry(
        &self,
        name: &str,
        main_file: &str,
        fill: impl FnOnce(&Path, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.root.join(name);
        let is_there = || entry.join(main_file).exists();
        let make = || {
            fs::create_dir_all(&self.root)?;
            let lock = self.lock(name)?;
            if is_there() {
                return Ok(());
            }
            let prefix = format!(".{name}.partial");
            if lock.is_some() {
                self.remove_leftovers(&prefix)?;
            }
            let scratch = tempfile::Builder::new()
                .prefix(&prefix)
                .tempdir_in(&self.root)?;
            let folder = scratch.path().join(name);
            fill(scratch.path(), &folder)?;
            ensure!(
                folder.join(main_file).exists(),
                "the wheel has no {main_file}"
            );
            if entry.exists() && !is_there() {
                // Something has deleted files from it, as cleaners of scratch space do.
                fs::remove_dir_all(&entry)?;
            }
            match fs::rename(&folder, &entry) {
                Err(error) if !is_there() => Err(error.into()),
                _ => Ok(()),
            }
        };
        if !is_there() {
            make().with_context(|| format!("cannot fetch {}", entry.display()))?;
        }
        Ok(entry)
    }

    /// Gives `None` on a file system without locks, such as some Lustre mounts. Concurrent fetches
    /// there repeat the work, and the first rename wins.
    fn lock(&self, name: &str) -> Result<Option<File>> {
        let file = File::create(self.root.join(format!(".{name}.lock")))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                note!("waiting for another fetch of {name}");
                file.lock()?;
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        Ok(Some(file))
    }

    /// Removes what fetches that were cut off left behind.
    fn remove_leftovers(&self, prefix: &str) -> Result<()> {
        for entry in fs::read_dir(&self.root)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                // They only take up room, so one that cannot be removed is no obstacle.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }
}
