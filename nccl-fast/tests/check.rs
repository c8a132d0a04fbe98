//! `nccl-fast-check`, with ranks as processes and as threads. The simulator runs no kernels, so there
//! these cover the route through NCCL.

use std::process::Command;

use nccl_tests::jobs::{
    bounded, fits_in_one_process, nccl_run, on_simulator, program, share_gpu_in_process, succeeds,
};

const CHECK: &str = "nccl-fast-check";

fn on_threads(ranks: usize) -> Command {
    let mut command = bounded(program(CHECK));
    share_gpu_in_process(&mut command).args(["--threads", &ranks.to_string()]);
    command
}

/// Runs the cases, and gives all that they print.
fn passes(mut job: Command) -> String {
    let stdout = succeeds(job.arg("cases"));
    let about_kernels = if on_simulator() {
        "NOT RUN"
    } else {
        "norms and sums in f32: right"
    };
    for line in [
        "collectives, lists and buckets: right",
        about_kernels,
        "bad arguments: refused",
    ] {
        assert!(stdout.contains(line), "{stdout}");
    }
    stdout
}

#[test]
fn one_rank_uses_nccl_and_says_why() {
    let stdout = passes(on_threads(1));
    assert!(
        stdout.contains("NCCL: this crate's collectives take 2 to 8 ranks"),
        "{stdout}"
    );
}

#[test]
fn every_call_is_right_on_processes() {
    let stdout = passes(nccl_run(3, &[], CHECK));
    assert!(stdout.contains("a disagreement: named"), "{stdout}");
}

#[test]
fn every_call_is_right_on_threads() {
    if fits_in_one_process(2) {
        let stdout = passes(on_threads(2));
        let route = if on_simulator() {
            "NCCL: rank 0 cannot run this crate's kernels"
        } else {
            "kernels"
        };
        assert!(stdout.starts_with(route), "{stdout}");
    }
}

fn kernels_can_meet(ranks: usize) -> bool {
    if on_simulator() {
        // Past the test runner's capture.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"NOT RUN: nccl-fast's kernels need a GPU\n",
        )
        .unwrap();
    }
    !on_simulator() && fits_in_one_process(ranks)
}

#[test]
fn calls_back_to_back_are_right() {
    if kernels_can_meet(3) {
        let stdout = succeeds(on_threads(3).args(["stress", "--calls", "1000"]));
        assert!(stdout.contains("Buckets, Graph: 1000 calls"), "{stdout}");
    }
}

#[test]
fn kernels_give_up_on_an_absent_rank() {
    if kernels_can_meet(2) {
        let stdout = succeeds(on_threads(2).arg("absent").env("NCCL_RS_TIMEOUT", "10"));
        assert!(stdout.contains("an absent rank: named"), "{stdout}");
    }
}
