//! `cargo xtask platforms`: type-checks for the targets and the compiler that no test runs on.

use std::process::Command;

use anyhow::{Context, Result};
use cargo_metadata::Metadata;

use crate::setup::{self, Tool};
use crate::{cargo, execute};

const AARCH64: &str = "aarch64-unknown-linux-gnu";
const WINDOWS: &str = "x86_64-pc-windows-msvc";
/// The command and its plugin are built on Linux's processes and sockets.
const LINUX_ONLY: [&str; 2] = [cargo::COMMAND, "nccl-loopback"];

pub fn check() -> Result<()> {
    let workspace = cargo::workspace()?;
    setup::kernels()?;
    setup::install(&[Tool::Aarch64Linker])?;
    execute(Command::new("rustup").args(["target", "add", AARCH64, WINDOWS]))?;

    let published = || cargo::published(&workspace).map(|package| package.name.as_str());
    execute(
        cargo::command(&["check", "--target", AARCH64])
            .args(cargo::each("--package", published()))
            .env(
                "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER",
                setup::AARCH64_LINKER,
            ),
    )?;
    let portable = published().filter(|name| !LINUX_ONLY.contains(name));
    execute(
        cargo::command(&["check", "--target", WINDOWS]).args(cargo::each("--package", portable)),
    )?;
    with_the_oldest_rust(&workspace)
}

/// The toolchain is conda-forge's, and stays inside the build folder.
fn with_the_oldest_rust(workspace: &Metadata) -> Result<()> {
    let version = env!("CARGO_PKG_RUST_VERSION");
    let folder = workspace.target_directory.join(format!("rust-{version}"));
    let toolchain = folder.join("toolchain");
    if !toolchain.join("bin/cargo").exists() {
        execute(
            Command::new("micromamba")
                .args(["create", "--quiet", "--yes", "--channel", "conda-forge"])
                .args(["--prefix", toolchain.as_str(), &format!("rust={version}")]),
        )
        .with_context(|| format!("cannot get Rust {version}, which takes micromamba"))?;
    }
    let mut check = Command::new("micromamba");
    check
        .args(["run", "--prefix", toolchain.as_str()])
        .args(["cargo", "check", "--workspace", "--exclude", "nccl-bindgen"])
        .args(["--target-dir", folder.as_str()]);
    execute(cargo::for_this_machine(check.current_dir(cargo::root())))
}
