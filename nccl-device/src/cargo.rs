//! Talking to Cargo. Every read of the environment goes through here, so that none lacks its directive.

use std::path::Path;

pub fn watch_variable(name: &str) {
    println!("cargo::rerun-if-env-changed={name}");
}

pub fn watch_file(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

/// A variable's value. A blank one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    watch_variable(name);
    nccl_sys::env_text(name)
}

/// `given`, or else the comma-separated items of a variable.
pub fn list_or_variable(given: &[String], name: &str) -> Vec<String> {
    if !given.is_empty() {
        return given.to_vec();
    }
    let value = variable(name).unwrap_or_default();
    let items = value.split(',').map(str::trim);
    items
        .filter(|item| !item.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Shows `text` in Cargo's output as a `warning` or an `error`.
pub fn show(level: &str, text: &str) {
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        println!("cargo::{level}={line}");
    }
}
