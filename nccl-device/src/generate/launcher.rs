//! One kernel's launcher.

use super::names::Names;
use super::types::Types;
use crate::signature::{Form, Kernel, Kind, Memory, Needs};

/// Each parameter starts at a multiple of this in the launch's scratch space.
const PARAMETER_ALIGN: u64 = 16;

pub struct Launcher<'a> {
    pub name: String,
    /// The static that holds its file's code.
    pub module: &'a str,
    /// The kernel as compiled for each NCCL, in the order of the module's images.
    pub builds: Vec<&'a Kernel>,
    pub marked_unsafe: bool,
}

impl Launcher<'_> {
    pub fn code(&self, types: &mut Types) -> String {
        let Self {
            name,
            module,
            builds,
            ..
        } = self;
        let kernel = builds[0];
        let mut names = Names::taken(&["grid", "call", "scratch"]);
        let (mut parameters, mut steps, mut unsized_memory) =
            (String::new(), String::new(), Vec::new());
        for (slot, argument) in kernel.arguments.iter().enumerate() {
            let ident = names.for_value(&argument.name);
            let (declared, step) = match &argument.kind {
                Kind::Comm => (None, format!("comm({slot})")),
                Kind::BareComm => (None, format!("bare_comm({slot})")),
                Kind::Value(data) => (Some(types.path(data)), format!("value({slot}, {ident})")),
                Kind::Handle(handle) => (
                    Some(format!("rt::{handle}")),
                    format!("handle({slot}, {ident:?}, {ident})?"),
                ),
                Kind::Memory(memory) => {
                    if !matches!(memory.form, Form::Span | Form::Slice) {
                        unsized_memory.push(format!("`{ident}`"));
                    }
                    let (declared, method) = pass(memory);
                    let form = format!(
                        "form: rt::Form::{:?}, element_size: {}",
                        memory.form, memory.element_size
                    );
                    (
                        Some(declared),
                        format!(
                            "{method}(rt::Argument {{ slot: {slot}, name: {ident:?}, {form} }}, {ident})?"
                        ),
                    )
                }
            };
            parameters.extend(declared.map(|declared| format!("        {ident}: {declared},\n")));
            steps += &format!("            call.{step};\n");
        }

        let mut obligations = String::new();
        if !unsized_memory.is_empty() {
            obligations += &format!(
                "    ///\n    /// The kernel does not learn the length of {}: it must stay in bounds on every rank.\n",
                unsized_memory.join(", ")
            );
        }
        if self.marked_unsafe {
            obligations += "    ///\n    /// The kernel must be sound for these arguments, and its puts must be flushed by a later\n    \
                            /// kernel that takes the same windows.\n";
        }
        let (safety, qualifier) = if obligations.is_empty() {
            ("", "")
        } else {
            ("    ///\n    /// # Safety\n", "unsafe ")
        };
        let frames: String = builds.iter().map(|build| frame(build)).collect();
        format!(
            r#"#[doc = {doc:?}]
#[derive(Debug)]
pub struct {name}(rt::Kernel);

impl {name} {{
    /// Loads the kernel, for launches on `dev`.
    pub fn load(dev: &rt::DevComm) -> rt::Result<Self> {{
        static SIGNATURE: rt::Signature = rt::Signature {{
            name: {cpp:?},
            module: &{module},
            frames: &[
{frames}            ],
        }};
        // SAFETY: nvcc compiled the module, and described the frames.
        unsafe {{ rt::Kernel::load(dev, &SIGNATURE) }}.map(Self)
    }}

    /// The driver's handle of the kernel.
    pub fn function(&self) -> rt::CUfunction {{
        self.0.function()
    }}

    /// The most blocks of this shape that the GPU can hold at once.
    pub fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> rt::Result<u32> {{
        self.0.resident_blocks(threads, shared_bytes)
    }}

    /// Queues the kernel. The comm's `wait` says whether it succeeded.
{safety}{obligations}    #[inline]
    #[track_caller]
    pub {qualifier}fn launch<'stream>(
        &self,
        grid: impl Into<rt::Grid<'stream>>,
{parameters}    ) -> rt::Result<()> {{
        let mut scratch = rt::Scratch::<{words}>::default();
        let mut call = self.0.call(grid.into(), &mut scratch)?;
        // SAFETY: the slots have these types, and `include_kernels!` or the caller vouches for the kernel.
        unsafe {{
{steps}            call.launch()
        }}
    }}
}}

"#,
            doc = format!("Launches `{}`.", kernel.declaration()),
            cpp = kernel.name,
            words = builds
                .iter()
                .map(|build| starts(build).1)
                .max()
                .unwrap_or(0)
                / PARAMETER_ALIGN,
        )
    }
}

/// The Rust type that stands for `memory`, and the method that passes it.
fn pass(memory: &Memory) -> (String, &'static str) {
    let in_window = matches!(memory.form, Form::Span | Form::SymPtr | Form::Window);
    let (reference, bound, method) = match (in_window, memory.writable) {
        (true, true) => ("&mut ", "WindowTarget", "write_window"),
        (true, false) => ("&", "WindowSource", "read_window"),
        (false, true) => ("&mut ", "Target", "write"),
        (false, false) => ("&", "Source", "read"),
    };
    let element = memory
        .element
        .as_ref()
        .map(|element| format!("<Element = {element}>"));
    (
        format!("{reference}impl rt::{bound}{}", element.unwrap_or_default()),
        method,
    )
}

/// Where each parameter starts, and where the last one ends.
fn starts(kernel: &Kernel) -> (Vec<u64>, u64) {
    let mut end = 0;
    let place = |size: &u64| {
        let start = end;
        end += size.next_multiple_of(PARAMETER_ALIGN);
        start
    };
    (kernel.sizes.iter().map(place).collect(), end)
}

fn frame(kernel: &Kernel) -> String {
    let (parameters, _) = starts(kernel);
    let slots: Vec<u64> = kernel
        .arguments
        .iter()
        .map(|argument| parameters[argument.parameter] + argument.offset)
        .collect();
    let needs: Needs = kernel.needs;
    format!(
        "                rt::Frame {{\n                    symbol: c{:?},\n                    parameters: &{parameters:?},\n                    \
         slots: &{slots:?},\n                    needs: rt::{needs:?},\n                }},\n",
        kernel.symbol
    )
}
