//! A process for each number of ranks, which sends its rows to the first one.
//!
//! So no job meets the streams and threads of an earlier one, and none has to destroy its comms,
//! which takes NCCL longer than most suites do.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Step;
use super::bench::{Bench, keep};
use super::race::Clock;
use super::report::{Row, Table};
use crate::args::Compare;
use crate::ranks::meet;
use crate::threads::{self, variable};

/// Tells a process that it is a job, and of how many ranks.
const JOB_RANKS: &str = "NCCL_PERF_JOB_RANKS";
/// The only name of NCCL's that cudarc's wrapper looks for, which NVIDIA's wheels lack.
const CUDARC_NAME: &str = "libnccl.so";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
/// On in raw NCCL, but this crate turns it off for the whole process unless it is set.
const GRAPH_REGISTER: &str = "NCCL_GRAPH_REGISTER";

/// A line of a job's standard output.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum Message {
    Remark(String),
    Row(Row),
}

impl Message {
    pub fn send(&self) {
        let line = serde_json::to_string(self).expect("it has no map");
        println!("{line}");
    }
}

/// Runs the job of `ranks` ranks, and prints its rows as they come.
pub fn run(ranks: usize, table: &Table) -> Result<Vec<Row>> {
    let links = tempfile::tempdir()?;
    std::os::unix::fs::symlink(nccl::sys::load()?.path(), links.path().join(CUDARC_NAME))?;
    let inherited = variable(SEARCH_PATH);
    let folders = inherited.iter().flat_map(env::split_paths);
    let folders = std::iter::once(links.path().to_owned()).chain(folders);
    let mut job = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .envs(threads::missing_variables(ranks)?)
        .env(JOB_RANKS, ranks.to_string())
        .env(SEARCH_PATH, env::join_paths(folders)?)
        .env(
            GRAPH_REGISTER,
            variable(GRAPH_REGISTER).unwrap_or("1".into()),
        )
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start a job")?;

    let mut rows = Vec::new();
    for line in BufReader::new(job.stdout.take().expect("it is piped")).split(b'\n') {
        let line = line?;
        match serde_json::from_slice(&line) {
            Ok(Message::Remark(text)) => table.remark(&text),
            Ok(Message::Row(row)) => {
                table.row(&row);
                rows.push(row);
            }
            // NCCL's log.
            Err(_) => eprintln!("{}", String::from_utf8_lossy(&line)),
        }
    }
    let status = job.wait()?;
    ensure!(
        status.success(),
        "the job of {ranks} rank(s) failed: {status}"
    );
    Ok(rows)
}

/// If this process is a job, runs its part of `schedule` and exits.
pub fn serve_if_asked(args: &Compare, schedule: &[Step]) -> Result<()> {
    let Some(ranks) = variable(JOB_RANKS) else {
        return Ok(());
    };
    let ranks = ranks.to_string_lossy().parse().context(JOB_RANKS)?;
    let clock = Clock::new(ranks);
    threads::run(ranks, |comm| {
        clock.watch(comm.timeout() * 2, || {
            let bench = keep(Bench::new(comm, args, &clock)?);
            for Step { mode, suite, .. } in schedule.iter().filter(|step| step.ranks == ranks) {
                (suite.description().run)(bench, *mode).with_context(|| {
                    format!("{} on {ranks} rank(s), {}", suite.name(), mode.name())
                })?;
            }
            meet(comm)?;
            threads::exit_now(0)
        })
    })
}
