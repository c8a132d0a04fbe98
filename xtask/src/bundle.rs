//! `cargo xtask bundle`: one folder that runs on a GPU host with no Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, execute, setup};

const ENTRY_POINT: &str = "run-tests";

#[derive(clap::Args)]
pub struct Args {
    /// The folder to fill [default: target/bundle]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn bundle(args: &Args) -> Result<()> {
    let workspace = cargo::workspace()?;
    let out = args
        .out
        .clone()
        .unwrap_or_else(|| workspace.target_directory.join("bundle").into());
    let [bin, lib, tests] = ["bin", "lib", "tests"].map(|name| out.join(name));
    ensure!(
        out.join(ENTRY_POINT).exists()
            || ![&bin, &lib, &tests].iter().any(|folder| folder.exists()),
        "{} has a bin, lib or tests folder that is not a bundle's; choose another --out",
        out.display()
    );

    setup::all_features()?;
    let release = ["build", "--release", "--all-features"];
    let programs = cargo::build(
        cargo::portable_command(&release)
            .arg("--workspace")
            .args(cargo::each("--exclude", cargo::TOOLS)),
    )?;
    let suite = cargo::build(
        cargo::portable_command(&release)
            .args(cargo::each("--package", [cargo::TESTS, cargo::FAST]))
            .args(["--test", "*"]),
    )?;

    fs::create_dir_all(&out)?;
    fs::copy(
        cargo::root().join("xtask").join(ENTRY_POINT),
        out.join(ENTRY_POINT),
    )?;
    let plugin = "libnccl_loopback.so";
    refill(&lib, [(plugin, programs.library(plugin)?.as_path())])?;
    refill(&bin, programs.executables(false))?;
    refill(&tests, suite.executables(true))?;
    println!("{}", out.display());
    Ok(())
}

/// Leaves in `folder` a stripped copy of each file under its name, and nothing else.
fn refill<'a>(folder: &Path, files: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir(folder)?;
    files.into_iter().try_for_each(|(name, file)| {
        execute(
            Command::new("strip")
                .arg("-o")
                .arg(folder.join(name))
                .arg(file),
        )
    })
}
