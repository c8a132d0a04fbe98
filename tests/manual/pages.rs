//! Where the pages are.

use std::path::{Path, PathBuf};

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Each Markdown file at the top of the checkout and in `docs`.
pub fn pages() -> impl Iterator<Item = PathBuf> {
    [root(), root().join("docs")]
        .into_iter()
        .flat_map(|folder| folder.read_dir().unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
}
