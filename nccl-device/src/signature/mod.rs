//! Kernels' signatures, as nvcc itself describes them in a cubin's debug information.

mod arguments;
mod data;
mod entries;
mod needs;

use std::collections::{BTreeMap, HashMap};

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolFlags};

pub use self::arguments::{Argument, Form, Kind, Memory};
pub use self::data::{Data, Record};
use self::entries::{Entries, Entry};
pub use self::needs::Needs;
use crate::{Error, Result};

type Cubin<'a> = ElfFile64<'a, Endianness>;

/// The bit of a symbol's `st_other` that marks a kernel.
const ENTRY_POINT: u8 = 0x10;

#[derive(Debug)]
pub struct Kernel {
    pub symbol: String,
    /// As in the source, with template arguments and without namespaces.
    pub name: String,
    /// Of each C++ parameter, in bytes.
    pub sizes: Vec<u64>,
    /// The parameters, with any struct that holds memory or handles taken apart.
    pub arguments: Vec<Argument>,
    pub needs: Needs,
}

impl Kernel {
    /// Whether every parameter was described.
    pub fn is_whole(&self) -> bool {
        let is_filled = |position| self.arguments.iter().any(|each| each.parameter == position);
        (0..self.sizes.len()).all(is_filled)
    }

    /// The name with its namespaces and its parameters' types.
    pub fn declaration(&self) -> String {
        demangle(&self.symbol).unwrap_or_else(|| self.name.clone())
    }
}

/// Every kernel in `cubin`, by symbol. `older` is the same source for another architecture, whose
/// parameters are taken for each kernel of which it describes at least the same.
pub fn kernels(cubin: &[u8], older: Option<&[u8]>) -> Result<Vec<Kernel>> {
    let cubin = Cubin::parse(cubin)?;
    let entries = Entries::read(&cubin)?;
    let functions: HashMap<_, _> = entries.functions().collect();
    let older = older
        .map(|older| Entries::read(&Cubin::parse(older)?))
        .transpose()?;
    let older: HashMap<_, _> = older.iter().flat_map(Entries::functions).collect();
    let mut kernels = Vec::new();
    for symbol in cubin.symbols() {
        if !matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other.0 & ENTRY_POINT != 0)
        {
            continue;
        }
        let symbol = symbol.name()?;
        let function = functions
            .get(symbol)
            .ok_or_else(|| Error::DebugInfo(format!("{symbol} is not described")))?;
        let refuse = |reason| Error::Kernel {
            kernel: function.name().to_owned(),
            reason,
        };
        let sizes = parameter_sizes(&cubin, symbol)?;
        let fuller = older.get(symbol).filter(|older| {
            let is_there = |own: Entry| older.parameters().any(|other| other.name() == own.name());
            function.parameters().all(is_there)
        });
        let arguments = arguments::of(*fuller.unwrap_or(function), &sizes).map_err(refuse)?;
        let needs = needs::of(&cubin, &functions, symbol)?;
        kernels.push(Kernel {
            symbol: symbol.to_owned(),
            name: function.name().to_owned(),
            sizes,
            arguments,
            needs,
        });
    }
    kernels.sort_by(|a, b| a.symbol.cmp(&b.symbol));
    Ok(kernels)
}

/// The parameters as the driver will read them, from the kernel's attribute records.
fn parameter_sizes(cubin: &Cubin, symbol: &str) -> Result<Vec<u64>> {
    const WITH_PAYLOAD: u8 = 4;
    const PARAMETER: u8 = 0x17;
    const PARAMETER_OF_LARGE_LIST: u8 = 0x45;
    let section = cubin.section_by_name(&format!(".nv.info.{symbol}"));
    let mut records = section.map_or(Ok(&[][..]), |section| section.data())?;
    let mut by_position = BTreeMap::new();
    while let Some((&[format, attribute, low, high], rest)) = records.split_first_chunk() {
        let length = if format == WITH_PAYLOAD {
            u16::from_le_bytes([low, high])
        } else {
            0
        };
        let (payload, rest) = rest.split_at_checked(length.into()).unwrap_or_default();
        let halves: Vec<u16> = payload
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u16::from_le_bytes)
            .collect();
        match (attribute, &*halves) {
            (PARAMETER, &[_, _, position, _, _, size]) => {
                by_position.insert(position, u64::from(size >> 2))
            }
            (PARAMETER_OF_LARGE_LIST, &[_, _, position, _, size, _]) => {
                by_position.insert(position, size.into())
            }
            _ => None,
        };
        records = rest;
    }
    Ok(by_position.into_values().collect())
}

fn demangle(symbol: &str) -> Option<String> {
    let symbol = cpp_demangle::Symbol::new(symbol.starts_with("_Z").then_some(symbol)?).ok()?;
    symbol
        .demangle_with_options(&cpp_demangle::DemangleOptions::new().no_return_type())
        .ok()
}
