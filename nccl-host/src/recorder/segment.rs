//! Memory that the ranks of a comm share, if they are on one host.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{fs, io, path::PathBuf};

use memmap2::MmapRaw;

use crate::wire::Id;

/// The words before the users' own. The first counts the ranks that have come.
const HEADER: usize = 16;

pub(super) struct Segment {
    map: MmapRaw,
    ranks: u64,
    path: PathBuf,
}

impl Segment {
    /// Maps `words` zeros. The file is removed once all ranks have it, so a killed job leaves none.
    pub fn join(comm: Id, ranks: usize, words: usize) -> io::Result<Self> {
        let path = PathBuf::from(format!("/dev/shm/nccl-rs-{comm:016x}"));
        let file = open_private(&path, 8 * (HEADER + words) as u64)?;
        let (map, ranks) = (MmapRaw::map_raw(&file)?, ranks as u64);
        let segment = Self { map, ranks, path };
        if segment.all()[0].fetch_add(1, SeqCst) + 1 == ranks {
            fs::remove_file(&segment.path)?;
        }
        Ok(segment)
    }

    /// False for good if the ranks have different folders, as in separate containers.
    pub fn is_shared_by_all(&self) -> bool {
        self.all()[0].load(SeqCst) == self.ranks
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        &self.all()[HEADER..]
    }

    #[inline]
    #[allow(unsafe_code)]
    fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`. Only this user can
        // open the file, and every rank uses it through atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.is_shared_by_all() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(target_os = "linux")]
fn open_private(path: &std::path::Path, bytes: u64) -> io::Result<fs::File> {
    use rustix::fs::{FallocateFlags, Mode, OFlags};

    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    if rustix::fs::fstat(&file)?.st_uid != rustix::process::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // Now, because touching a page that a full folder cannot give would kill the process.
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes).inspect_err(|_| {
        let _ = fs::remove_file(path);
    })?;
    Ok(file.into())
}

#[cfg(not(target_os = "linux"))]
fn open_private(_: &std::path::Path, _: u64) -> io::Result<fs::File> {
    Err(io::ErrorKind::Unsupported.into())
}
