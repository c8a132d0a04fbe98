//! Downloads, checks and unpacks one wheel.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::Arch;
use crate::note;

/// The tags of the pinned wheels. Naming them lets pip download for another machine.
const PLATFORMS: [&str; 3] = ["manylinux2014", "manylinux_2_18", "manylinux_2_27"];

#[derive(Debug)]
pub(super) struct Wheel {
    pub package: &'static str,
    pub version: &'static str,
    pub arch: Arch,
    pub sha256: String,
}

impl Wheel {
    /// Downloads into a new folder under `scratch`, and returns the file once its hash is right.
    ///
    /// It goes through pip so that the site's mirror, proxy and certificates apply.
    pub fn download(&self, scratch: &Path) -> Result<PathBuf> {
        let requirement = format!("{}=={}", self.package, self.version);
        let folder = scratch.join(self.package);
        note!("downloading {requirement} for {}", self.arch.name());
        let status = Command::new("python3")
            .args(["-m", "pip", "download", "--no-deps", "--only-binary=:all:"])
            .args(["--no-cache-dir", "--disable-pip-version-check"])
            .args(PLATFORMS.map(|platform| format!("--platform={platform}_{}", self.arch.name())))
            .arg("--dest")
            .arg(&folder)
            .arg(&requirement)
            .env("TMPDIR", scratch)
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .status()
            .context("cannot run python3; install Python and pip, or pass a wheel with --wheel")?;
        ensure!(
            status.success(),
            "pip could not download {requirement} ({status}). With no network, download the wheel \
             elsewhere and pass it with --wheel"
        );
        let file = fs::read_dir(&folder)?
            .next()
            .context("pip saved no file")??
            .path();
        self.check(&file, &sha256(&file)?)?;
        Ok(file)
    }

    pub fn check(&self, file: &Path, actual: &str) -> Result<()> {
        ensure!(
            actual == self.sha256,
            "{} is not {} {} for {}, or is damaged: its SHA-256 is {actual}, expected {}",
            file.file_name().unwrap_or_default().display(),
            self.package,
            self.version,
            self.arch.name(),
            self.sha256
        );
        Ok(())
    }
}

pub(super) fn sha256(file: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    File::open(file)
        .and_then(|mut contents| io::copy(&mut contents, &mut hasher))
        .with_context(|| format!("cannot read {}", file.display()))?;
    Ok(hex::encode(hasher.finalize()))
}

/// Writes the files that the wheel holds under `prefix` to `folder`.
pub(super) fn unpack(file: &Path, prefix: &str, folder: &Path) -> Result<()> {
    note!(
        "unpacking {}",
        file.file_name().unwrap_or_default().display()
    );
    let mut archive = zip::ZipArchive::new(BufReader::new(File::open(file)?))?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = entry
            .enclosed_name()
            .with_context(|| format!("{} leads out of the wheel", entry.name()))?;
        let (Ok(relative), true) = (name.strip_prefix(prefix), entry.is_file()) else {
            continue;
        };
        ensure!(
            !relative.iter().any(|part| part == ".."),
            "{} leads out of {prefix}",
            entry.name()
        );
        let path = folder.join(relative);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        // The wheels let only the owner run nvcc, which would not do for a shared cache.
        let executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
        let mut output = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(if executable { 0o777 } else { 0o666 })
            .open(&path)?;
        io::copy(&mut entry, &mut output)?;
        output.sync_data()?;
    }
    Ok(())
}
