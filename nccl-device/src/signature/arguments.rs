//! What a launcher must take for each of a kernel's parameters.

use super::data::{self, Data};
use super::entries::Entry;

/// The element types that buffers and windows have in Rust.
const ELEMENTS: [&str; 12] = [
    "i8",
    "u8",
    "i32",
    "u32",
    "i64",
    "u64",
    "f32",
    "f64",
    "rt::f16",
    "rt::bf16",
    "rt::F8E4M3",
    "rt::F8E5M2",
];

/// A struct with more memory and handles than this would give an unusable launcher.
const MOST_ARGUMENTS: usize = 256;
/// nvcc describes a parameter of up to this many bytes even if the kernel never uses it.
const ALWAYS_DESCRIBED: u64 = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: String,
    pub kind: Kind,
    /// Which C++ parameter it fills, from which byte.
    pub parameter: usize,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Value(Data),
    Memory(Memory),
    /// Something that a devcomm hands out, by the name of its type in `rt`.
    Handle(&'static str),
    /// `nccl_rs::DevComm`.
    Comm,
    /// `ncclDevComm`.
    BareComm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Memory {
    pub form: Form,
    /// `None` if Rust's buffers have no such type, and so any will do.
    pub element: Option<String>,
    pub element_size: u64,
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Span,
    Slice,
    SymPtr,
    Window,
    Pointer,
}

/// The arguments that fill parameters of these `sizes`, or why there can be none.
///
/// nvcc does not describe a large struct that the kernel never uses. It gets no argument.
pub(super) fn of(kernel: Entry, sizes: &[u64]) -> Result<Vec<Argument>, String> {
    let described: Vec<_> = kernel.parameters().collect();
    let positions = positions(&described, sizes).ok_or(
        "has an unused parameter that cannot be told from its neighbour: use it or remove it",
    )?;
    let is_lost = |at: &usize| sizes[*at] <= ALWAYS_DESCRIBED && !positions.contains(at);
    if let Some(lost) = (0..sizes.len()).find(is_lost) {
        return Err(format!(
            "cannot be launched from Rust: nvcc does not describe parameter {}",
            lost + 1
        ));
    }
    let mut arguments = Vec::new();
    for (parameter, position) in described.into_iter().zip(positions) {
        let name = parameter.name();
        let taken = parameter.target().and_then(|declared| {
            take_apart(declared, name.to_owned(), (position, 0), &mut arguments)
        });
        taken.ok_or_else(|| {
            format!(
                "cannot be launched from Rust: parameter {} (`{name}`) holds a reference, a union or \
                 bit-field beside an address, or more than {MOST_ARGUMENTS} parts",
                position + 1
            )
        })?;
    }
    Ok(arguments)
}

/// Where the described parameters stand among all, if their sizes allow just one answer.
fn positions(described: &[Entry], sizes: &[u64]) -> Option<Vec<usize>> {
    let fits = |parameter: &Entry, position: &usize| {
        parameter.target().and_then(Entry::size) == Some(sizes[*position])
    };
    let (mut forward, mut backward) = (0..sizes.len(), 0..sizes.len());
    let earliest = described
        .iter()
        .map(|parameter| forward.find(|position| fits(parameter, position)));
    let earliest: Vec<_> = earliest.collect::<Option<_>>()?;
    let mut from_end = described.iter().zip(&earliest).rev();
    from_end
        .all(|(parameter, first)| {
            backward.rfind(|position| fits(parameter, position)) == Some(*first)
        })
        .then_some(earliest)
}

fn take_apart(
    declared: Entry,
    name: String,
    (parameter, offset): (usize, u64),
    into: &mut Vec<Argument>,
) -> Option<()> {
    let bare = declared.bare();
    let whole = known(bare).or_else(|| {
        (!holds_known(bare))
            .then(|| Data::of(declared))
            .flatten()
            .map(Kind::Value)
    });
    if let Some(kind) = whole {
        into.push(Argument {
            name,
            kind,
            parameter,
            offset,
        });
        return (into.len() <= MOST_ARGUMENTS).then_some(());
    }
    match bare.tag {
        gimli::DW_TAG_array_type => {
            let (item, step) = (bare.target()?, bare.target()?.size()?);
            (0..bare.lengths().iter().product()).try_for_each(|i: u64| {
                take_apart(
                    item,
                    format!("{name}_{i}"),
                    (parameter, offset + i * step),
                    into,
                )
            })
        }
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => {
            bare.members().try_for_each(|member| {
                let name = if data::is_base(member) {
                    name.clone()
                } else {
                    format!("{name}_{}", member.name())
                };
                let declared = member.target().filter(|_| !member.attributes.bit_field)?;
                take_apart(declared, name, (parameter, offset + member.number()), into)
            })
        }
        _ => None,
    }
}

fn holds_known(bare: Entry) -> bool {
    let inner =
        |declared: Option<Entry>| declared.is_some_and(|declared| holds_known(declared.bare()));
    known(bare).is_some()
        || (bare.tag == gimli::DW_TAG_array_type && inner(bare.target()))
        || bare.members().any(|member| inner(member.target()))
}

/// Recognises the types that a launcher fills in by itself. Names lack their namespaces here, so
/// ours are told from a user's by their members.
fn known(bare: Entry) -> Option<Kind> {
    if bare.tag == gimli::DW_TAG_pointer_type {
        return Some(match bare.target() {
            Some(window) if window.bare().name() == "ncclWindow_vidmem" => {
                memory(Form::Window, None, true)
            }
            element => memory(
                Form::Pointer,
                element,
                !element.is_some_and(Entry::is_const),
            ),
        });
    }
    let sized = |form, slice| {
        member(slice, "reporter_")?;
        let element = member(slice, "data_")?.target()?;
        Some(memory(form, Some(element), !element.is_const()))
    };
    match bare.base_name() {
        "Span" => sized(Form::Span, bare.members().next()?.target()?),
        "Slice" => sized(Form::Slice, bare),
        "DevComm" => member(member(bare, "extras")?, "patience").map(|_| Kind::Comm),
        "Resource" => member(bare, "resource_bytes").map(|_| Kind::Handle("Resource")),
        "ncclDevComm" => Some(Kind::BareComm),
        "ncclTeam" => Some(Kind::Handle("Team")),
        "ncclMultimemHandle" => Some(Kind::Handle("Multimem")),
        "ncclLLA2AHandle" => Some(Kind::Handle("LowLatency")),
        "ncclSymPtr" => sym_ptr(bare),
        _ => None,
    }
}

fn member<'a>(record: Entry<'a>, name: &str) -> Option<Entry<'a>> {
    Some(
        record
            .members()
            .find(|member| member.name() == name)?
            .target()?
            .bare(),
    )
}

/// An `ncclSymPtr<T>` has no member of type `T`, which only its name tells.
fn sym_ptr(bare: Entry) -> Option<Kind> {
    let argument = bare
        .name()
        .strip_prefix("ncclSymPtr<")?
        .strip_suffix('>')?
        .trim();
    let element = argument.trim_start_matches("const ");
    Some(memory(
        Form::SymPtr,
        bare.type_named(element),
        element == argument,
    ))
}

fn memory(form: Form, element: Option<Entry>, writable: bool) -> Kind {
    // `char` stands for bytes of any kind, as `void` does.
    let typed = element
        .map(Entry::bare)
        .filter(|element| element.name() != "char");
    Kind::Memory(Memory {
        form,
        element: typed
            .and_then(data::scalar)
            .filter(|rust| ELEMENTS.contains(&&**rust)),
        element_size: element.and_then(Entry::size).unwrap_or(1).max(1),
        writable,
    })
}
