//! Judges a library from its file. Loading a library to ask it would be no good: it may never
//! unload, and would then answer to `libnccl.so.2` for the rest of the process.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use elf::abi::{EM_AARCH64, EM_X86_64};
use elf::endian::AnyEndian;
use elf::{ElfStream, ParseError};

use crate::{Functions, Rejection, Version};

type Elf = ElfStream<AnyEndian, File>;

const MACHINE: u16 = if cfg!(target_arch = "aarch64") {
    EM_AARCH64
} else {
    EM_X86_64
};

/// Checks that the file can serve, and gives its version if it states one.
pub(crate) fn inspect(path: &Path) -> Result<Option<Version>, Rejection> {
    let file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Rejection::NoFile,
        _ => Rejection::Unusable(error.to_string()),
    })?;
    if cfg!(windows) {
        return Ok(None);
    }
    let malformed =
        |error| Rejection::Unusable(format!("it is not a whole shared library ({error})"));
    let mut elf = Elf::open_stream(file).map_err(malformed)?;
    if elf.ehdr.e_machine != MACHINE {
        return Err(Rejection::Unusable(format!(
            "it is not built for {}",
            std::env::consts::ARCH
        )));
    }
    let banner = banner(&mut elf).map_err(malformed)?;
    if let Some((version, needed)) = banner {
        if version < Version::MINIMUM {
            return Err(Rejection::TooOld(version));
        }
        if let Ok(driver) = crate::driver_version()
            && driver.major < needed
        {
            return Err(Rejection::NeedsNewerDriver { needed, driver });
        }
    }
    match missing_function(&mut elf).map_err(malformed)? {
        Some(name) => Err(Rejection::MissingSymbol(name)),
        None => Ok(banner.map(|(version, _)| version)),
    }
}

/// NCCL's version and CUDA's major version, from the text "NCCL version 2.28.7+cuda13.0".
fn banner(elf: &mut Elf) -> Result<Option<(Version, u32)>, ParseError> {
    let Some(section) = elf.section_header_by_name(".rodata")?.copied() else {
        return Ok(None);
    };
    let (bytes, _) = elf.section_data(&section)?;
    Ok(bytes.split(|&byte| byte == 0).find_map(|text| {
        let text = str::from_utf8(text.strip_prefix(b"NCCL version ")?).ok()?;
        let (version, cuda) = text.split_once("+cuda")?;
        Some((version.parse().ok()?, cuda.split('.').next()?.parse().ok()?))
    }))
}

fn missing_function(elf: &mut Elf) -> Result<Option<&'static str>, ParseError> {
    // With its section headers stripped, a library still loads, and is checked then.
    let Some((symbols, names)) = elf.dynamic_symbol_table()? else {
        return Ok(None);
    };
    let exported: Vec<&str> = symbols
        .iter()
        .filter(|symbol| !symbol.is_undefined())
        .filter_map(|symbol| names.get(symbol.st_name as usize).ok())
        .collect();
    Ok(Functions::NAMES
        .iter()
        .copied()
        .find(|name| !exported.contains(name)))
}
