//! The checks that run no test: lints, and the bindings against NVIDIA's headers.

use anyhow::Result;

use crate::setup::{self, Tool};
use crate::{cargo, execute};

pub fn lint() -> Result<()> {
    execute(&mut cargo::command(&["fmt", "--all", "--check"]))?;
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
