//! Calls Cargo, and learns from it where the files that it builds are.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Artifact, Message, Metadata, MetadataCommand, Package};

pub const COMMAND: &str = "nccl-cli";
pub const EXAMPLES: &str = "nccl-examples";
pub const BENCHES: &str = "nccl-benches";
pub const TESTS: &str = "nccl-tests";
pub const SIMULATOR: &str = "nccl-simulator";
pub const FAST: &str = "nccl-fast";
/// The packages that serve only the work on this checkout.
pub const TOOLS: [&str; 4] = ["nccl-bindgen", "nccl-manual", SIMULATOR, "xtask"];
const KERNEL_ARCHS: &str = "NCCL_RS_KERNEL_ARCHS";

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is in the checkout")
}

/// Cargo with these arguments, in the checkout, for programs that will run on another host.
pub fn portable_command(args: &[&str]) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(args).current_dir(root());
    cargo
}

/// Cargo with these arguments, in the checkout. Kernels are compiled for this machine only.
pub fn command(args: &[&str]) -> Command {
    let mut cargo = portable_command(args);
    for_this_machine(&mut cargo);
    cargo
}

/// Has a build compile kernels for this machine only, unless the user has named architectures.
pub fn for_this_machine(cargo: &mut Command) -> &mut Command {
    if std::env::var(KERNEL_ARCHS)
        .unwrap_or_default()
        .trim()
        .is_empty()
    {
        cargo.env(KERNEL_ARCHS, local_archs());
    }
    cargo
}

/// This machine's GPUs, or else an H100. Compiling kernels for every architecture takes minutes.
fn local_archs() -> String {
    let mut query = Command::new("nvidia-smi");
    match query
        .args(["--query-gpu=compute_cap", "--format=csv,noheader"])
        .output()
    {
        Ok(output) if output.status.success() => {
            String::from_utf8_lossy(&output.stdout).replace('\n', ",")
        }
        _ => "90".to_owned(),
    }
}

/// The workspace's own packages.
pub fn workspace() -> Result<Metadata> {
    Ok(MetadataCommand::new()
        .current_dir(root())
        .no_deps()
        .exec()?)
}

/// The packages that users get.
pub fn published(workspace: &Metadata) -> impl Iterator<Item = &Package> {
    (workspace.packages.iter()).filter(|package| package.publish.is_none())
}

/// `flag` before each of `values`.
pub fn each<'a>(
    flag: &'a str,
    values: impl IntoIterator<Item = &'a str>,
) -> impl Iterator<Item = &'a str> {
    values.into_iter().flat_map(move |value| [flag, value])
}

/// The names of the packages that a `cargo tree` lists for a build.
pub fn dependencies(tree: &mut Command) -> Result<BTreeSet<String>> {
    let listing = crate::output(tree.args(["--edges=no-dev", "--prefix=none"]))?;
    let names = listing.lines().filter_map(|line| line.split(' ').next());
    Ok(names.map(str::to_owned).collect())
}

/// What one `cargo build` made or found fresh.
pub struct Built(Vec<Artifact>);

/// Runs a `cargo build`, showing its progress and errors as usual.
pub fn build(cargo: &mut Command) -> Result<Built> {
    let mut child = cargo
        .arg("--message-format=json-render-diagnostics")
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start cargo")?;
    let messages = Message::parse_stream(BufReader::new(child.stdout.take().expect("it is piped")));
    let artifacts = messages
        .map_while(Result::ok)
        .filter_map(|message| match message {
            Message::CompilerArtifact(artifact) => Some(artifact),
            _ => None,
        });
    let built = Built(artifacts.collect());
    ensure!(child.wait()?.success(), "the build failed");
    Ok(built)
}

impl Built {
    /// Each executable with its target's name: the test harnesses if `tests`, else the programs.
    pub fn executables(&self, tests: bool) -> impl Iterator<Item = (&str, &Path)> {
        self.0
            .iter()
            .filter(move |artifact| artifact.profile.test == tests)
            .filter_map(|artifact| {
                Some((
                    artifact.target.name.as_str(),
                    artifact.executable.as_ref()?.as_std_path(),
                ))
            })
    }

    pub fn program(&self, name: &str) -> Result<&Path> {
        let found = self.executables(false).find(|&(target, _)| target == name);
        Ok(found
            .with_context(|| format!("cargo did not build {name}"))?
            .1)
    }

    pub fn library(&self, file_name: &str) -> Result<PathBuf> {
        let mut files = self.0.iter().flat_map(|artifact| &artifact.filenames);
        let found = files.find(|file| file.file_name() == Some(file_name));
        Ok(found
            .with_context(|| format!("cargo did not build {file_name}"))?
            .into())
    }
}
