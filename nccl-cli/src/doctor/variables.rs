//! The `NCCL_*` variables that are set, and those that nothing will read.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::File;
use std::path::Path;

use anyhow::Result;
use elf::ElfStream;
use elf::endian::AnyEndian;
use nccl_host::{Launcher, Options, Placement};

use super::child::{doing, found};
use super::report::Finding;

/// What these crates read. Rust's strings run together in a binary, so they cannot be taken from
/// it as NCCL's are; a test compares this list with the source.
const OURS: &[&str] = &[
    "NCCL_HOME",
    "NCCL_RS_ADDR",
    "NCCL_RS_CACHE",
    "NCCL_RS_KERNEL_ARCHS",
    "NCCL_RS_KERNEL_NCCL",
    "NCCL_RS_LIBRARY",
    "NCCL_RS_LOCAL_RANK",
    "NCCL_RS_LOCAL_SIZE",
    "NCCL_RS_PORT_RANGE",
    "NCCL_RS_RANK",
    "NCCL_RS_RESTARTS",
    "NCCL_RS_SECRET",
    "NCCL_RS_SIZE",
    TIMEOUT,
    "NCCL_RS_TRACE_DIR",
];
const TIMEOUT: &str = "NCCL_RS_TIMEOUT";
/// Every NCCL reads this. A library without the name keeps its names in some other way.
const ALWAYS_READ: &str = "NCCL_DEBUG_SUBSYS";
/// How many slips of the finger a misspelling may have.
const MAX_SLIPS: usize = 2;

pub fn check() -> Result<()> {
    check_launcher();
    let set = set();
    if set.is_empty() {
        found(Finding::ok("no NCCL_* variable is set"));
        return Ok(());
    }
    doing("reading the names of NCCL's variables from the library");
    let library = nccl_sys::search::candidates().find(|place| place.verdict.is_ok());
    let mut known = library
        .and_then(|place| names_in(&place.path?))
        .unwrap_or_default();
    let knows_nccls = known.contains(ALWAYS_READ);
    known.extend(OURS.iter().map(|&name| name.to_owned()));

    for (name, value) in set {
        // Only a known variable's value is shown: an unknown one may be a misspelt secret.
        found(if let Some(why) = refusal(&name, &value) {
            Finding::problem(why, "correct or unset that variable")
        } else if known.contains(&name) {
            let shown = if is_secret(&name) { "(hidden)" } else { &value };
            Finding::ok(format!("{name}={shown}"))
        } else if let Some(meant) = nearest(&name, &known) {
            Finding::warning(
                format!("{name} looks misspelt"),
                format!("rename it to {meant}"),
            )
        } else if let Some(other) = namesake(&name, &known) {
            Finding::note(format!("neither NCCL nor this library reads {name}")).remedy(format!(
                "rename it to {other}, unless it is another program's"
            ))
        } else if name.starts_with("NCCL_RS_") {
            Finding::note(format!("{name} is not one of this library's settings"))
        } else if knows_nccls {
            Finding::note(format!(
                "{name} is not read by this NCCL; a plugin or another program may read it"
            ))
        } else {
            Finding::note(format!(
                "{name} is set, but there is no list of NCCL's names to check it against"
            ))
        });
    }
    Ok(())
}

/// A launcher's variables that are left over in a shell make a lone program wait for other ranks.
fn check_launcher() {
    doing("reading the launcher's variables");
    match Placement::from_env() {
        Ok(place) if place.launcher == Launcher::Alone => {}
        Ok(place) => found(Finding::note(format!(
            "a launcher's variables ({:?}) make a program that starts here rank {} of {}",
            place.launcher, place.rank, place.size
        ))),
        // No problem, since a launcher that is started from here sets its own.
        Err(error) => found(Finding::warning(
            format!("a program that starts here cannot join a job: {error}"),
            "correct or unset that variable",
        )),
    }
}

/// Why every comm would refuse this value. The other checks try the remaining settings.
fn refusal(name: &str, value: &str) -> Option<String> {
    let value = Some(value.trim()).filter(|value| name == TIMEOUT && !value.is_empty());
    Options::timeout_from(value).err()
}

/// For text that a library has printed.
pub fn without_secrets(text: String) -> String {
    let secrets = set()
        .into_iter()
        .filter(|(name, value)| is_secret(name) && !value.trim().is_empty());
    secrets.fold(text, |text, (_, value)| {
        text.replace(value.trim(), "(hidden)")
    })
}

fn set() -> BTreeMap<String, String> {
    let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
    env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .filter(|(name, _)| name.to_ascii_uppercase().starts_with("NCCL"))
        .collect()
}

fn is_secret(name: &str) -> bool {
    ["SECRET", "TOKEN", "PASSWORD"]
        .iter()
        .any(|word| name.contains(word))
}

/// The names that end a C string in the library: a linker may store one as the tail of another.
fn names_in(library: &Path) -> Option<BTreeSet<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(library).ok()?).ok()?;
    let section = *elf.section_header_by_name(".rodata").ok()??;
    let (bytes, _) = elf.section_data(&section).ok()?;
    let in_name = |byte: &u8| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_');
    let names = bytes.split(|&byte| byte == 0).filter_map(|text| {
        let tail = str::from_utf8(text.rsplit(|byte| !in_name(byte)).next()?).ok()?;
        Some(tail[tail.find("NCCL_")?..].to_owned())
    });
    Some(names.collect())
}

fn nearest<'a>(name: &str, known: &'a BTreeSet<String>) -> Option<&'a String> {
    let name = name.to_ascii_uppercase();
    // In a short name, two changes make another word.
    let allowed = if name.len() < 12 { 1 } else { MAX_SLIPS };
    known
        .iter()
        .map(|known| (strsim::osa_distance(&name, known), known))
        .filter(|&(slips, _)| slips <= allowed)
        .min()
        .map(|(_, known)| known)
}

/// The known name that differs only in the `RS_` of ours.
fn namesake<'a>(name: &str, known: &'a BTreeSet<String>) -> Option<&'a String> {
    let bare = |name: &str| name.replacen("NCCL_RS_", "NCCL_", 1);
    known.iter().find(|known| bare(known) == bare(name))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Every file below `path` but this one.
    fn text_in(path: &Path) -> String {
        match path.read_dir() {
            Ok(entries) => entries
                .map(|entry| text_in(&entry.unwrap().path()))
                .collect(),
            Err(_) if path.ends_with(file!()) || !path.exists() => String::new(),
            Err(_) => fs::read_to_string(path).unwrap(),
        }
    }

    #[test]
    fn the_list_has_just_the_variables_of_the_source_and_the_manual_has_each() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let source: String = (root.read_dir().unwrap().map(Result::unwrap))
            .filter(|folder| folder.file_name().to_string_lossy().starts_with("nccl"))
            .flat_map(|package| ["src", "build.rs"].map(|part| package.path().join(part)))
            .map(|path| text_in(&path))
            .collect();
        let in_name = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
        let read: BTreeSet<&str> = source
            .split('"')
            .filter(|text| text.starts_with("NCCL_RS_") && text.chars().all(in_name))
            .filter(|name| !name.starts_with("NCCL_RS_TEST_"))
            .chain(["NCCL_HOME"])
            .collect();
        assert_eq!(read, OURS.iter().copied().collect());

        let manual = text_in(&root.join("docs"));
        for name in OURS {
            assert!(manual.contains(name), "the manual does not have {name}");
        }
    }
}
