//! `nccl run`: starts the ranks of a job and sees that none of its processes outlives it.
//!
//! A process cannot clean up after its own SIGKILL, so there are two. The [`front`] is the one
//! that the user started: it takes signals and gives the exit status. Its child, the
//! [`supervisor`], is the parent of the ranks. When either dies, the other ends the job.

mod environment;
mod front;
mod hosts;
mod loopback;
mod outcome;
mod output;
mod processes;
mod roll_call;
mod supervisor;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};

pub use front::run;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// How many ranks to start on this host, from 1 to 1024
    #[arg(short = 'n', long, value_name = "N", value_parser = nccl_cli::parse_ranks)]
    #[arg(aliases = ["nproc-per-node", "nproc_per_node"])]
    ranks: usize,
    /// Start each line of output with the rank that wrote it
    #[arg(long)]
    tag_output: bool,
    /// When a rank fails, let the others go on
    #[arg(long)]
    keep_going: bool,
    /// Start lost ranks again, up to this many times on this host. It implies --keep-going
    #[arg(long, value_name = "COUNT", default_value = "0", value_parser = parse_restarts)]
    #[arg(allow_negative_numbers = true, aliases = ["max-restarts", "max_restarts"])]
    restarts: u32,
    /// How long ranks have to end by themselves after a failure or a signal
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse_seconds)]
    grace: Duration,
    /// Leave the loopback GIN plugin off when ranks share a GPU
    #[arg(long)]
    no_loopback: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    hosts: hosts::Hosts,
}

impl Args {
    fn keeps_going(&self) -> bool {
        self.keep_going || self.restarts > 0
    }
}

fn parse_restarts(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok();
    count.with_context(|| format!("expected a whole number, from 0 to {}", u32::MAX))
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().trim_end_matches('s').trim_end().parse().ok();
    seconds
        .filter(|seconds| (0.0..=86_400.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .context("expected seconds, from 0 to 86400")
}
