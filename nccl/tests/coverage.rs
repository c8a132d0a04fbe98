//! The manual's table of NCCL's functions, against the bindings and this crate's source.

use std::path::Path;

use nccl::sys::{Functions, later};

const MANUAL: &str = include_str!("../../docs/from-c.md");
const NOT_CALLED: &str = "## Functions that are not called";

fn source_in(folder: &Path) -> String {
    let read = |path: &Path| match path.is_dir() {
        true => source_in(path),
        false => std::fs::read_to_string(path).unwrap(),
    };
    (folder.read_dir().unwrap())
        .map(|entry| read(&entry.unwrap().path()))
        .collect()
}

#[test]
fn each_function_is_reached_or_listed_with_the_reason() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let source = source_in(&root.join("src")) + include_str!("../../nccl-sys/src/library.rs");
    let (reached, excused) = MANUAL.split_once(NOT_CALLED).unwrap();
    for name in Functions::NAMES.iter().chain(later::Functions::NAMES) {
        let (entry, is_called) = (format!("`{name}`"), source.contains(&format!("{name}(")));
        assert_eq!(reached.contains(&entry), is_called, "{name}");
        assert!(is_called || excused.contains(&entry), "{name}");
    }
}

#[test]
fn each_function_that_is_reached_can_be_searched_for_in_rustdoc() {
    let source = source_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let (reached, _) = MANUAL.split_once(NOT_CALLED).unwrap();
    for name in Functions::NAMES {
        let has_alias = source.contains(&format!("alias = \"{name}\""));
        assert!(
            has_alias || !reached.contains(&format!("`{name}`")),
            "{name}"
        );
    }
}
