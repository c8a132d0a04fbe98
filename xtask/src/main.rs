//! The maintainers' commands. Each installs what it needs, and nothing else.

mod backend;
mod bundle;
mod cargo;
mod checks;
mod outside;
mod platforms;
mod run;
mod setup;
mod test;

use std::process::{Child, Command, ExitCode, Output, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Runs, tests and packs this workspace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build an example or an outside crate, and start it as the ranks of a job
    Run(run::Args),
    /// Run every test and doctest, on the GPU if there is one and else on the simulator
    Test(test::Args),
    /// Print the shell exports under which plain `cargo test` works
    Env(backend::Choice),
    /// Check formatting, clippy's lints, the documentation and Python's types
    Lint,
    /// Type-check for aarch64 Linux, for Windows and with the oldest supported Rust
    Platforms,
    /// Install the last commit outside the checkout, as the README says, and run its first program
    Outside,
    /// Regenerate the bindings in nccl-sys
    Bindgen {
        /// Fail if the committed bindings differ, and write nothing
        #[arg(long)]
        check: bool,
    },
    /// Pack the command, examples, benchmarks and tests for a GPU host with no Rust
    Bundle(bundle::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Run(args) => run::run(&args),
        Task::Test(args) => test::test(&args),
        Task::Env(choice) => test::print_environment(&choice),
        Task::Lint => checks::lint(),
        Task::Platforms => platforms::check(),
        Task::Outside => outside::check(),
        Task::Bindgen { check } => checks::bindgen(check),
        Task::Bundle(args) => bundle::bundle(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs a command to its end, and fails if it does. Gives its standard output, if that is piped.
fn finish(command: &mut Command) -> Result<String> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ");
    let Output { status, stdout, .. } = command
        .spawn()
        .and_then(Child::wait_with_output)
        .with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}

fn execute(command: &mut Command) -> Result<()> {
    finish(command).map(drop)
}

fn output(command: &mut Command) -> Result<String> {
    finish(command.stdout(Stdio::piped()))
}
