//! The places where NCCL is looked for, in order. Searching loads no NCCL.
//!
//! ```
//! for candidate in nccl_sys::search::candidates() {
//!     println!("{candidate}");
//! }
//! ```

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use crate::inspect::inspect;
use crate::loader::{self, FILE_NAME};
use crate::{Rejection, Version, cache, env_path};

const SEARCH_PATH: &str = if cfg!(windows) {
    "PATH"
} else {
    "LD_LIBRARY_PATH"
};

/// What suggested a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// `NCCL_RS_LIBRARY` or [`load_from`](crate::load_from).
    Named,
    /// A library that this process has loaded already, such as PyTorch's.
    Process,
    /// `NCCL_HOME`.
    NcclHome,
    /// `LD_LIBRARY_PATH`, or `PATH` on Windows.
    SearchPath,
    /// The [`cache`] of `nccl fetch`.
    Fetched,
    /// The wheel in the active Python environment.
    Python,
    /// The dynamic loader's cache and default folders.
    System,
}

/// One place in the search, and what is there.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// What suggested the place.
    pub source: Source,
    /// The file, unless the source suggested none.
    pub path: Option<PathBuf>,
    /// The version that the file states, if it states one, or why it does not serve.
    pub verdict: Result<Option<Version>, Rejection>,
}

/// Every place in order, each examined only when the iterator reaches it.
///
/// [`load`](crate::load) takes the first that serves. When `NCCL_RS_LIBRARY` is set, that is the
/// only place.
pub fn candidates() -> impl Iterator<Item = Candidate> {
    use Source::*;
    let sources: &[Source] = match named() {
        Some(_) => &[Named],
        None => &[Process, NcclHome, SearchPath, Fetched, Python, System],
    };
    sources.iter().flat_map(|&source| {
        let (paths, if_none) = source.paths();
        let absent = paths.is_empty().then_some(Candidate {
            source,
            path: None,
            verdict: Err(Rejection::Absent(if_none)),
        });
        paths
            .into_iter()
            .map(move |path| Candidate::at(source, path))
            .chain(absent)
    })
}

pub(crate) fn named() -> Option<PathBuf> {
    env_path("NCCL_RS_LIBRARY")
}

/// The file that a named path means: itself, or the library in that folder or in its `lib`.
pub(crate) fn named_file(path: &Path) -> PathBuf {
    // Absolute, or the loader would search for a bare name and not open the file that we judged.
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    if path.is_dir() {
        under_prefix(&path)
    } else {
        path
    }
}

impl Candidate {
    pub(crate) fn at(source: Source, path: PathBuf) -> Self {
        let verdict = match inspect(&path) {
            // A loaded library serves even when its file has gone.
            Err(Rejection::NoFile) if source == Source::Process => Ok(None),
            verdict => verdict,
        };
        Self {
            source,
            path: Some(path),
            verdict,
        }
    }
}

impl Source {
    /// The files to try, and what to say if there is none.
    fn paths(self) -> (Vec<PathBuf>, &'static str) {
        match self {
            Self::Named => (
                Vec::from_iter(named().as_deref().map(named_file)),
                "not set",
            ),
            Self::Process => (Vec::from_iter(loader::already_loaded()), "none is loaded"),
            Self::NcclHome => (
                Vec::from_iter(env_path("NCCL_HOME").as_deref().map(under_prefix)),
                "not set",
            ),
            Self::SearchPath => (on_search_path(), "not set"),
            Self::Fetched => (fetched(), "no cache folder; set NCCL_RS_CACHE"),
            Self::Python => (python_wheels(), "no nvidia-nccl wheel is installed"),
            Self::System => (system(), "none is installed"),
        }
    }
}

fn under_prefix(prefix: &Path) -> PathBuf {
    let files = ["lib", "lib64", "bin", ""].map(|folder| prefix.join(folder).join(FILE_NAME));
    files
        .iter()
        .find(|file| file.exists())
        .unwrap_or(&files[0])
        .clone()
}

fn on_search_path() -> Vec<PathBuf> {
    env::split_paths(&env_path(SEARCH_PATH).unwrap_or_default())
        .filter(|folder| !folder.as_os_str().is_empty())
        .map(|folder| folder.join(FILE_NAME))
        .collect()
}

/// The copies that exist or, if none does, the place where the default one would be.
fn fetched() -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = cache::VERSIONS
        .into_iter()
        .flat_map(|version| cache::CUDA_MAJORS.map(|cuda| cache::nccl_dir(version, cuda)))
        .filter_map(|folder| Some(folder?.join("lib").join(FILE_NAME)))
        .collect();
    if files.iter().any(|file| file.exists()) {
        files.retain(|file| file.exists());
    } else {
        files.truncate(1);
    }
    files
}

/// Asks Python for its module path, which covers virtual, conda, user and system installs.
fn python_wheels() -> Vec<PathBuf> {
    let (in_venv, on_path) = if cfg!(windows) {
        ("Scripts/python.exe", "python")
    } else {
        ("bin/python", "python3")
    };
    let python = env_path("VIRTUAL_ENV").map_or(on_path.into(), |venv| venv.join(in_venv));
    let Ok(output) = Command::new(python)
        .args([
            "-c",
            "import sys; print(*filter(None, sys.path), sep='\\n')",
        ])
        .stdin(Stdio::null())
        .output()
    else {
        return Vec::new();
    };
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(|folder| under_prefix(&Path::new(folder).join("nvidia/nccl")))
        .filter(|file| file.exists())
        .collect()
}

/// Where the loader would find the bare name: the paths in its cache, then its default folders.
fn system() -> Vec<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache
        .split(|&byte| byte == 0)
        .filter_map(|text| str::from_utf8(text).ok().map(PathBuf::from))
        .filter(|path| path.is_absolute() && path.ends_with(FILE_NAME));
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let defaults =
        [&multiarch, "/usr/lib64", "/usr/lib"].map(|folder| Path::new(folder).join(FILE_NAME));
    let mut files = Vec::new();
    for file in cached
        .chain(defaults)
        .filter_map(|file| file.canonicalize().ok())
    {
        if !files.contains(&file) {
            files.push(file);
        }
    }
    files
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Named => "NCCL_RS_LIBRARY",
            Self::Process => "this process",
            Self::NcclHome => "NCCL_HOME",
            Self::SearchPath => SEARCH_PATH,
            Self::Fetched => "nccl fetch",
            Self::Python => "Python",
            Self::System => "the system",
        })
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.source)?;
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        match &self.verdict {
            Ok(Some(version)) => write!(f, "NCCL {version}"),
            Ok(None) => f.write_str("an NCCL that does not state its version"),
            Err(why) => write!(f, "{why}"),
        }
    }
}
