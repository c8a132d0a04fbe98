//! Launching users' kernels.
//!
//! `nccl-device` describes each kernel in a `signature`. A `function` is one that has been loaded
//! for a devcomm, and a `call` fills in its parameters, laid out as `abi` says, and launches it.
//! Kernels report failures through their `status`. `nccl-fast` launches its own through `raw`.

mod abi;
mod call;
mod function;
mod grid;
mod module;
mod raw;
pub(crate) mod reserved;
mod signature;
pub(crate) mod status;

pub use grid::Grid;

/// What generated launchers and `nccl-fast` are made of. It changes with them, and is not for other use.
pub mod rt {
    pub use cudarc::driver::sys::CUfunction;
    pub use float8::{F8E4M3, F8E5M2};
    pub use half::{bf16, f16};

    pub use super::abi::Patience;
    pub use super::call::{Argument, Form, Scratch};
    pub use super::function::Kernel;
    pub use super::raw::*;
    pub use super::signature::{Aligned, Frame, Image, Module, Needs, Signature};
    pub use crate::memory::Facts;
    pub use crate::{
        DevComm, Grid, LowLatency, Multimem, Resource, Result, Source, Target, Team, WindowSource,
        WindowTarget,
    };
}

/// Includes the launchers that `nccl_device::Build::compile(NAME)` has generated, as module `NAME`.
///
/// ```ignore
/// nccl::include_kernels!(unsafe mod ring);
///
/// ring::Shift::load(&dev)?.launch(Grid::new(1, 256), &send, &mut recv)?;
/// ```
///
/// # Safety
///
/// The `unsafe` vouches for the CUDA C++. Each kernel must be sound for every scalar, grid, devcomm
/// and length, whatever its memory holds and whatever the other ranks pass and launch; must not write
/// through what it declares `const`; and must flush its puts before it exits. A kernel that takes memory with
/// no length cannot promise that, so its `launch` is `unsafe`. Name any other such kernel in
/// `Build::unsafe_launch`.
#[macro_export]
macro_rules! include_kernels {
    ($(#[$attribute:meta])* $visibility:vis unsafe mod $name:ident $(;)?) => {
        $(#[$attribute])*
        #[allow(dead_code, non_camel_case_types, clippy::all, clippy::pedantic)]
        $visibility mod $name {
            use $crate::kernel_rt as rt;
            ::core::include!(::core::concat!(::core::env!("OUT_DIR"), "/", ::core::stringify!($name), ".rs"));
        }
    };
}
