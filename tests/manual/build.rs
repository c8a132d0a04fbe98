//! Makes a module of each block of Rust, named after its page and line.

mod pages;

use std::path::{Path, PathBuf};
use std::{env, fs};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

fn main() {
    println!("cargo::rerun-if-changed=given");
    watch(&pages::root().join("docs"));
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let mut modules = String::new();
    for page in pages::pages() {
        watch(&page);
        let name = page.file_stem().unwrap().to_str().unwrap();
        for (line, code) in rust_blocks(&fs::read_to_string(&page).unwrap()) {
            if is_compiled_elsewhere(name, &code) {
                continue;
            }
            let module = format!("{}_line_{line}", name.to_lowercase().replace('-', "_"));
            let file = out.join(&module).with_extension("rs");
            fs::write(&file, complete(name, code)).unwrap();
            modules += &format!("#[path = {file:?}] mod {module};\n");
        }
    }
    assert!(modules.contains("readme_"), "the first program is missing");
    fs::write(out.join("modules.rs"), modules).unwrap();
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

/// `nccl-candle` has its page as a doctest, and `tests/tests/kernels.rs` builds the first kernel's crate.
fn is_compiled_elsewhere(page: &str, code: &str) -> bool {
    let is_file = |name| code.starts_with(&format!("// {name}\n"));
    page == "candle" || page == "kernels" && (is_file("build.rs") || is_file("src/main.rs"))
}

/// Each block's first line and its text.
fn rust_blocks(text: &str) -> Vec<(usize, String)> {
    let (mut blocks, mut open) = (Vec::new(), None);
    for (event, span) in Parser::new(text).into_offset_iter() {
        match (event, &mut open) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))), _)
                if language.starts_with("rust") =>
            {
                open = Some((text[..span.start].lines().count() + 1, String::new()));
            }
            (Event::Text(part), Some((_, code))) => code.push_str(&part),
            (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take()),
            _ => {}
        }
    }
    blocks
}

/// A program must stand by itself. Anything else becomes the body of a function.
fn complete(page: &str, code: String) -> String {
    if code.contains("fn main(") {
        return code;
    }
    let given = fs::read_to_string(format!("given/{page}.rs")).unwrap_or_default();
    format!(
        "use crate::prelude::*;\n\
         fn fragment() -> anyhow::Result<()> {{\n{given}\n{{\n{code}}};\nOk(())\n}}\n"
    )
}
