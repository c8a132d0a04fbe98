//! Compiles the benchmarks' kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "kernels")]
    nccl_device::Build::new()
        .file("kernels/helpers_and_bare.cu")
        .compile("pairs");
}
