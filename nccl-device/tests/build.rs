//! Runs the real nvcc, which `nccl fetch --nvcc` gets.

use std::fs;
use std::path::Path;

use nccl_device::{Build, Error};

fn build(file: impl AsRef<Path>, nccl: &str, out: &Path) -> Build {
    Build::new()
        .file(file)
        .nccl(nccl)
        .arch("sm_90")
        .ptx(false)
        .out_dir(out)
        .clone()
}

fn module(build: &Build) -> String {
    fs::read_to_string(
        build
            .try_compile("kernels")
            .unwrap_or_else(|error| panic!("{error}")),
    )
    .unwrap()
}

/// The generated code of one launcher, on one line.
fn launcher(module: &str, name: &str) -> String {
    let (_, rest) = module
        .split_once(&format!("impl {name} {{"))
        .unwrap_or_else(|| panic!("no {name} in {module}"));
    rest.split("\n}\n")
        .next()
        .unwrap()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

#[test]
fn every_helper_compiles_for_every_nccl_with_gdaki_and_multimem() {
    for nccl in ["2.28.7", "2.28.9", "2.32.7"] {
        let out = tempfile::tempdir().unwrap();
        let mut build = build("tests/kernels/helpers.cu", nccl, out.path());
        let module = module(
            build
                .flag("--Werror=all-warnings")
                .flag("--keep")
                .flag("--keep-dir")
                .flag(out.path()),
        );
        let ptx = fs::read_to_string(out.path().join("helpers.ptx")).unwrap();
        assert_has(&ptx, "multimem.red");
        assert_has(&ptx, "doca_gpu_dev_verbs");
        let needs = |name| {
            launcher(&module, name)
                .split("needs: rt::Needs ")
                .nth(1)
                .unwrap()
                .to_owned()
        };
        assert_has(
            &needs("Barriers"),
            "{ lsa_barriers: true, rail_barriers: false, world_barriers: true, gin: false, residency: true,",
        );
        assert_has(
            &needs("Groups"),
            "{ lsa_barriers: false, rail_barriers: false, world_barriers: false, gin: false, residency: true,",
        );
        assert_has(&needs("BareBlock"), "gin: true, residency: false,");
    }
}

#[test]
fn launchers_follow_the_compilers_signatures() {
    let out = tempfile::tempdir().unwrap();
    let module =
        module(build("tests/kernels/signatures.cu", "2.28.9", out.path()).unsafe_launch("twin"));
    assert_has(
        &launcher(&module, "ByValue"),
        "options: Options, packed: Packed, type_: usize, unnamed: rt::bf16, base: Base, )",
    );
    assert_has(&module, "offset_of!(Options, table) == 32");
    assert_has(&module, "pub const NEGATED: Self = Self(-3);");
    assert_has(&module, "offset_of!(Packed, weight) == 1");

    let bundled = launcher(&module, "Bundled");
    assert_has(&bundled, "pub unsafe fn launch");
    assert_has(
        &bundled,
        "bundle_first: i32, bundle_window: &mut impl rt::WindowTarget, bundle_inputs_0: &impl rt::Source<Element = f64>,",
    );
    assert_has(&bundled, "source: &impl rt::WindowSource<Element = f64>");
    assert_has(&bundled, "slots: &[0, 8, 208, 216, 224, 240]");

    let ignores = launcher(&module, "Ignores");
    assert_has(&ignores, "before: i32, huge: Huge, after: &mut impl");
    assert_has(
        &ignores,
        "parameters: &[0, 16, 272, 8272], slots: &[0, 272, 8272]",
    );

    let scale = launcher(&module, "ScaleFloat4");
    assert_has(&scale, "pub fn launch");
    assert_has(
        &scale,
        "in_: &impl rt::WindowSource<Element = f32>, out: &mut impl rt::Target<Element = f32>, )",
    );
    assert_has(&scale, "lsa_barriers: true");
    assert_has(
        &launcher(&module, "ScaleFloat4Minus1"),
        "out: &mut impl rt::Target, )",
    );
    assert_has(&launcher(&module, "LeftTwinInt"), "pub unsafe fn launch");
}

#[test]
fn paths_with_spaces_work_and_defines_stay_text() {
    let root = tempfile::Builder::new()
        .prefix("my kernels")
        .tempdir()
        .unwrap();
    let (source, headers) = (root.path().join("a b.cu"), root.path().join("more headers"));
    fs::create_dir(&headers).unwrap();
    fs::write(
        headers.join("size.h"),
        "constexpr int kSize = sizeof(TEXT);",
    )
    .unwrap();
    fs::write(
        &source,
        "#include <size.h>\nstruct S { char text[kSize]; };\n__global__ void k(S s) {}",
    )
    .unwrap();
    let mut build = build(&source, "2.28.9", root.path());
    assert_has(
        &module(build.include(&headers).define("TEXT", r#""$(x), `y`""#)),
        "[u8; 10]",
    );

    let refused = build
        .include(root.path().join("$(x)"))
        .try_compile("kernels")
        .unwrap_err();
    assert_has(&refused.to_string(), "nvcc cannot take the '$'");
}

#[test]
fn mistakes_get_errors_that_name_them() {
    let out = tempfile::tempdir().unwrap();
    let source = out.path().join("k.cu");
    let error = |text: &str, change: fn(&mut Build) -> &mut Build| {
        fs::write(&source, text).unwrap();
        change(&mut build(&source, "2.28.9", out.path()))
            .try_compile("kernels")
            .unwrap_err()
    };
    let Error::Compile { messages, .. } = error("__global__ void k() {\n  oops();\n}", |build| {
        build.arch("80")
    }) else {
        panic!("nvcc accepted an undefined name");
    };
    assert_eq!(
        messages
            .matches(r#"k.cu(2): error: identifier "oops" is undefined"#)
            .count(),
        1,
        "{messages}"
    );

    let kernel = "__global__ void k() {}";
    assert_has(
        &error("template <int> __global__ void k() {}", |build| build).to_string(),
        "defines no kernel",
    );
    assert_has(
        &error(
            "union U { int* p; int i; }; __global__ void k(U u) {}",
            |build| build,
        )
        .to_string(),
        "(`u`)",
    );
    assert_has(
        &error(kernel, |build| build.arch("12")).to_string(),
        "it knows",
    );
    assert_has(
        &error(kernel, |build| build.unsafe_launch("j")).to_string(),
        "kernel `j`",
    );
    assert_has(
        &error(kernel, |build| build.define("A", "1\n#error")).to_string(),
        "one line",
    );
    assert_has(
        &error(kernel, |build| build.nccl("2.28.8")).to_string(),
        "headers of NCCL 2.28.8",
    );
    assert_has(
        &error(kernel, |build| build.file("absent.cu")).to_string(),
        "absent.cu",
    );
}

#[test]
fn a_parameter_that_nvcc_leaves_out_for_blackwell_still_gets_its_argument() {
    let out = tempfile::tempdir().unwrap();
    let source = out.path().join("fill.cu");
    let kernel = "#include <nccl_rs.cuh>
        __global__ void fill(nccl_rs::DevComm comm, int step, nccl_rs::Slice<int> out) {
          for (size_t at = threadIdx.x; at < out.size(); at += blockDim.x) out[at] = comm.rank() * step;
        }";
    fs::write(&source, kernel).unwrap();
    let module = module(build(&source, "2.28.9", out.path()).arch("120"));
    assert_has(&launcher(&module, "Fill"), "step: i32, out: &mut impl");
}
