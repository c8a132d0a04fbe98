//! The bindings against NVIDIA's real headers and libraries. None of this needs a GPU.
#![cfg(target_os = "linux")]

mod common;

use std::ffi::CStr;
use std::fmt::Debug;

use common::{compile, fetched, isolated};
use nccl_sys::device::{v2_28, v2_32};
use nccl_sys::{LoadError, Version, cache, load, ncclResult_t, ncclTeam};

const TEAM: ncclTeam = ncclTeam {
    nRanks: 4,
    rank: 0,
    stride: 1,
};

/// Compiles `declarations` against a wheel's headers and CUDA's real ones.
fn compiled(version: Version, declarations: &str) -> libloading::Library {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("libprobe.so");
    let cuda = cache::cuda_dir().unwrap().join("include");
    let source =
        format!("#include <nccl.h>\n#include <nccl_device.h>\nextern \"C\" {{ {declarations} }}");
    compile(
        &path,
        &source,
        &[fetched(version).join("include"), cuda.join("cccl"), cuda],
    );
    // SAFETY: it holds only constants.
    unsafe { libloading::Library::new(&path) }.unwrap()
}

#[track_caller]
fn assert_global<T: PartialEq + Debug>(library: &libloading::Library, name: &str, expected: T) {
    // SAFETY: each caller declares the global with the C type that `T` binds.
    let actual = unsafe { &**library.get::<*const T>(name).unwrap() };
    assert_eq!(actual, &expected);
}

#[test]
fn initializers_and_sizes_match_the_headers_of_2_28() {
    let c = compiled(
        Version::MINIMUM,
        "ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
         ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
         size_t sizes[] = {sizeof(ncclDevComm), sizeof(ncclDevCommRequirements), sizeof(ncclWindow_vidmem)};",
    );
    assert_global(&c, "config", nccl_sys::ncclConfig_t::initializer());
    assert_global(&c, "estimate", nccl_sys::ncclSimInfo_t::initializer());
    use v2_28::*;
    assert_global(
        &c,
        "sizes",
        [
            size_of::<ncclDevComm>(),
            size_of::<ncclDevCommRequirements>(),
            size_of::<ncclWindow_vidmem>(),
        ],
    );
}

#[test]
fn initializers_and_sizes_match_the_headers_of_2_32() {
    let c = compiled(
        *v2_32::VERSIONS.end(),
        "ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
         ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
         size_t sizes[] = {sizeof(ncclDevComm), sizeof(ncclWindow_vidmem), sizeof(ncclSegmentWindow)};",
    );
    use v2_32::*;
    assert_global(&c, "requirements", ncclDevCommRequirements::initializer());
    assert_global(&c, "properties", ncclCommProperties::initializer());
    assert_global(
        &c,
        "sizes",
        [
            size_of::<ncclDevComm>(),
            size_of::<ncclWindow_vidmem>(),
            size_of::<ncclSegmentWindow>(),
        ],
    );
}

#[test]
fn nccl_2_28_7_loads_and_refuses_the_newer_device_api() {
    isolated(
        |_, child| {
            child.env("NCCL_HOME", fetched(Version::MINIMUM));
        },
        || {
            let nccl = load().unwrap();
            assert_eq!(nccl.version(), Version::new(2, 28, 7));
            // SAFETY: NCCL returns a static string for any result.
            let text =
                unsafe { CStr::from_ptr(nccl.ncclGetErrorString(ncclResult_t::ncclSuccess)) };
            assert_eq!(text, c"no error");
            assert!(matches!(
                v2_32::Functions::new(nccl),
                Err(LoadError::OtherDeviceApi { .. })
            ));
        },
    );
}

#[test]
fn nccl_2_32_7_loads_and_fills_in_its_own_structs() {
    isolated(
        |_, child| {
            child.env("NCCL_RS_LIBRARY", fetched(*v2_32::VERSIONS.end()));
        },
        || {
            let functions = v2_32::Functions::new(load().unwrap()).unwrap();
            let mut handle = v2_32::ncclLsaBarrierHandle::default();
            let mut needs = v2_32::ncclDevResourceRequirements::default();
            // SAFETY: both outputs are valid for writes.
            let result = unsafe {
                functions.ncclLsaBarrierCreateRequirement(TEAM, 3, &mut handle, &mut needs)
            };
            assert_eq!((result, handle.nBarriers), (ncclResult_t::ncclSuccess, 3));
            assert_eq!(needs.outBufferHandle, &raw mut handle.bufHandle);
        },
    );
}
