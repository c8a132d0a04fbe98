//! The `nccl` command.

mod doctor;
mod run;
mod trace;

use std::process::ExitCode;

use clap::Parser;
use nccl_cli::{fetch, note};
use nccl_sys::env_text as variable;

/// Starts and sets up programs that use NCCL
#[derive(Parser)]
#[command(name = "nccl", version)]
enum Command {
    /// Start a program as the ranks of one job
    Run(run::Args),
    /// Get NVIDIA's NCCL, and its compiler, into the cache where programs look for them
    Fetch(fetch::Args),
    /// Say who was waited for, and where, from the flight records of a job that failed
    Trace(trace::Args),
    /// Say whether a job could run on this host, and what to do if not
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Fetch(args) => fetch::run(&args).map(|()| 0),
        Command::Doctor(args) => doctor::run(&args),
        Command::Trace(args) => trace::run(&args).map(|()| 0),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        note!("error: {error:#}");
        1
    }))
}
