//! Rust twins of the structs and enums that kernels take by value.

use super::names::Names;
use crate::signature::{Data, Record};

/// The types defined so far.
pub struct Types {
    pub names: Names,
    pub code: String,
    defined: Vec<(Data, Twin)>,
}

#[derive(Clone)]
struct Twin {
    path: String,
    align: u64,
}

impl Types {
    pub fn new() -> Self {
        // The generated code and its derives name these.
        let names = Names::taken(&[
            "Clone",
            "Copy",
            "Debug",
            "Default",
            "Eq",
            "Into",
            "PartialEq",
        ]);
        Self {
            names,
            code: String::new(),
            defined: Vec::new(),
        }
    }

    /// The Rust type for `data`, which is defined on first use.
    pub fn path(&mut self, data: &Data) -> String {
        self.twin(data).path
    }

    fn twin(&mut self, data: &Data) -> Twin {
        if let Some((_, twin)) = self.defined.iter().find(|(defined, _)| defined == data) {
            return twin.clone();
        }
        let twin = match data {
            Data::Scalar(path, size) => Twin {
                path: path.clone(),
                align: *size,
            },
            Data::Array(item, length) => {
                let item = self.twin(item);
                Twin {
                    path: format!("[{}; {length}]", item.path),
                    ..item
                }
            }
            Data::Enum {
                name,
                integer,
                size,
                values,
            } => Twin {
                path: self.define_enum(name, integer, values),
                align: *size,
            },
            Data::Record(record) => self.define_struct(record),
        };
        self.defined.push((data.clone(), twin.clone()));
        twin
    }

    /// A C++ enum may hold any value of its integer, so a Rust enum will not do.
    fn define_enum(&mut self, cpp: &str, integer: &str, values: &[(String, i128)]) -> String {
        let name = self.names.for_type(cpp);
        let mut names = Names::default();
        let constants = values.iter().map(|(cpp, value)| {
            format!(
                "    #[doc = {:?}]\n    pub const {}: Self = Self({value});\n",
                format!("`{cpp}`"),
                names.for_constant(cpp)
            )
        });
        self.code += &format!(
            "#[doc = {:?}]\n#[repr(transparent)]\n#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]\n\
             pub struct {name}(pub {integer});\n\nimpl {name} {{\n{}}}\n\n",
            format!("The C++ enum `{cpp}`."),
            constants.collect::<String>(),
        );
        name
    }

    /// Pads by hand only where C++ aligns more than the fields' types explain. The compiler then
    /// checks each offset and the size against nvcc's.
    fn define_struct(&mut self, record: &Record) -> Twin {
        let twins: Vec<Twin> = record
            .fields
            .iter()
            .map(|field| self.twin(&field.data))
            .collect();
        let name = self.names.for_type(&record.name);
        let natural = twins.iter().map(|twin| twin.align).max().unwrap_or(1);
        let misplaced = record
            .fields
            .iter()
            .zip(&twins)
            .any(|(field, twin)| field.offset % twin.align != 0);
        let packed = misplaced || !record.size.is_multiple_of(natural);
        let align = if packed { 1 } else { natural };

        let mut names = Names::default();
        let (mut body, mut checks, mut end) = (String::new(), String::new(), 0_u64);
        let padding = |from: u64, to: u64, align: u64| match from.next_multiple_of(align) < to {
            true => format!(
                "    /// Padding.\n    pub _padding_{from}: [u8; {}],\n",
                to - from
            ),
            false => String::new(),
        };
        for (field, twin) in record.fields.iter().zip(&twins) {
            let (ident, offset) = (names.for_value(&field.name), field.offset);
            body += &padding(end, offset, twin.align.min(align));
            body += &format!(
                "    #[doc = {:?}]\n    pub {ident}: {},\n",
                format!("`{}`", field.name),
                twin.path
            );
            checks +=
                &format!("    assert!(::core::mem::offset_of!({name}, {ident}) == {offset});\n");
            end = offset + field.data.size();
        }
        body += &padding(end, record.size, align);
        self.code += &format!(
            "#[doc = {doc:?}]\n#[repr({repr})]\n#[derive(Clone, Copy, Debug, PartialEq)]\npub struct {name} {{\n{body}}}\n\n\
             const _: () = {{\n{checks}    assert!(::core::mem::size_of::<{name}>() == {size});\n}};\n\n\
             impl Default for {name} {{\n    fn default() -> Self {{\n        \
             // SAFETY: every field is made of numbers and `bool`s.\n        unsafe {{ ::core::mem::zeroed() }}\n    }}\n}}\n\n",
            doc = format!("The C++ struct `{}`, laid out as nvcc has it.", record.name),
            repr = if packed { "C, packed" } else { "C" },
            size = record.size,
        );
        Twin { path: name, align }
    }
}
