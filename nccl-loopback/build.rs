//! Compiles the plugin into `OUT_DIR`, where `LIBRARY` embeds it. Stable Cargo cannot hand one
//! package's shared library to another, and `cargo install` installs only programs.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

/// NCCL 2.28 forgets the plugin's path when its last communicator goes, and opens
/// `libnccl-net.so` for the next one. A library of that soname that stays loaded is found again.
const LINK_ARG: &str = "-Wl,-z,nodelete,-soname,libnccl-net.so";

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(embedded)");
    println!("cargo::rustc-cdylib-link-arg={LINK_ARG}");

    let from_cargo = |name| env::var_os(name).expect("Cargo sets this variable");
    let mut rustc = Command::new(from_cargo("RUSTC"));
    rustc
        .args(["src/lib.rs", "--crate-name=nccl_loopback", "--edition=2024"])
        .args(["--crate-type=cdylib", "--cfg=embedded", "--cap-lints=allow"])
        .args(["-Copt-level=2", "-Cstrip=symbols"])
        .arg(format!("-Clink-arg={LINK_ARG}"))
        .arg("--target")
        .arg(from_cargo("TARGET"))
        .arg("-o")
        .arg(Path::new(&from_cargo("OUT_DIR")).join("libnccl_loopback.so"));
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        let mut option = OsString::from("-Clinker=");
        option.push(linker);
        rustc.arg(option);
    }
    let status = rustc.status().expect("rustc starts");
    assert!(status.success(), "rustc could not build the plugin");
}
