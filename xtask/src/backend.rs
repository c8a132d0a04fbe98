//! What programs run on, a GPU or the simulator, and the environment that makes them do so.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use nccl_sys::LoadError;

use crate::cargo::{self, Built};

const TEST_ON: &str = "NCCL_RS_TEST_ON";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

#[derive(clap::Args)]
pub struct Choice {
    /// Use the simulator even if there is a GPU
    #[arg(long, conflicts_with = "gpu")]
    simulator: bool,
    /// Fail if there is no GPU
    #[arg(long)]
    gpu: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Gpu,
    Simulator,
}

impl Choice {
    pub fn resolve(&self) -> Result<Backend> {
        // In a shell that has the simulator's exports, the driver that we would find is the simulator.
        let in_simulator_shell = env::var(TEST_ON).is_ok_and(|on| on.trim() == "simulator");
        if self.simulator || in_simulator_shell {
            ensure!(
                !self.gpu,
                "--gpu was given, but {TEST_ON} is set to simulator"
            );
            return Ok(Backend::Simulator);
        }
        let gpus = match nccl_sys::probe_driver() {
            Ok(driver) => driver.device_count(),
            Err(LoadError::NoDriver(_)) => 0,
            // Passing on the simulator would hide that a machine's GPU is out of order.
            Err(error) => anyhow::bail!("{error} To use the simulator, pass --simulator."),
        };
        ensure!(
            gpus > 0 || !self.gpu,
            "--gpu was given, but there is no GPU"
        );
        Ok(if gpus > 0 {
            Backend::Gpu
        } else {
            Backend::Simulator
        })
    }
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Simulator => "simulator",
        }
    }

    /// Builds the `nccl` command, the simulator if it is used, and `packages`.
    pub fn build_tools(self, packages: &[&str]) -> Result<Built> {
        let simulator = (self == Self::Simulator).then_some(&cargo::SIMULATOR);
        let all = [cargo::COMMAND].iter().chain(simulator).chain(packages);
        cargo::build(cargo::command(&["build"]).args(cargo::each("--package", all.copied())))
    }

    pub fn environment(self, built: &Built) -> Result<Environment> {
        let mut environment = Environment::default();
        environment.set(TEST_ON, self.name());
        if self == Self::Simulator {
            let folder = link_simulator(built)?;
            environment.set("NCCL_RS_LIBRARY", folder.join("libnccl.so.2"));
            environment.library_folder = Some(folder);
        }
        Ok(environment)
    }
}

/// Gives the simulator the names of the driver and of NCCL. They lead to one file, so the loader
/// maps it once and both halves share their state.
fn link_simulator(built: &Built) -> Result<PathBuf> {
    const FILE: &str = "libnccl_simulator.so";
    let folder = built.library(FILE)?.with_file_name("simulator");
    fs::create_dir_all(&folder)?;
    for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
        match std::os::unix::fs::symlink(format!("../{FILE}"), folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    Ok(folder)
}

#[derive(Default)]
pub struct Environment {
    variables: Vec<(&'static str, OsString)>,
    /// Goes in front of the loader's search path.
    library_folder: Option<PathBuf>,
}

impl Environment {
    pub fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.push((name, value.into()));
    }

    pub fn apply(&self, command: &mut Command) -> Result<()> {
        command.envs(self.variables.iter().cloned());
        if let Some(folder) = &self.library_folder {
            let inherited = env::var_os(SEARCH_PATH).filter(|path| !path.is_empty());
            let folders = inherited.iter().flat_map(env::split_paths);
            command.env(
                SEARCH_PATH,
                env::join_paths(std::iter::once(folder.clone()).chain(folders))?,
            );
        }
        Ok(())
    }

    /// The same as [`Self::apply`], for a POSIX shell.
    pub fn exports(&self) -> Result<String> {
        let quote =
            |value: &std::ffi::OsStr| shlex::try_quote(&value.to_string_lossy()).map(String::from);
        let mut script = String::new();
        for (name, value) in &self.variables {
            script += &format!("export {name}={}\n", quote(value)?);
        }
        if let Some(folder) = &self.library_folder {
            let folder = quote(folder.as_os_str())?;
            script +=
                &format!("export {SEARCH_PATH}={folder}\"${{{SEARCH_PATH}:+:${SEARCH_PATH}}}\"\n");
        }
        Ok(script)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_the_exports_back_as_text() {
        let awkward = "/a b/it's $(false) `x` \"y\"";
        let mut environment = Environment {
            library_folder: Some(awkward.into()),
            ..Default::default()
        };
        environment.set("VALUE", awkward);
        let script =
            environment.exports().unwrap() + r#"printf '%s|%s' "$VALUE" "$LD_LIBRARY_PATH""#;
        for (inherited, rest) in [("", ""), ("/old", ":/old")] {
            let output = Command::new("sh")
                .args(["-c", &script])
                .env(SEARCH_PATH, inherited)
                .output()
                .unwrap();
            assert_eq!(
                String::from_utf8(output.stdout).unwrap(),
                format!("{awkward}|{awkward}{rest}")
            );
        }
    }
}
