//! Writes the Rust module that `nccl::include_kernels!` includes, in which `rt` is `nccl::kernel_rt`.

mod launcher;
mod names;
mod types;

use std::path::PathBuf;

use nccl_sys::Version;

use self::launcher::Launcher;
use self::types::Types;
use crate::signature::Kernel;
use crate::{Error, Result};

/// A file, compiled for each NCCL.
pub struct Source {
    pub file: PathBuf,
    pub images: Vec<Image>,
}

pub struct Image {
    pub nccl: Version,
    pub code: PathBuf,
    pub kernels: Vec<Kernel>,
}

pub fn module(sources: &[Source], unsafe_kernels: &[String], gdaki: bool) -> Result<String> {
    let all: Vec<&Kernel> = sources
        .iter()
        .flat_map(|source| &source.images[0].kernels)
        .collect();
    let is_called = |kernel: &Kernel, name: &str| {
        kernel.name == name || kernel.name.split('<').next() == Some(name)
    };
    if let Some(name) = unsafe_kernels
        .iter()
        .find(|name| !all.iter().any(|kernel| is_called(kernel, name)))
    {
        return Err(Error::Kernel {
            kernel: name.clone(),
            reason: "is named in `unsafe_launch` but not defined".into(),
        });
    }

    let mut types = Types::new();
    let mut code = String::new();
    let mut launchers = Vec::new();
    let modules: Vec<String> = (0..sources.len())
        .map(|index| format!("MODULE_{index}"))
        .collect();
    for (source, module) in sources.iter().zip(&modules) {
        code += &embed(source, module, gdaki)?;
        for (index, kernel) in source.images[0].kernels.iter().enumerate() {
            // Overloads, and namesakes in other namespaces, are told apart by their whole declarations.
            let namesakes = all
                .iter()
                .filter(|other| names::type_name(&other.name) == names::type_name(&kernel.name));
            let cpp = if namesakes.count() == 1 {
                kernel.name.clone()
            } else {
                kernel.declaration()
            };
            launchers.push(Launcher {
                name: types.names.for_type(&cpp),
                module,
                builds: source
                    .images
                    .iter()
                    .map(|image| &image.kernels[index])
                    .collect(),
                marked_unsafe: unsafe_kernels.iter().any(|name| is_called(kernel, name)),
            });
        }
    }
    code.extend(launchers.iter().map(|launcher| launcher.code(&mut types)));
    Ok(code + &types.code)
}

fn embed(source: &Source, module: &str, gdaki: bool) -> Result<String> {
    let (file, first) = (source.file.display(), &source.images[0]);
    if first.kernels.is_empty() {
        return Err(Error::Setting(format!(
            "{file} defines no kernel; a template needs `NCCL_RS_INSTANTIATE`"
        )));
    }
    if let Some(other) = source
        .images
        .iter()
        .find(|other| interface(other) != interface(first))
    {
        return Err(Error::Setting(format!(
            "{file} must define the same kernels with the same parameters for NCCL {} and {}",
            first.nccl, other.nccl
        )));
    }
    let images = source.images.iter().map(|Image { nccl, code, .. }| {
        format!(
            "        rt::Image {{ nccl: {}, code: &rt::Aligned(*include_bytes!({code:?})) }},\n",
            nccl.code()
        )
    });
    Ok(format!(
        "static {module}: rt::Module = rt::Module {{\n    file: {:?},\n    gdaki: {gdaki},\n    images: &[\n{}    ],\n}};\n\n",
        file.to_string(),
        images.collect::<String>(),
    ))
}

/// What the launchers show of an image, which must not depend on the NCCL.
fn interface(image: &Image) -> impl PartialEq {
    let kinds = |kernel: &Kernel| {
        kernel
            .arguments
            .iter()
            .map(|argument| argument.kind.clone())
            .collect::<Vec<_>>()
    };
    image
        .kernels
        .iter()
        .map(|kernel| (&kernel.name, kinds(kernel)))
        .collect::<Vec<_>>()
}
