//! `cargo xtask outside`: what a new user does with the README, in a folder outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Metadata, Package};

use crate::backend::{Backend, Environment};
use crate::{cargo, execute, output, setup};

/// The two ends of what a user's own dependency on cudarc may say.
const CUDARCS: [(&str, &str); 2] = [
    ("oldest", "version = '=0.19.8'\nfeatures = ['cuda-12000']"),
    ("newest", "version = '0.19'"),
];
/// All that is on a bare machine's `PATH`.
const BARE_TOOLS: [&str; 6] = ["as", "cargo", "cc", "git", "ld", "rustc"];
/// How the variables begin that could lead a build to more.
const HINTS: [&str; 6] = ["CUDA", "LD_", "LIBCLANG", "MPI", "NCCL", "NVCC"];
/// These would find libclang or MPI with no such help.
const SEEKERS: [&str; 3] = ["clang-sys", "mpi-sys", "pkg-config"];
const IN_EVERY_ARCHIVE: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

pub fn check() -> Result<()> {
    let workspace = cargo::workspace()?;
    let user = User::new()?;
    let readme = fs::read_to_string(cargo::root().join("README.md"))?;
    let program = block(&readme, "rust")?;

    let url = format!("file://{}", cargo::root().display());
    execute(
        user.bare_cargo(user.home())
            .args(["install", "--debug", "--git", &url, cargo::COMMAND])
            .args(["--root", "."]),
    )?;
    let from_git = block(&readme, "toml")?.replace("URL", &url);
    for (name, cudarc) in CUDARCS {
        let manifest = format!("{from_git}\n[dependencies.cudarc]\n{cudarc}");
        user.run_first_program(&format!("beside-{name}-cudarc"), &manifest, program)?;
    }

    let (mut patches, mut all) = ("[patch.crates-io]\n".to_owned(), String::new());
    for (package, folder) in user.unpack_archives(&workspace)? {
        patches += &format!("{}.path = {folder:?}\n", package.name);
        all += &format!("{} = '{}'\n", package.name, package.version);
    }
    let version = env!("CARGO_PKG_VERSION");
    let manifest = format!("[dependencies]\nnccl = '{version}'\n{patches}");
    user.run_first_program("from-archives", &manifest, program)?;

    // The one build in CI that compiles nccl-fast for every architecture, as a user's does.
    setup::kernels()?;
    let manifest = format!("[dependencies]\n{all}{patches}");
    let folder = user.new_crate("from-all-archives", &manifest, program)?;
    execute(user.cargo(&folder).arg("check"))
}

/// The first block of code in this language.
fn block<'a>(page: &'a str, language: &str) -> Result<&'a str> {
    let mut blocks = page.split("```");
    let found = blocks.find_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    found.with_context(|| format!("the README has no {language}"))
}

struct User {
    home: tempfile::TempDir,
    /// New for each run: `cargo install --git` would take an older commit's build for fresh.
    builds: PathBuf,
    simulator: Environment,
}

impl User {
    fn new() -> Result<Self> {
        let home = tempfile::Builder::new().prefix("new user").tempdir()?;
        let tools = home.path().join("tools");
        fs::create_dir(&tools)?;
        for name in BARE_TOOLS {
            let program = which::which(name).with_context(|| format!("there is no {name}"))?;
            std::os::unix::fs::symlink(program, tools.join(name))?;
        }
        let backend = Backend::Simulator;
        Ok(Self {
            builds: home.path().join("target"),
            home,
            simulator: backend.environment(&backend.build_tools(&[])?)?,
        })
    }

    fn home(&self) -> &Path {
        self.home.path()
    }

    fn cargo(&self, folder: &Path) -> Command {
        let mut cargo = cargo::portable_command(&[]);
        cargo
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", &self.builds)
            .env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo
    }

    /// Cargo as on a machine with no CUDA, libclang, MPI or NCCL.
    fn bare_cargo(&self, folder: &Path) -> Command {
        let mut cargo = self.cargo(folder);
        for (name, _) in env::vars_os() {
            if (HINTS.iter()).any(|hint| name.to_string_lossy().starts_with(hint)) {
                cargo.env_remove(name);
            }
        }
        cargo
            .env("PATH", self.home().join("tools"))
            .env("NCCL_RS_CACHE", self.home().join("empty cache"));
        cargo
    }

    fn new_crate(&self, name: &str, manifest: &str, program: &str) -> Result<PathBuf> {
        let folder = self.home().join(name);
        fs::create_dir_all(folder.join("src"))?;
        fs::write(folder.join("src/main.rs"), program)?;
        fs::write(
            folder.join("Cargo.toml"),
            format!("[package]\nname = '{name}'\nedition = '2024'\n{manifest}"),
        )?;
        Ok(folder)
    }

    /// Builds it on the bare machine, and has the installed command run it on the simulator.
    fn run_first_program(&self, name: &str, manifest: &str, program: &str) -> Result<()> {
        let folder = self.new_crate(name, manifest, program)?;
        let uses = cargo::dependencies(self.bare_cargo(&folder).arg("tree"))?;
        for seeker in SEEKERS {
            ensure!(!uses.contains(seeker), "{name} depends on {seeker}");
        }
        let built = cargo::build(self.bare_cargo(&folder).arg("build"))?;

        let mut job = Command::new(self.home().join("bin/nccl"));
        job.args(["run", "-n", "4"]).arg(built.program(name)?);
        self.simulator.apply(job.env("NCCL_SOCKET_IFNAME", "lo"))?;
        let printed = output(&mut job)?;
        let mut lines = Vec::from_iter(printed.lines());
        lines.sort_unstable();
        ensure!(
            lines == ["0 of 4: 6", "1 of 4: 6", "2 of 4: 6", "3 of 4: 6"],
            "{name} printed:\n{printed}"
        );
        println!("{name}: the first program is right on 4 ranks");
        Ok(())
    }

    /// Packages the working tree, and gives each package's folder.
    fn unpack_archives<'a>(&self, workspace: &'a Metadata) -> Result<Vec<(&'a Package, PathBuf)>> {
        let names = cargo::published(workspace).map(|package| package.name.as_str());
        execute(
            self.cargo(cargo::root())
                .args(["package", "--quiet", "--no-verify", "--allow-dirty"])
                .args(cargo::each("--package", names)),
        )?;
        let unpack = |package: &'a Package| {
            let name = format!("{}-{}", package.name, package.version);
            let archive = self.builds.join(format!("package/{name}.crate"));
            execute(
                Command::new("tar")
                    .arg("-xf")
                    .arg(archive)
                    .current_dir(self.home()),
            )?;
            let folder = self.home().join(&name);
            for file in IN_EVERY_ARCHIVE {
                ensure!(folder.join(file).is_file(), "{name} has no {file}");
            }
            Ok((package, folder))
        };
        cargo::published(workspace).map(unpack).collect()
    }
}
