//! Starting jobs, and reading what they print.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

/// No job of a test takes this many seconds unless it hangs.
const HANG_SECONDS: &str = "180";

/// Whether the libraries are the simulator's, not NVIDIA's.
pub fn on_simulator() -> bool {
    match std::env::var("NCCL_RS_TEST_ON").as_deref() {
        Ok("simulator") => true,
        Ok("gpu") => false,
        _ => {
            panic!("run the tests with `cargo xtask test`, or after `eval \"$(cargo xtask env)\"`")
        }
    }
}

/// The path of the `nccl` command, an example or a program of this package.
pub fn program(name: &str) -> PathBuf {
    on_simulator();
    PathBuf::from(std::env::var_os("NCCL_RS_TEST_BIN").expect("set beside NCCL_RS_TEST_ON"))
        .join(name)
}

/// A command that is ended if it hangs.
pub fn bounded(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", HANG_SECONDS])
        .arg(program)
        .stdin(Stdio::null());
    command
}

/// `nccl run` with `flags`, for `ranks` ranks of the program `name`.
pub fn nccl_run(ranks: usize, flags: &[&str], name: &str) -> Command {
    let mut command = bounded(program("nccl"));
    command
        .args(["run", "-n", &ranks.to_string()])
        .args(flags)
        .arg(program(name));
    command
}

/// Lets several ranks of one process share a GPU, which takes NCCL 2.30 or later.
pub fn share_gpu_in_process(command: &mut Command) -> &mut Command {
    command.envs(nccl::SHARED_GPU_VARIABLES)
}

/// Whether one process can have `ranks` ranks here. If not, it says so past the test runner's capture.
pub fn fits_in_one_process(ranks: usize) -> bool {
    let fits = nccl::device_count().unwrap() >= ranks
        || nccl::version().unwrap() >= nccl::Version::new(2, 30, 0);
    if !fits {
        let notice = format!(
            "NOT RUN: {ranks} ranks in one process need as many GPUs, or NCCL 2.30 or later\n"
        );
        std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    }
    fits
}

/// How a job ended.
pub struct Finished {
    /// Its exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let Output {
            status,
            stdout,
            stderr,
        } = command
            .output()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: status.code(),
            stdout: text(&stdout),
            stderr: text(&stderr),
        }
    }
}

impl std::fmt::Display for Finished {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "exit code {:?}\n--- stdout\n{}--- stderr\n{}",
            self.code, self.stdout, self.stderr
        )
    }
}

/// Runs a job that must succeed, and gives its standard output.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let job = Finished::of(command);
    assert_eq!(job.code, Some(0), "{command:?}: {job}");
    job.stdout
}

/// Runs a job in which each of `ranks` ranks must print the sum of all their numbers.
#[track_caller]
pub fn prints_the_sum(command: &mut Command, ranks: usize) {
    let stdout = succeeds(command);
    for rank in 0..ranks {
        let line = format!("{rank} of {ranks}: {}", (0..ranks).sum::<usize>());
        assert!(
            stdout.lines().any(|printed| printed.ends_with(&line)),
            "no `{line}` in:\n{stdout}"
        );
    }
}
