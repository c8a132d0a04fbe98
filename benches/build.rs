//! Compiles the benchmarks' kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let mut norm = nccl_device::Build::new();
    if let Err(error) = norm
        .file("kernels/rms_norm.cu")
        .try_compile_image("rms_norm")
    {
        nccl_device::cargo::show("error", &error.to_string());
    }
    #[cfg(feature = "kernels")]
    nccl_device::Build::new()
        .file("kernels/helpers_and_bare.cu")
        .compile("pairs");
}
