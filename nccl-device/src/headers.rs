//! Which of NCCL's headers to compile against.

use std::fs;
use std::path::{Path, PathBuf};

use nccl_sys::device::{v2_28, v2_32};
use nccl_sys::{Version, cache, search};

use crate::{Error, Result, cargo};

const GDAKI: &str = "nccl_device/gin/gdaki";

/// One release's `include` folder.
#[derive(Clone, Debug)]
pub struct Headers {
    pub folder: PathBuf,
    pub version: Version,
}

impl Headers {
    /// Reads the headers in `folder` or in its `include`.
    fn at(folder: &Path) -> Option<Self> {
        let folders = [folder.to_owned(), folder.join("include")];
        let folder = folders
            .into_iter()
            .find(|folder| folder.join("nccl_device.h").exists())?;
        let text = fs::read_to_string(folder.join("nccl.h")).ok()?;
        let code = text
            .lines()
            .find_map(|line| line.strip_prefix("#define NCCL_VERSION_CODE"))?;
        Some(Self {
            version: Version::from_code(code.trim().parse().ok()?),
            folder,
        })
    }

    /// The first release with the same layout, if this crate knows the layout.
    fn layout(&self) -> Option<Version> {
        let layouts = [v2_28::VERSIONS, v2_32::VERSIONS];
        let layout = layouts
            .iter()
            .find(|layout| layout.contains(&self.version))?;
        Some(*layout.start())
    }

    fn has_doca(&self) -> bool {
        self.folder.join(GDAKI).join("doca_gpunetio").exists()
    }

    /// A folder to search for DOCA's headers: this release's own, or those of one with its layout.
    pub fn doca(&self, installed: &[Self]) -> Result<PathBuf> {
        std::iter::once(self)
            .chain(installed)
            .find(|other| other.layout() == self.layout() && other.has_doca())
            .map(|other| other.folder.join(GDAKI))
            .ok_or_else(|| Error::NoDoca {
                folder: self.folder.clone(),
            })
    }
}

/// The headers beside each library that a program might load, and those that `nccl fetch` has got.
pub fn installed() -> Vec<Headers> {
    for name in ["NCCL_HOME", "NCCL_RS_CACHE", "VIRTUAL_ENV"] {
        cargo::watch_variable(name);
    }
    let beside_libraries = search::candidates()
        .filter_map(|candidate| candidate.path?.ancestors().take(4).find_map(Headers::at));
    let fetched = cache::VERSIONS
        .into_iter()
        .flat_map(|version| cache::CUDA_MAJORS.map(|cuda| cache::nccl_dir(version, cuda)))
        .filter_map(|folder| Headers::at(&folder?));
    beside_libraries.chain(fetched).collect()
}

/// The headers that `wanted` names, by release or by folder; or else one set for each layout.
pub fn choose(wanted: &[String], installed: &[Headers]) -> Result<Vec<Headers>> {
    if !wanted.is_empty() {
        return wanted
            .iter()
            .map(|wanted| named(wanted.trim(), installed))
            .collect();
    }
    let mut chosen: Vec<_> = installed
        .iter()
        .filter(|found| found.layout().is_some())
        .cloned()
        .collect();
    chosen.sort_by_key(|headers| (headers.layout(), std::cmp::Reverse(headers.version)));
    chosen.dedup_by_key(|headers| headers.layout());
    if chosen.is_empty() {
        return Err(Error::NoHeaders {
            wanted: "NCCL 2.28.7 to 2.28.9 or 2.32.7".to_owned(),
        });
    }
    Ok(chosen)
}

fn named(wanted: &str, installed: &[Headers]) -> Result<Headers> {
    let (found, wanted) = match wanted.parse::<Version>() {
        Ok(version) => (
            installed
                .iter()
                .find(|found| found.version == version)
                .cloned(),
            format!("NCCL {version}"),
        ),
        Err(_) => (
            Headers::at(Path::new(wanted)),
            format!("an NCCL in {wanted}"),
        ),
    };
    let headers = found.ok_or(Error::NoHeaders { wanted })?;
    match headers.layout() {
        Some(_) => Ok(headers),
        None => Err(Error::UnknownLayout {
            folder: headers.folder,
            version: headers.version,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(root: &Path, version: &str, doca: bool) -> Headers {
        let folder = root.join(format!("nccl {version}/include"));
        fs::create_dir_all(
            folder
                .join(GDAKI)
                .join(if doca { "doca_gpunetio" } else { "" }),
        )
        .unwrap();
        fs::write(folder.join("nccl_device.h"), "").unwrap();
        let code = version.parse::<Version>().unwrap().code();
        fs::write(
            folder.join("nccl.h"),
            format!("#define NCCL_VERSION_CODE {code}\n"),
        )
        .unwrap();
        Headers::at(folder.parent().unwrap()).unwrap()
    }

    #[test]
    fn each_known_layout_is_built_once_from_its_newest_release() {
        let root = tempfile::tempdir().unwrap();
        let installed = ["2.32.7", "2.28.7", "2.30.7", "2.28.9"]
            .map(|version| release(root.path(), version, true));
        let chosen = choose(&[], &installed).unwrap();
        assert_eq!(
            chosen
                .iter()
                .map(|headers| headers.version.code())
                .collect::<Vec<_>>(),
            [22809, 23207]
        );
        let unknown = choose(&["2.30.7".to_owned()], &installed);
        assert!(
            matches!(unknown, Err(Error::UnknownLayout { .. })),
            "{unknown:?}"
        );
        assert!(matches!(
            choose(&[], &installed[2..3]),
            Err(Error::NoHeaders { .. })
        ));
    }

    #[test]
    fn missing_doca_is_borrowed_only_within_a_layout() {
        let root = tempfile::tempdir().unwrap();
        let lacking = release(root.path(), "2.28.7", false);
        let others = ["2.32.7", "2.28.9"].map(|version| release(root.path(), version, true));
        assert!(matches!(
            lacking.doca(&others[..1]),
            Err(Error::NoDoca { .. })
        ));
        assert!(
            lacking
                .doca(&others)
                .unwrap()
                .starts_with(&others[1].folder)
        );
    }
}
