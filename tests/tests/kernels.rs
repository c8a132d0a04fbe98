//! Kernels, their launchers, their examples and their manual.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use nccl::Version;
use nccl_tests::jobs::{
    Finished, bounded, nccl_run, on_simulator, program, share_gpu_in_process, succeeds,
};

const CASES: &str = "kernel_cases";

/// Says past the test runner's capture when a test cannot run here.
fn runs_only(if_true: bool, needs: &str) -> bool {
    if !if_true {
        let test = std::thread::current();
        let notice = format!(
            "NOT RUN: {} needs {needs}\n",
            test.name().unwrap_or_default()
        );
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    if_true
}

/// Processes that share a GPU, which the loopback plugin gives GIN.
fn has_gin() -> bool {
    runs_only(
        !on_simulator() && nccl::version().unwrap() < Version::new(2, 29, 0),
        "a GPU and NCCL 2.28",
    )
}

/// Threads that share a GPU, which make up one LSA team.
fn has_lsa() -> bool {
    runs_only(
        !on_simulator() && nccl::version().unwrap() == Version::new(2, 32, 7),
        "a GPU and NCCL 2.32.7",
    )
}

/// A bundle on a GPU host has neither Cargo nor the checkout.
fn has_cargo() -> bool {
    runs_only(std::env::var_os("CARGO").is_some(), "Cargo")
}

fn on_threads(ranks: usize, name: &str) -> Command {
    let mut command = bounded(program(name));
    share_gpu_in_process(&mut command).args(["--threads", &ranks.to_string()]);
    command
}

#[test]
fn launchers_check_and_pass_their_arguments() {
    for ranks in [1, 2] {
        let mut job = nccl_run(ranks, &[], CASES);
        succeeds(
            job.env("NCCL_SIM_GIN", "1")
                .arg("launchers")
                .args(on_simulator().then_some("simulated")),
        );
    }
}

#[test]
fn wrong_arguments_do_not_compile() {
    if has_cargo() {
        trybuild::TestCases::new().compile_fail("tests/kernel_misuse/*.rs");
    }
}

#[test]
fn gin_moves_the_right_data() {
    for ranks in [2, 4].into_iter().filter(|_| has_gin()) {
        succeeds(nccl_run(ranks, &[], CASES).args(["gin", "lsa"]));
        for example in [
            "gin_ping_pong",
            "gin_all_to_all",
            "moe_dispatch",
            "hybrid_all_to_all",
        ] {
            succeeds(&mut nccl_run(ranks, &[], example));
        }
    }
}

#[test]
fn gin_mistakes_and_a_killed_peer_end_in_errors() {
    if has_gin() {
        succeeds(nccl_run(2, &[], CASES).arg("failures"));
        let job = Finished::of(
            nccl_run(3, &["--keep-going"], CASES).arg("a_peer_is_killed_during_a_kernel"),
        );
        assert_eq!(job.stdout.matches("kernel ended").count(), 2, "{job}");
    }
}

#[test]
fn lsa_moves_the_right_data() {
    for ranks in [2, 4, 8].into_iter().filter(|_| has_lsa()) {
        succeeds(on_threads(ranks, CASES).args(["lsa", "launchers"]));
        for example in ["lsa_all_reduce", "hybrid_all_to_all"] {
            succeeds(&mut on_threads(ranks, example));
        }
    }
}

#[test]
fn lsa_waits_end() {
    if has_lsa() {
        succeeds(on_threads(4, CASES).args([
            "a_rank_skips_a_barrier",
            "no_barrier_passes_after_a_mistake",
            "an_abort_ends_a_wait",
        ]));
    }
}

#[test]
fn making_and_dropping_leaves_memory_flat() {
    succeeds(
        nccl_run(2, &[], CASES)
            .env("NCCL_SIM_GIN", "1")
            .arg("a_thousand_rounds_leave_memory_flat"),
    );
}

/// Makes a crate of the manual's code blocks that begin with a file's name.
#[test]
fn the_manuals_first_program_builds_outside_the_workspace() {
    if !has_cargo() {
        return;
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let manual = std::fs::read_to_string(root.join("docs/kernels.md")).unwrap();
    let folder = tempfile::Builder::new()
        .prefix("my crate")
        .tempdir()
        .unwrap();
    let mut rust_lines = 0;
    for name in ["Cargo.toml", "build.rs", "kernels/ring.cu", "src/main.rs"] {
        let named = |block: &&str| {
            block
                .lines()
                .nth(1)
                .is_some_and(|comment| comment.ends_with(&format!(" {name}")))
        };
        let (_, text) = manual
            .split("```")
            .find(named)
            .and_then(|block| block.split_once('\n'))
            .expect(name);
        rust_lines += if name.ends_with(".rs") {
            text.lines().count()
        } else {
            0
        };
        let file = folder.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text.replace("../nccl-rs", root.to_str().unwrap())).unwrap();
    }
    assert!(rust_lines <= 30, "it takes {rust_lines} lines of Rust");

    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("manual");
    std::fs::copy(root.join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    let is_rebuilt = || {
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--offline", "--target-dir"])
            .arg(&target)
            .current_dir(&folder);
        let build = Finished::of(build.env_remove("NCCL_RS_KERNEL_NCCL"));
        assert_eq!(build.code, Some(0), "{build}");
        build.stderr.contains("Compiling ring")
    };
    let (kernel, header) = (
        folder.path().join("kernels/ring.cu"),
        folder.path().join("kernels/my header.h"),
    );
    std::fs::write(
        &kernel,
        std::fs::read_to_string(&kernel).unwrap() + "#include \"my header.h\"\n",
    )
    .unwrap();
    std::fs::write(&header, "").unwrap();
    assert!(is_rebuilt());
    std::fs::write(&header, "// Changed.").unwrap();
    assert!(is_rebuilt());
    assert!(!is_rebuilt());

    if has_gin() {
        let printed = succeeds(
            bounded(program("nccl"))
                .args(["run", "-n", "2"])
                .arg(target.join("debug/ring")),
        );
        assert!(
            printed.contains("rank 0 got 1") && printed.contains("rank 1 got 0"),
            "{printed}"
        );
    }
}
