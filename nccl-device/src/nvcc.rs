//! Finding and running nvcc.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::{Error, Result, cargo};

/// Turing, Ampere and Ada, Hopper, and the two families of Blackwell.
const USUAL_ARCHS: [&str; 5] = ["75", "80", "90", "100", "120"];

pub struct Nvcc(pub PathBuf);

impl Nvcc {
    /// The compiler that is named, or the one that `nccl fetch` has got, or the system's.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let in_toolkit = |toolkit: PathBuf| toolkit.join("bin/nvcc");
        let named = named
            .map(Path::to_owned)
            .or_else(|| cargo::variable("NVCC").map(PathBuf::from))
            .or_else(|| {
                cargo::variable("CUDA_HOME")
                    .map(PathBuf::from)
                    .map(in_toolkit)
            });
        let usual = [
            nccl_sys::cache::cuda_dir().map(in_toolkit),
            Some("nvcc".into()),
            Some(in_toolkit("/usr/local/cuda".into())),
        ];
        named
            .or_else(|| {
                usual
                    .into_iter()
                    .flatten()
                    .find_map(|program| which::which(program).ok())
            })
            .map(Self)
            .ok_or(Error::NoCompiler)
    }

    pub fn run(&self, arguments: &[OsString]) -> Result<Output> {
        Command::new(&self.0)
            .args(arguments)
            .output()
            .map_err(Error::io(&self.0))
    }

    /// The architectures in `wanted` as bare numbers, oldest first; or else the usual ones.
    pub fn architectures(&self, wanted: &[String]) -> Result<Vec<String>> {
        let listing = self.run(&["--list-gpu-code".into()])?.stdout;
        let listing = String::from_utf8_lossy(&listing).replace("sm_", "");
        let known: Vec<&str> = listing.split_whitespace().collect();
        let number = |arch: &str| arch.strip_suffix(['a', 'f']).unwrap_or(arch).to_owned();
        let mut archs: Vec<String> = match wanted {
            [] => USUAL_ARCHS
                .into_iter()
                .filter(|arch| known.contains(arch))
                .map(str::to_owned)
                .collect(),
            _ => wanted
                .iter()
                .map(|arch| arch.trim().trim_start_matches("sm_").replace('.', ""))
                .collect(),
        };
        if archs.is_empty() || !archs.iter().all(|arch| known.contains(&&*number(arch))) {
            return Err(Error::Setting(format!(
                "{} cannot compile for the architectures {wanted:?}; it knows {}",
                self.0.display(),
                known.join(", ")
            )));
        }
        archs.sort_by_key(|arch| (number(arch).len(), arch.clone()));
        archs.dedup();
        Ok(archs)
    }
}

/// An absolute path that nvcc will take as it is.
///
/// nvcc splits lists at commas, and hands its arguments to a shell inside double quotes.
pub fn path_argument(path: &Path) -> Result<OsString> {
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    let special = |c: &char| "$`\",\n".contains(*c) || (*c == '\\' && cfg!(unix));
    match path.to_string_lossy().chars().find(special) {
        Some(c) => Err(Error::Setting(format!(
            "nvcc cannot take the {c:?} in the path {}",
            path.display()
        ))),
        None => Ok(path.into()),
    }
}

/// The prerequisites in a make rule of nvcc's, which puts each on a line of its own.
pub fn prerequisites(rule: &str) -> impl Iterator<Item = PathBuf> {
    let files = rule.split_once(" : ").map_or("", |(_, files)| files);
    let files = files.lines().map(|line| line.trim_end_matches('\\').trim());
    files
        .filter(|file| !file.is_empty())
        .map(|file| file.replace("\\ ", " ").into())
}
