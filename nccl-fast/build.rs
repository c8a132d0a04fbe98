//! Compiles the kernels.

#[path = "src/limits.rs"]
mod limits;

fn main() {
    let mut build = nccl_device::Build::new();
    for (name, value) in [
        ("LINES_THREADS", limits::LINES_THREADS),
        ("BULK_THREADS", limits::BULK_THREADS),
        ("KEPT_GROUPS", limits::KEPT_GROUPS),
        ("MOST_RANKS", limits::MOST_RANKS),
        ("MOST_TENSORS", limits::MOST_TENSORS),
        ("MOST_GROUPS", limits::MOST_GROUPS),
        ("GROUP_BYTES", limits::GROUP_BYTES),
        ("TILE_BYTES", limits::TILE_BYTES),
        ("SCRATCH_BYTES", limits::SCRATCH_BYTES),
    ] {
        build.define(name, value.to_string().as_str());
    }
    if let Err(error) = build.file("kernels/fast.cu").try_compile_image("fast") {
        nccl_device::cargo::show("error", &error.to_string());
    }
    #[cfg(feature = "check")]
    nccl_device::Build::new()
        .file("kernels/check.cu")
        .gdaki(false)
        .compile("check");
}
