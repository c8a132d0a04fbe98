//! Runs the `nccl` command in a scratch folder.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .prefix("with space")
                .tempdir()
                .unwrap(),
        )
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The command, clear of the caller's NCCL and pip settings. Pip sees only the folder `wheels`.
    pub fn nccl(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nccl"));
        for (name, _) in env::vars_os() {
            if ["NCCL_", "PIP_"]
                .iter()
                .any(|prefix| name.to_string_lossy().starts_with(prefix))
            {
                command.env_remove(name);
            }
        }
        command
            .args(args)
            .current_dir(self.0.path())
            .env("NCCL_RS_CACHE", self.join("cache"))
            .env("LD_LIBRARY_PATH", self.0.path())
            .envs([("PIP_NO_INDEX", "1"), ("PIP_FIND_LINKS", "wheels")])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Gives the command a CUDA driver of this version, with this many GPUs.
    pub fn with_driver(self, version: u32, gpus: u32) -> Self {
        let source = format!(
            "int cuInit(unsigned flags) {{ return 0; }}
             int cuDriverGetVersion(int* out) {{ *out = {version}; return 0; }}
             int cuDeviceGetCount(int* out) {{ *out = {gpus}; return 0; }}"
        );
        fs::write(self.join("driver.c"), source).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-o", "libcuda.so", "driver.c"])
            .current_dir(self.0.path());
        assert!(compiler.status().unwrap().success());
        self
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// Checks the exit code, and that standard error has each of `said`.
    #[track_caller]
    pub fn expect(self, code: i32, said: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert!(
            said.iter().all(|part| self.stderr.contains(part)),
            "not all of {said:?} in {self:#?}"
        );
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

pub fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ended {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

pub fn run(command: &mut Command) -> Ended {
    finish(command.spawn().unwrap())
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "gave up waiting until {what}"
        );
        thread::sleep(Duration::from_millis(10));
    }
}
