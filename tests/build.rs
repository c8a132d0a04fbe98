//! Compiles the tests' kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "kernels")]
    {
        use nccl_device::Build;

        Build::new()
            .file("kernels/gin.cu")
            .unsafe_launch("start")
            .compile("gin");
        Build::new().file("kernels/lsa.cu").compile("lsa");
        Build::new().file("kernels/bare.cu").compile("bare");
        Build::new()
            .file("../nccl-device/tests/kernels/signatures.cu")
            .compile("signatures");
        for (name, nccl) in [("for_2_28", "2.28.7"), ("for_2_32", "2.32.7")] {
            Build::new()
                .file("kernels/one_layout.cu")
                .nccl(nccl)
                .compile(name);
        }
    }
}
