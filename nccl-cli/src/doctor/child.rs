//! Makes one check in a process of its own. The child tells each finding as soon as it has it, so
//! a crash or a hang loses none.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use clap::ValueEnum;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::report::Finding;
use super::{Check, library, variables};

/// Tells the child's messages from what libraries print on the same stream.
const MARK: &str = "nccl-doctor-message ";
/// How many lines of what libraries printed go with a failure.
const LAST_LINES: usize = 8;

#[derive(Serialize, Deserialize)]
enum Message {
    Found(Finding),
    Doing(String),
    Failed(String),
    Finished,
}

impl Message {
    fn send(&self) {
        let json = serde_json::to_string(self).expect("a message is only text");
        // If this is lost then so is `Finished`, which the parent reports.
        let _ = io::stderr().write_all(format!("\n{MARK}{json}\n").as_bytes());
    }
}

/// Adds to the report.
pub fn found(finding: Finding) {
    Message::Found(finding).send();
}

/// Names the step to blame if the check gets no further.
pub fn doing(step: impl ToString) {
    Message::Doing(step.to_string()).send();
}

/// Says why the check has failed. The first reason is the one that is reported.
pub fn failed(error: &anyhow::Error) {
    Message::Failed(error.to_string()).send();
}

/// The child's side.
pub fn serve(check: Check) {
    // Neither is worth giving the check up for.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    match check.make() {
        Ok(()) => {
            doing("exiting");
            Message::Finished.send();
        }
        Err(error) => failed(&error),
    }
}

/// The parent's side.
pub fn ask(check: Check, limit: Duration) -> Result<Vec<Finding>> {
    // A file and not a pipe, which a stuck process could hold open; in memory, as the disk may be full.
    let mut output = File::from(memfd_create("nccl-doctor", MFdFlags::MFD_CLOEXEC)?);
    // Writers that share the file must not overwrite each other's lines.
    fcntl(&output, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    let child = start(check, &output).context("cannot start a check")?;
    let status = wait(child, limit)?;
    let mut bytes = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);

    let (mut findings, mut printed) = (Vec::new(), Vec::new());
    let (mut step, mut error, mut finished) = ("starting".to_owned(), None, false);
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        match line.strip_prefix(MARK).map(serde_json::from_str) {
            Some(Ok(Message::Found(finding))) => findings.push(finding),
            Some(Ok(Message::Doing(next))) => step = next,
            Some(Ok(Message::Failed(why))) => error = error.or(Some(why)),
            Some(Ok(Message::Finished)) => finished = true,
            // nccl-device takes itself to be in a build script.
            _ if line.starts_with("cargo::") => {}
            _ => printed.push(line),
        }
    }
    let mut why = match (error, status) {
        (Some(error), _) => format!("failed while {step}: {error}"),
        (None, Some(status)) if status.success() && finished => return Ok(findings),
        (None, Some(status)) => format!("crashed while {step} ({status})"),
        (None, None) => format!("hung while {step}: no answer in {} s", limit.as_secs()),
    };
    for line in &printed[printed.len().saturating_sub(LAST_LINES)..] {
        why += &format!("\n> {line}");
    }
    findings.push(check.failed(variables::without_secrets(why)));
    Ok(findings)
}

fn start(check: Check, output: &File) -> Result<Child> {
    // If our parent left SIGCHLD ignored, the kernel would discard exit statuses.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let name = check.to_possible_value().expect("no check is skipped");
    let mut command = Command::new(env::current_exe()?);
    command
        .args(["doctor", "--child", name.get_name()])
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    match check {
        Check::OtherLibraries => command.env_remove(library::VARIABLE),
        // It would send these ranks to a real job's root.
        Check::DeviceApi | Check::SelfTest => command.env_remove("NCCL_COMM_ID"),
        _ => &mut command,
    };
    Ok(command.spawn()?)
}

/// Gives no status if the child had to be killed.
fn wait(mut child: Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let group = Pid::from_raw(child.id() as i32);
    let mut within = |limit| {
        let start = Instant::now();
        loop {
            match child.try_wait() {
                Ok(None) if start.elapsed() < limit => thread::sleep(Duration::from_millis(5)),
                ended => return ended,
            }
        }
    };
    let status = within(limit)?;
    if status.is_none() {
        killpg(group, Signal::SIGKILL)?;
        // Time to let go of the GPU. A process that is stuck inside the driver may never die.
        within(Duration::from_secs(5))?;
    }
    Ok(status)
}
