//! Compiles the examples' kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "kernels")]
    for name in ["all_reduce", "all_to_all", "moe", "ping_pong"] {
        nccl_device::Build::new()
            .file(format!("kernels/{name}.cu"))
            .compile(name);
    }
}
