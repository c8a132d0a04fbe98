//! Runs bindgen on a wheel's headers.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};
use bindgen::{Builder, EnumVariation, Formatter, MacroTypeVariation, RustTarget};

/// Stands in for libc and the CUDA toolkit, so that the output depends on the wheel alone.
const PRELUDE: &str = "
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
typedef int CUmemLocationType;
#define CUDART_VERSION 13000
#define INT_MAX 2147483647
#define INT_MIN (-2147483647 - 1)
#define UINT32_MAX 4294967295U
#define NULL nullptr
#define __host__
#define __device__
#define __forceinline__ inline
#include <nccl.h>
";

const REPLACED_HEADERS: &str = "assert.h cassert cstddef cstdint cuda.h cuda_bf16.h cuda_fp16.h \
    cuda_fp8.h cuda_runtime.h limits.h stdbool.h stddef.h stdint.h stdio.h";

/// The types that a host program fills in, reads back or passes to a kernel.
const DEVICE_TYPES: &str = "ncclDev(Comm|CommRequirements|ResourceRequirements|ResourceHandle)(_t)?\
    |ncclTeam(Requirements)?(_t)?|nccl(Multimem|LsaBarrier|GinBarrier|LLA2A)Handle(_t)?\
    |ncclGin(Signal|Counter)_t";

/// The host and device API of a 2.28 wheel.
pub fn v2_28(wheel: &Path) -> Result<String> {
    let builder = Builder::default()
        .allowlist_function("nccl.*")
        .allowlist_file(".*/nccl\\.h")
        .blocklist_function("pnccl.*")
        .allowlist_type("ncclNetDeviceType");
    generate(builder, wheel, "nccl_device.h")
}

/// The device API of a 2.32 wheel, less the types that it shares with 2.28.
pub fn v2_32(wheel: &Path) -> Result<String> {
    let builder = Builder::default()
        .allowlist_function("ncclCommQueryProperties|ncclDevComm(Create|Destroy)")
        .allowlist_function("nccl(LsaBarrier|GinBarrier|LLA2A)CreateRequirement")
        .allowlist_function("ncclGet(Lsa|Peer|Multimem|LsaMultimem)DevicePointer")
        .allowlist_var("NCCL_(API_MAGIC|VERSION_CODE|GIN_MAX_CONNECTIONS)")
        .blocklist_type("ncclComm|ncclComm_t|ncclResult_t|ncclTeam|ncclTeam_t|ncclWindow_t")
        .parse_callbacks(Box::new(SharedTypesArePlainData))
        .raw_line("pub use crate::{ncclTeam, ncclTeam_t};")
        .raw_line("use crate::{ncclComm_t, ncclResult_t, ncclWindow_t};");
    generate(builder, wheel, "nccl_device/host.h")
}

/// Without this, bindgen derives nothing for a struct that holds one of the shared types.
#[derive(Debug)]
struct SharedTypesArePlainData;

impl ParseCallbacks for SharedTypesArePlainData {
    fn blocklisted_type_implements_trait(
        &self,
        _: &str,
        _: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        Some(ImplementsTrait::Yes)
    }
}

fn generate(builder: Builder, wheel: &Path, header: &str) -> Result<String> {
    let stubs = tempfile::tempdir()?;
    for name in REPLACED_HEADERS.split_whitespace() {
        fs::write(stubs.path().join(name), "")?;
    }
    let bindings = builder
        .header_contents("all.hpp", &format!("{PRELUDE}#include <{header}>\n"))
        .detect_include_paths(false)
        // aarch64 Linux has the same layouts, which the generated assertions check there.
        .clang_args([
            "--target=x86_64-unknown-linux-gnu",
            "-std=c++17",
            "-nostdinc",
        ])
        .clang_arg(format!("-I{}", stubs.path().display()))
        .clang_arg(format!("-I{}", wheel.join("include").display()))
        .allowlist_type(DEVICE_TYPES)
        .rust_target(RustTarget::stable(85, 0).map_err(|error| anyhow::anyhow!("{error}"))?)
        .use_core()
        .generate_comments(false)
        .derive_default(true)
        .derive_partialeq(true)
        .default_macro_constant_type(MacroTypeVariation::Signed)
        .default_enum_style(EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .merge_extern_blocks(true)
        .formatter(Formatter::Prettyplease)
        .generate()
        .with_context(|| format!("cannot parse the headers in {}", wheel.display()))?;
    // The library is loaded at run time, so the declarations become a table of pointers.
    Ok(bindings
        .to_string()
        .replace("unsafe extern \"C\" {", "crate::table::function_table! {"))
}
