//! Types that are only bytes, and so pass by value.

use super::demangle;
use super::entries::Entry;

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    /// A Rust type's path, and its size.
    Scalar(String, u64),
    Array(Box<Data>, u64),
    Enum {
        name: String,
        integer: String,
        size: u64,
        values: Vec<(String, i128)>,
    },
    Record(Record),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub name: String,
    pub size: u64,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub offset: u64,
    pub data: Data,
}

impl Data {
    pub fn size(&self) -> u64 {
        match self {
            Self::Scalar(_, size) | Self::Enum { size, .. } | Self::Record(Record { size, .. }) => {
                *size
            }
            Self::Array(item, length) => item.size() * length,
        }
    }

    fn bytes(size: u64) -> Self {
        Self::Array(Box::new(Self::Scalar("u8".to_owned(), 1)), size)
    }

    /// The type, unless it holds an address or is incomplete.
    pub(super) fn of(declared: Entry) -> Option<Self> {
        let (bare, size) = (declared.bare(), declared.size()?);
        if declared.aliases().any(|alias| alias.name() == "size_t") {
            return Some(Self::Scalar("usize".to_owned(), size));
        }
        if let Some(scalar) = scalar(bare) {
            return Some(Self::Scalar(scalar, size));
        }
        let name = declared
            .aliases()
            .map(readable_name)
            .filter(|name| !name.is_empty())
            .last()
            .unwrap_or_default();
        match bare.tag {
            gimli::DW_TAG_base_type => Some(Self::bytes(size)),
            gimli::DW_TAG_array_type => {
                let item = Self::of(bare.target()?)?;
                Some(
                    bare.lengths()
                        .into_iter()
                        .rfold(item, |item, length| Self::Array(Box::new(item), length)),
                )
            }
            gimli::DW_TAG_enumeration_type => {
                let values = bare
                    .children()
                    .map(|value| Some((readable_name(value), value.attributes.number?)));
                let values: Vec<_> = values.collect::<Option<_>>()?;
                let sign = if values.iter().any(|(_, value)| *value < 0) {
                    'i'
                } else {
                    'u'
                };
                Some(Self::Enum {
                    name,
                    integer: format!("{sign}{}", size * 8),
                    size,
                    values,
                })
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                let mut fields = fields(bare)?;
                if bare.tag == gimli::DW_TAG_union_type
                    || bare.members().any(|member| member.attributes.bit_field)
                {
                    fields = vec![Field {
                        name: "bytes".to_owned(),
                        offset: 0,
                        data: Self::bytes(size),
                    }];
                }
                Some(Self::Record(Record { name, size, fields }))
            }
            _ => None,
        }
    }
}

fn fields(record: Entry) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    for member in record.members() {
        let (offset, data) = (member.number(), Data::of(member.target()?)?);
        match data {
            Data::Record(base) if is_base(member) => {
                fields.extend(base.fields.into_iter().map(|field| Field {
                    offset: offset + field.offset,
                    ..field
                }));
            }
            // An empty struct may share its place with the next field.
            Data::Record(empty) if empty.fields.is_empty() => {}
            data => fields.push(Field {
                name: member.name().to_owned(),
                offset,
                data,
            }),
        }
    }
    Some(fields)
}

/// nvcc describes a base class as a member.
pub(super) fn is_base(member: Entry) -> bool {
    member.name().starts_with("__b_")
}

/// The Rust type for a number of C++ or CUDA.
pub(super) fn scalar(bare: Entry) -> Option<String> {
    let bits = bare.attributes.size? * 8;
    Some(match (bare.name(), bare.attributes.encoding) {
        ("__half", _) => "rt::f16".to_owned(),
        ("__nv_bfloat16", _) => "rt::bf16".to_owned(),
        ("__nv_fp8_e4m3", _) => "rt::F8E4M3".to_owned(),
        ("__nv_fp8_e5m2", _) => "rt::F8E5M2".to_owned(),
        // Whether `char` has a sign depends on the host, and a program must build on any.
        ("char", _) => "u8".to_owned(),
        (_, Some(gimli::DW_ATE_boolean)) => "bool".to_owned(),
        (_, Some(gimli::DW_ATE_float)) if bits == 32 || bits == 64 => format!("f{bits}"),
        (_, Some(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char)) => format!("i{bits}"),
        (_, Some(gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char)) => format!("u{bits}"),
        _ => return None,
    })
}

/// nvcc mangles the names of scoped enums and their values.
fn readable_name(entry: Entry) -> String {
    match demangle(entry.name()) {
        Some(path) => path.rsplit("::").next().unwrap_or_default().to_owned(),
        None => entry.name().to_owned(),
    }
}
