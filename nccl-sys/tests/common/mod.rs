//! Small libraries that the tests compile, and a process of its own for each test that loads one.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use nccl_sys::{Functions, Version, cache};

/// Compiles C++ `source` into a shared library at `path`.
pub fn compile(path: &Path, source: &str, include: &[PathBuf]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = path.with_extension("cc");
    fs::write(&file, source).unwrap();
    let mut compiler = Command::new("c++");
    for folder in include {
        compiler.arg("-I").arg(folder);
    }
    // Like the real library, it has a soname and cannot be unloaded.
    let soname = format!(
        "-Wl,-z,nodelete,-soname,{}",
        path.file_name().unwrap().display()
    );
    compiler
        .args(["-std=c++17", "-shared", "-fPIC", &soname, "-o"])
        .arg(path)
        .arg(file);
    assert!(compiler.status().unwrap().success());
}

/// Puts in `folder` a library that passes for NCCL `version`, less the functions in `without`.
pub fn fake_nccl(folder: &Path, version: &str, without: &[&str]) {
    let code = version.parse::<Version>().unwrap().code();
    let others: String = Functions::NAMES
        .iter()
        .filter(|name| **name != "ncclGetVersion" && !without.contains(name))
        .map(|name| format!("void {name}() {{}}"))
        .collect();
    let source = format!(
        r#"extern "C" {{
            extern const char banner[] = "\0NCCL version {version}+cuda13.0";
            int ncclGetVersion(int* code) {{ *code = {code}; return 0; }}
            {others}
        }}"#
    );
    compile(&folder.join("libnccl.so.2"), &source, &[]);
}

/// Puts in `folder` a driver with two GPUs whose `cuInit` gives `init`.
pub fn fake_driver(folder: &Path, version: u32, init: u32) {
    let source = format!(
        r#"extern "C" {{
            int cuInit(unsigned) {{ return {init}; }}
            int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
            int cuDeviceGetCount(int* count) {{ *count = 2; return 0; }}
            int cuGetErrorName(int, const char** name) {{ *name = "CUDA_ERROR_FAKE"; return 0; }}
        }}"#
    );
    compile(&folder.join("libcuda.so"), &source, &[]);
}

/// The folder of a real wheel.
pub fn fetched(version: Version) -> PathBuf {
    let folders = cache::CUDA_MAJORS.map(|cuda| cache::nccl_dir(version, cuda).unwrap());
    let folder = folders.into_iter().find(|folder| folder.exists());
    folder.unwrap_or_else(|| panic!("run `cargo xtask test`, which fetches NCCL {version}"))
}

/// Runs `prepare` here, and then `check` in a new process, since a process loads one NCCL for good.
///
/// That process starts in a scratch folder, with only the variables that `prepare` sets, with
/// `cache` there as its cache, and with `driver` and `site` there as its library path.
pub fn isolated(prepare: impl FnOnce(&Path, &mut Command), check: impl FnOnce()) {
    const INSIDE: &str = "NCCL_SYS_TEST_IS_ISOLATED";
    if env::var_os(INSIDE).is_some() {
        return check();
    }
    let scratch = tempfile::Builder::new()
        .prefix("with space")
        .tempdir()
        .unwrap();
    let folder = scratch.path();
    let mut child = Command::new(env::current_exe().unwrap());
    child
        .args(["--exact", std::thread::current().name().unwrap()])
        .current_dir(folder)
        .env_clear()
        .env(INSIDE, "1")
        .env("PATH", folder)
        .env("NCCL_RS_CACHE", folder.join("cache"))
        .env(
            "LD_LIBRARY_PATH",
            env::join_paths([folder.join("driver"), folder.join("site")]).unwrap(),
        );
    fake_driver(&folder.join("driver"), 13000, 0);
    prepare(folder, &mut child);
    let output = child.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("ok. 1 passed"),
        "{report}\n{}",
        output.status
    );
}
