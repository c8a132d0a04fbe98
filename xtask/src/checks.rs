//! The checks that run no test: lints, and the bindings against NVIDIA's headers.

use std::process::Command;

use anyhow::Result;

use crate::setup::{self, Tool};
use crate::{cargo, execute};

const MYPY: &str = "mypy==2.5.0";

pub fn lint() -> Result<()> {
    execute(&mut cargo::command(&["fmt", "--all", "--check"]))?;
    type_check_python()?;
    setup::all_features()?;
    let everything = ["--workspace", "--all-features"];
    execute(
        cargo::command(&["clippy", "--all-targets"])
            .args(everything)
            .args(["--", "-D", "warnings"]),
    )?;
    execute(
        cargo::command(&["doc", "--no-deps"])
            .args(everything)
            .env("RUSTDOCFLAGS", "-D warnings"),
    )
}

fn type_check_python() -> Result<()> {
    let folder = cargo::workspace()?
        .target_directory
        .join(MYPY.replace("==", "-"));
    if !folder.exists() {
        setup::install(&[Tool::Pip])?;
        execute(
            Command::new("python3")
                .args(["-m", "pip", "install", "--quiet", MYPY, "--target"])
                .arg(&folder),
        )?;
    }
    execute(
        Command::new("python3")
            .args(["-m", "mypy", "--config-file", "xtask/mypy.ini"])
            .env("PYTHONPATH", folder)
            .current_dir(cargo::root()),
    )
}

pub fn bindgen(check: bool) -> Result<()> {
    setup::install(&[Tool::Libclang])?;
    let mut generator = cargo::command(&["run", "--quiet", "--package", "nccl-bindgen", "--"]);
    generator
        .args(check.then_some("--check"))
        .arg("nccl-sys/src/generated");
    for version in setup::DEVICE_API_RELEASES {
        generator.arg(setup::nccl(version)?);
    }
    execute(&mut generator)
}
