//! `cargo xtask run`: builds a program and hands it to `nccl run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use cargo_metadata::{MetadataCommand, Package, Target};
use nccl_cli::Placement;
use nccl_sys::Version;

use crate::backend::{Backend, Choice};
use crate::{cargo, setup};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start, from 1 to 1024
    #[arg(short = 'n', long, value_name = "N", default_value = "1", value_parser = nccl_cli::parse_ranks)]
    ranks: usize,
    #[command(flatten)]
    choice: Choice,
    /// Build with optimisations, as benchmarks always are
    #[arg(long)]
    release: bool,
    /// Which program of an outside crate that has several
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,
    /// Start each line of output with the rank that wrote it
    #[arg(long)]
    tag_output: bool,
    /// When a rank fails, let the others go on
    #[arg(long)]
    keep_going: bool,
    /// Start lost ranks again, up to this many times
    #[arg(long, value_name = "COUNT")]
    restarts: Option<String>,
    /// The name of an example, benchmark or test program, any other program, or a crate's folder or Cargo.toml; then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "NAME|PATH")]
    command: Vec<OsString>,
}

enum Program {
    Ready(PathBuf),
    Source(Box<Source>),
}

struct Source {
    package: Package,
    target: Target,
}

pub fn run(args: &Args) -> Result<()> {
    let backend = args.choice.resolve()?;
    match backend {
        Backend::Gpu => println!("running {}", Placement::detect(args.ranks)),
        Backend::Simulator => println!("running on the simulator, with no GPU"),
    }
    let program = match find(&args.command[0], args.bin.as_deref())? {
        Program::Ready(path) => path,
        Program::Source(source) => {
            let path = source.build(args.release)?;
            if backend == Backend::Simulator && requires(&source.target, "kernels") {
                println!(
                    "built {}, but did not run it: kernels need a GPU",
                    source.target.name
                );
                return Ok(());
            }
            path
        }
    };
    if backend == Backend::Gpu && !nccl_sys::search::candidates().any(|place| place.verdict.is_ok())
    {
        setup::nccl(Version::MINIMUM)?;
    }

    let tools = backend.build_tools(&[])?;
    let mut launcher = Command::new(tools.program("nccl")?);
    launcher
        .args(["run", "-n", &args.ranks.to_string()])
        .args(args.tag_output.then_some("--tag-output"))
        .args(args.keep_going.then_some("--keep-going"))
        .args(cargo::each("--restarts", args.restarts.as_deref()))
        .arg("--")
        .arg(program)
        .args(&args.command[1..]);
    backend.environment(&tools)?.apply(&mut launcher)?;
    // The launcher takes our place, and with it our signals and our exit status.
    Err(launcher.exec()).context("cannot start the nccl command")
}

fn find(name: &OsStr, bin: Option<&str>) -> Result<Program> {
    let workspace = cargo::workspace()?;
    let own: Vec<(&Package, &Target)> = workspace
        .packages
        .iter()
        .filter(|package| !cargo::TOOLS.contains(&package.name.as_str()))
        .filter(|package| package.name.as_str() != cargo::COMMAND)
        .flat_map(|package| programs(package).map(move |target| (package, target)))
        .collect();
    let wanted = name.to_string_lossy().trim().replace('-', "_");
    if let Some(&(package, target)) = own
        .iter()
        .find(|(_, target)| target.name.replace('-', "_") == wanted)
    {
        return Ok(Program::Source(Box::new(Source {
            package: package.clone(),
            target: target.clone(),
        })));
    }

    let path = std::path::absolute(name)?;
    let manifest = if path.ends_with("Cargo.toml") {
        path.clone()
    } else {
        path.join("Cargo.toml")
    };
    if manifest.is_file() {
        return Ok(Program::Source(Box::new(outside_crate(
            &manifest.canonicalize()?,
            bin,
        )?)));
    }
    if path.is_file() {
        return Ok(Program::Ready(path));
    }
    which::which(name)
        .map(Program::Ready)
        .ok()
        .with_context(|| {
            let known = names(own.iter().map(|&(_, target)| target));
            format!("{name:?} is no example, program or crate. This checkout has: {known}")
        })
}

fn outside_crate(manifest: &Path, bin: Option<&str>) -> Result<Source> {
    let folder = manifest.parent().context("the manifest has no folder")?;
    let metadata = MetadataCommand::new().current_dir(folder).exec()?;
    let package = metadata.root_package().with_context(|| {
        format!(
            "{} is a workspace; name one of its members",
            folder.display()
        )
    })?;
    let wanted = bin.or(package.default_run.as_deref());
    let mut matching =
        programs(package).filter(|target| wanted.is_none_or(|name| name == target.name));
    let (Some(target), None) = (matching.next(), matching.next()) else {
        bail!(
            "choose one program of {} with --bin; it has: [{}]",
            package.name,
            names(programs(package))
        );
    };
    Ok(Source {
        package: package.clone(),
        target: target.clone(),
    })
}

impl Source {
    fn build(&self, release: bool) -> Result<PathBuf> {
        let uses = cargo::dependencies(&mut self.cargo("tree"))?;
        if uses.contains("mpi-sys") {
            setup::mpi()?;
        }
        if uses.contains("nccl-device") {
            setup::kernels()?;
        }
        let mut build = self.cargo("build");
        build
            .args(["--bin", &self.target.name])
            .args((release || self.package.name.as_str() == cargo::BENCHES).then_some("--release"));
        Ok(cargo::build(&mut build)?
            .program(&self.target.name)?
            .to_owned())
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let features = self.target.required_features.iter().map(String::as_str);
        let mut cargo = cargo::command(&[subcommand]);
        cargo
            // In its own folder, a crate gets its own Cargo configuration.
            .current_dir(self.package.manifest_path.with_file_name(""))
            .args(cargo::each("--features", features));
        cargo
    }
}

fn programs(package: &Package) -> impl Iterator<Item = &Target> {
    package.targets.iter().filter(|target| target.is_bin())
}

fn requires(target: &Target, feature: &str) -> bool {
    target
        .required_features
        .iter()
        .any(|required| required == feature)
}

fn names<'a>(targets: impl Iterator<Item = &'a Target>) -> String {
    targets
        .map(|target| target.name.as_str())
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn outside(programs: &[&str]) -> tempfile::TempDir {
        let folder = tempfile::Builder::new()
            .prefix("with space")
            .tempdir()
            .unwrap();
        fs::write(
            folder.path().join("Cargo.toml"),
            "[package]\nname = 'outside'\nedition = '2024'",
        )
        .unwrap();
        fs::create_dir_all(folder.path().join("src/bin")).unwrap();
        for name in programs {
            fs::write(
                folder.path().join(format!("src/bin/{name}.rs")),
                "fn main() {}",
            )
            .unwrap();
        }
        folder
    }

    fn describe(name: impl AsRef<OsStr>, bin: Option<&str>) -> String {
        match find(name.as_ref(), bin) {
            Ok(Program::Ready(path)) => path.display().to_string(),
            Ok(Program::Source(source)) => source.target.name,
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_crate_is_named_by_its_folder_or_its_manifest() {
        let folder = outside(&["only"]);
        assert_eq!(describe(folder.path(), None), "only");
        assert_eq!(describe(folder.path().join("Cargo.toml"), None), "only");
    }

    #[test]
    fn one_of_several_programs_must_be_chosen() {
        let folder = outside(&["a", "b"]);
        assert!(describe(folder.path(), None).ends_with("with --bin; it has: [a, b]"));
        assert_eq!(describe(folder.path(), Some("b")), "b");
    }

    #[test]
    fn any_other_name_is_a_program_or_an_error() {
        assert_eq!(describe("/bin/sh", None), "/bin/sh");
        assert!(describe("sh", None).ends_with("/sh"));
        assert!(describe("all_reducer", None).contains("is no example, program or crate"));
    }
}
