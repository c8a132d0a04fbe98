//! `cargo xtask test`, and `cargo xtask env`, which prints the environment that it runs tests in.

use anyhow::{Context, Result};
use nccl_sys::Version;
use nccl_sys::search::{Source, candidates};

use crate::backend::{Backend, Choice, Environment};
use crate::cargo::{self, Built};
use crate::{execute, setup};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Options for the test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn test(args: &Args) -> Result<()> {
    let backend = args.choice.resolve()?;
    println!("testing on: {}", backend.name());
    setup::all_features()?;
    setup::install(&[setup::Tool::Launchers])?;
    let everything = ["--workspace", "--all-features"];
    // With the tests among the targets, dependencies get the features that `cargo test` gives them.
    let built =
        cargo::build(cargo::command(&["build", "--lib", "--bins", "--tests"]).args(everything))?;

    let mut tests = cargo::command(&["test", "--no-fail-fast"]);
    tests
        .args(everything)
        .arg("--")
        .args(args.filter.as_deref().map(str::trim))
        .args(&args.harness);
    environment(backend, &built)?.apply(&mut tests)?;
    execute(&mut tests)
}

pub fn print_environment(choice: &Choice) -> Result<()> {
    let backend = choice.resolve()?;
    let built = backend.build_tools(&[cargo::EXAMPLES])?;
    print!("{}", environment(backend, &built)?.exports()?);
    Ok(())
}

fn environment(backend: Backend, built: &Built) -> Result<Environment> {
    let mut environment = backend.environment(built)?;
    environment.set(
        "NCCL_RS_TEST_BIN",
        built.program("nccl")?.parent().context("no build folder")?,
    );
    environment.set("NCCL_SOCKET_IFNAME", "lo");
    if backend == Backend::Gpu {
        environment.set("NCCL_IB_DISABLE", "1");
        // Unless the user names a library, test the pinned one and not what the search comes upon.
        if candidates()
            .next()
            .is_none_or(|first| first.source != Source::Named)
        {
            environment.set(
                "NCCL_RS_LIBRARY",
                setup::nccl(Version::MINIMUM)?.join("lib/libnccl.so.2"),
            );
        }
    }
    Ok(environment)
}
