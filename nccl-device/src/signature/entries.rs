//! A cubin's debug information as a tree.

use std::collections::BTreeMap;

use gimli::{AttributeValue, DwAte, DwTag, EndianSlice, LittleEndian, Operation};
use object::{Object, ObjectSection};

use super::Cubin;
use crate::Result;

#[derive(Default)]
pub struct Attributes {
    pub name: String,
    pub symbol: String,
    pub size: Option<u64>,
    pub encoding: Option<DwAte>,
    /// A member's offset, an array's length or an enumerator's value.
    pub number: Option<i128>,
    pub bit_field: bool,
    /// The type; of an inlined call, the function.
    target: Option<usize>,
    children: Vec<usize>,
}

pub struct Entries(BTreeMap<usize, (DwTag, Attributes)>);

impl Entries {
    /// nvcc writes one unit, in which only addresses need relocating, and we read none of those.
    pub fn read(cubin: &Cubin) -> Result<Self> {
        let dwarf = gimli::Dwarf::load(|id| {
            let data = cubin
                .section_by_name(id.name())
                .map_or(Ok(&[][..]), |section| section.data());
            data.map(|data| EndianSlice::new(data, LittleEndian))
        })?;
        let mut all = BTreeMap::<usize, (DwTag, Attributes)>::new();
        let Some(unit) = dwarf.units().next()? else {
            return Ok(Self(all));
        };
        let abbreviations = dwarf.abbreviations(&unit)?;
        let mut cursor = unit.entries(&abbreviations);
        let mut ancestors = Vec::new();
        while let Some(entry) = cursor.next_dfs()? {
            let mut read = Attributes::default();
            for attribute in entry.attrs() {
                let text = || {
                    dwarf
                        .attr_line_string(attribute.value())
                        .map(|text| text.to_string_lossy().into_owned())
                };
                match (attribute.name(), attribute.value()) {
                    (gimli::DW_AT_name, _) => read.name = text()?,
                    (gimli::DW_AT_MIPS_linkage_name | gimli::DW_AT_linkage_name, _) => {
                        read.symbol = text()?
                    }
                    (gimli::DW_AT_byte_size, value) => read.size = value.udata_value(),
                    (gimli::DW_AT_bit_size, _) => read.bit_field = true,
                    (_, AttributeValue::Encoding(encoding)) => read.encoding = Some(encoding),
                    (
                        gimli::DW_AT_type | gimli::DW_AT_abstract_origin,
                        AttributeValue::UnitRef(to),
                    ) => read.target = Some(to.0),
                    (
                        gimli::DW_AT_type | gimli::DW_AT_abstract_origin,
                        AttributeValue::DebugInfoRef(to),
                    ) => read.target = Some(to.0),
                    (gimli::DW_AT_data_member_location, AttributeValue::Exprloc(mut code)) => {
                        if let Operation::PlusConstant { value } =
                            Operation::parse(&mut code.0, unit.encoding())?
                        {
                            read.number = Some(value.into());
                        }
                    }
                    (
                        gimli::DW_AT_data_member_location
                        | gimli::DW_AT_count
                        | gimli::DW_AT_const_value,
                        value,
                    ) => {
                        read.number = value
                            .udata_value()
                            .map(i128::from)
                            .or(value.sdata_value().map(i128::from));
                    }
                    _ => {}
                }
            }
            let offset = entry.offset().0;
            ancestors.truncate(entry.depth() as usize);
            if let Some((_, parent)) = ancestors.last().and_then(|parent| all.get_mut(parent)) {
                parent.children.push(offset);
            }
            ancestors.push(offset);
            all.insert(offset, (entry.tag(), read));
        }
        Ok(Self(all))
    }

    fn at(&self, offset: usize) -> Option<Entry<'_>> {
        self.0.get(&offset).map(|(tag, attributes)| Entry {
            all: self,
            tag: *tag,
            attributes,
        })
    }

    fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.0.keys().filter_map(|&offset| self.at(offset))
    }

    /// The functions, by symbol.
    pub fn functions(&self) -> impl Iterator<Item = (&str, Entry<'_>)> {
        let functions = self
            .iter()
            .filter(|entry| entry.tag == gimli::DW_TAG_subprogram);
        functions.map(|function| (&*function.attributes.symbol, function))
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    all: &'a Entries,
    pub tag: DwTag,
    pub attributes: &'a Attributes,
}

impl<'a> Entry<'a> {
    pub fn name(self) -> &'a str {
        &self.attributes.name
    }

    /// The name without template arguments.
    pub fn base_name(self) -> &'a str {
        self.name().split('<').next().unwrap_or_default()
    }

    pub fn target(self) -> Option<Self> {
        self.all.at(self.attributes.target?)
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        self.attributes
            .children
            .iter()
            .filter_map(|&offset| self.all.at(offset))
    }

    pub fn children_tagged(self, tag: DwTag) -> impl Iterator<Item = Self> {
        self.children().filter(move |child| child.tag == tag)
    }

    /// Those of a function's parameters that are described.
    pub fn parameters(self) -> impl Iterator<Item = Self> {
        self.children_tagged(gimli::DW_TAG_formal_parameter)
    }

    /// A struct's fields, which include its bases.
    pub fn members(self) -> impl Iterator<Item = Self> {
        self.children_tagged(gimli::DW_TAG_member)
            .filter(|member| member.attributes.number.is_some())
    }

    pub fn number(self) -> u64 {
        self.attributes.number.unwrap_or_default() as u64
    }

    /// This type, then what each alias or qualifier on it stands for.
    pub fn aliases(self) -> impl Iterator<Item = Self> {
        use gimli::{
            DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type,
        };
        let transparent = [
            DW_TAG_typedef,
            DW_TAG_const_type,
            DW_TAG_volatile_type,
            DW_TAG_restrict_type,
        ];
        std::iter::successors(Some(self), move |entry| {
            entry.target().filter(|_| transparent.contains(&entry.tag))
        })
    }

    /// This type without aliases and qualifiers.
    pub fn bare(self) -> Self {
        self.aliases().last().unwrap_or(self)
    }

    pub fn is_const(self) -> bool {
        self.aliases()
            .any(|alias| alias.tag == gimli::DW_TAG_const_type)
    }

    /// An array's lengths, outermost first.
    pub fn lengths(self) -> Vec<u64> {
        self.children_tagged(gimli::DW_TAG_subrange_type)
            .map(Self::number)
            .collect()
    }

    /// A type's size, unless it is incomplete.
    pub fn size(self) -> Option<u64> {
        let bare = self.bare();
        match bare.tag {
            gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type => Some(8),
            gimli::DW_TAG_array_type => {
                Some(bare.target()?.size()? * bare.lengths().iter().product::<u64>())
            }
            _ => bare.attributes.size,
        }
    }

    /// A type of the same program, if just one has this name.
    pub fn type_named(self, name: &str) -> Option<Self> {
        let tags = [
            gimli::DW_TAG_base_type,
            gimli::DW_TAG_typedef,
            gimli::DW_TAG_structure_type,
        ];
        let mut found = self
            .all
            .iter()
            .filter(|entry| tags.contains(&entry.tag) && entry.name() == name)
            .map(Self::bare);
        found
            .next()
            .filter(|first| found.all(|other| std::ptr::eq(other.attributes, first.attributes)))
    }
}
