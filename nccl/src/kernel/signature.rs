//! What `nccl-device` learns of a kernel from the compiler.

use std::ffi::CStr;

/// The driver reads an image as words.
#[derive(Debug)]
#[repr(C, align(16))]
pub struct Aligned<Bytes: ?Sized>(pub Bytes);

/// A source file, compiled against one NCCL's headers.
pub struct Image {
    /// That release's `NCCL_VERSION_CODE`.
    pub nccl: i32,
    /// A fat binary.
    pub code: &'static Aligned<[u8]>,
}

/// A source file.
pub struct Module {
    /// Its path in the build script.
    pub file: &'static str,
    /// Whether it has GIN's GDAKI backend.
    pub gdaki: bool,
    /// One for each NCCL.
    pub images: &'static [Image],
}

/// A kernel.
pub struct Signature {
    /// Its name in C++.
    pub name: &'static str,
    /// The file that defines it.
    pub module: &'static Module,
    /// One for each of the module's images.
    pub frames: &'static [Frame],
}

/// A kernel in one image.
pub struct Frame {
    /// Its symbol.
    pub symbol: &'static CStr,
    /// Where each of its parameters starts in a launch's scratch space.
    pub parameters: &'static [usize],
    /// Where each of its launcher's arguments goes there.
    pub slots: &'static [usize],
    /// What the launcher must check.
    pub needs: Needs,
}

/// What a kernel needs of its devcomm and its grid.
pub struct Needs {
    /// An LSA barrier for each block.
    pub lsa_barriers: bool,
    /// A rail barrier for each block.
    pub rail_barriers: bool,
    /// A world barrier for each block.
    pub world_barriers: bool,
    /// GIN, which it uses without checking.
    pub gin: bool,
    /// All its blocks resident at once, since it waits for others.
    pub residency: bool,
    /// The barriers of `ncclBarrierSession`, which NCCL 2.32 has only with GIN.
    pub bare_world_barriers: bool,
    /// Blocks of one dimension, since NCCL's groups number threads by `threadIdx.x` alone.
    pub flat_blocks: bool,
}
