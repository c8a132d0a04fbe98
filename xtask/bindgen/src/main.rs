//! Writes or checks `nccl-sys/src/generated`. It is a package of its own so that nothing else
//! needs libclang, and so that it builds when the bindings do not.

mod headers;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use elf::ElfStream;
use elf::endian::AnyEndian;

/// Each wheel is a folder that holds `include` and `lib`.
#[derive(Parser)]
struct Args {
    /// Fail if the committed files differ, and write nothing
    #[arg(long)]
    check: bool,
    /// The folder of generated files
    out: PathBuf,
    /// The NCCL 2.28.7 wheel
    v2_28_7: PathBuf,
    /// The NCCL 2.28.9 wheel
    v2_28_9: PathBuf,
    /// The NCCL 2.32.7 wheel
    v2_32_7: PathBuf,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let v2_28 = headers::v2_28(&args.v2_28_7)?;
    let v2_32 = headers::v2_32(&args.v2_32_7)?;
    ensure!(
        without_version(&v2_28).eq(without_version(&headers::v2_28(&args.v2_28_9)?)),
        "the headers of 2.28.7 and 2.28.9 give different bindings"
    );
    check_every_export_is_bound(&args.v2_28_7, &v2_28)?;
    check_every_binding_is_exported(&args.v2_28_7, &v2_28)?;
    check_every_binding_is_exported(&args.v2_32_7, &v2_32)?;

    for (name, bindings) in [("v2_28.rs", v2_28), ("v2_32.rs", v2_32)] {
        let path = args.out.join(name);
        if args.check {
            ensure!(
                fs::read_to_string(&path).is_ok_and(|committed| committed == bindings),
                "{} differs from what the headers give; run `cargo xtask bindgen`",
                path.display()
            );
        } else {
            fs::write(&path, bindings)?;
        }
    }
    Ok(())
}

fn without_version(bindings: &str) -> impl Iterator<Item = &str> {
    bindings
        .lines()
        .filter(|line| !line.contains("NCCL_PATCH") && !line.contains("NCCL_VERSION_CODE"))
}

fn bound_functions(bindings: &str) -> impl Iterator<Item = &str> {
    bindings
        .lines()
        .filter_map(|line| Some(line.strip_prefix("    pub fn ")?.split_once('(')?.0))
}

/// Looks for declarations in the headers' text, so that it does not share bindgen's blind spots.
fn check_every_export_is_bound(wheel: &Path, bindings: &str) -> Result<()> {
    let headers = text_under(&wheel.join("include"))?;
    for name in exports(wheel)? {
        ensure!(
            !headers.contains(&format!("{name}(")) || bound_functions(bindings).any(|f| f == name),
            "{name} is declared and exported, but not bound"
        );
    }
    Ok(())
}

fn check_every_binding_is_exported(wheel: &Path, bindings: &str) -> Result<()> {
    let exports = exports(wheel)?;
    for name in bound_functions(bindings) {
        ensure!(
            exports.iter().any(|export| export == name),
            "{name} is bound, but {} does not export it",
            wheel.display()
        );
    }
    Ok(())
}

/// The library's functions, less the `pnccl` aliases that exist for profilers to interpose.
fn exports(wheel: &Path) -> Result<Vec<String>> {
    let mut library =
        ElfStream::<AnyEndian, _>::open_stream(File::open(wheel.join("lib/libnccl.so.2"))?)?;
    let (symbols, names) = library.dynamic_symbol_table()?.context("no symbols")?;
    Ok(symbols
        .iter()
        .filter(|symbol| !symbol.is_undefined())
        .filter_map(|symbol| names.get(symbol.st_name as usize).ok())
        .filter(|name| name.starts_with("nccl"))
        .map(str::to_owned)
        .collect())
}

fn text_under(path: &Path) -> Result<String> {
    if path.is_dir() {
        fs::read_dir(path)?
            .map(|entry| text_under(&entry?.path()))
            .collect()
    } else {
        Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
    }
}
