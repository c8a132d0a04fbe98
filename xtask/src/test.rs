//! `cargo xtask test`, and `cargo xtask env`, which prints the environment that it runs tests in.

use anyhow::{Context, Result, ensure};
use nccl_sys::Version;
use nccl_sys::search::{Source, candidates};

use crate::backend::{Backend, Choice, Environment};
use crate::cargo::{self, Built};
use crate::execute;
use crate::setup::{self, Tool};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Also run the tests that need root: on namespaces as hosts, under Slurm, as another user
    #[arg(long, conflicts_with = "gpu")]
    privileged: bool,
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Options for the test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn test(args: &Args) -> Result<()> {
    let backend = args.choice.resolve()?;
    if args.privileged {
        ensure!(
            setup::is_root() && backend == Backend::Simulator,
            "--privileged needs root, and on a machine with a GPU also --simulator"
        );
        setup::install(&[Tool::Cluster])?;
    }
    println!("testing on: {}", backend.name());
    setup::all_features()?;
    setup::install(&[Tool::Launchers])?;
    let everything = ["--workspace", "--all-features"];
    // With the tests among the targets, dependencies get the features that `cargo test` gives them.
    let built =
        cargo::build(cargo::command(&["build", "--lib", "--bins", "--tests"]).args(everything))?;

    let environment = environment(backend, &built)?;
    let run = |targets: &str, include_ignored: bool| {
        let mut tests = cargo::command(&["test", "--no-fail-fast", targets]);
        tests
            .args(everything)
            .arg("--")
            .args(include_ignored.then_some("--include-ignored"))
            .args(args.filter.as_deref().map(str::trim))
            .args(&args.harness);
        environment.apply(&mut tests)?;
        execute(&mut tests)
    };
    // A test is ignored because it needs root, but a doctest because it is no whole program.
    let outcome = run("--tests", args.privileged).and(run("--doc", false));
    if !args.privileged {
        eprintln!("NOT RUN: the tests marked `ignored` need root and --privileged");
    }
    outcome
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
