//! The first program under each launcher.

use std::hash::{BuildHasher, RandomState};

use nccl_tests::jobs::{Finished, bounded, nccl_run, prints_the_sum, program, succeeds};

#[cfg(feature = "mpi")]
fn open_mpi(ranks: usize, name: &str) -> std::process::Command {
    let mut command = bounded("mpirun");
    command.args([
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        &ranks.to_string(),
    ]);
    command
        .args([
            "--mca",
            "btl",
            "self,vader",
            "--mca",
            "oob_tcp_if_include",
            "lo",
        ])
        .arg(program(name));
    command
}

#[test]
fn alone() {
    prints_the_sum(&mut bounded(program("all_reduce")), 1);
}

#[test]
fn under_nccl_run_with_two_jobs_at_once() {
    std::thread::scope(|scope| {
        for ranks in [4, 4, 3] {
            scope.spawn(move || prints_the_sum(&mut nccl_run(ranks, &[], "all_reduce"), ranks));
        }
    });
}

#[test]
fn under_two_nccl_run_commands_as_two_hosts() {
    let secret = RandomState::new().hash_one(std::process::id()).to_string();
    let host = |node: usize| {
        let index = node.to_string();
        let flags = [
            "--nodes",
            "2",
            "--node-rank",
            &index,
            "--addr",
            "127.0.0.1",
            "--tag-output",
        ];
        let stdout = succeeds(
            nccl_run(2, &flags, "all_reduce")
                .env("NCCL_RS_SECRET", &secret)
                .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")])
                // Both commands number their GPUs from 0, so on this one host all ranks must share.
                .env("CUDA_VISIBLE_DEVICES", "0"),
        );
        for rank in [2 * node, 2 * node + 1] {
            let (tag, sum) = (format!("[{rank}] "), format!("{rank} of 4: 6"));
            let is_the_sum = |line: &str| line.starts_with(&tag) && line.ends_with(&sum);
            assert!(stdout.lines().any(is_the_sum), "no `{sum}` in:\n{stdout}");
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| host(1));
        host(0);
    });
}

#[test]
#[cfg(feature = "mpi")]
fn under_mpirun_with_and_without_mpi() {
    prints_the_sum(&mut open_mpi(4, "all_reduce"), 4);
    prints_the_sum(&mut open_mpi(4, "mpi_all_reduce"), 4);
}

#[test]
#[cfg(feature = "mpi")]
fn under_mpirun_on_one_gpu() {
    prints_the_sum(
        open_mpi(3, "all_reduce").env("CUDA_VISIBLE_DEVICES", "0"),
        3,
    );
}

#[test]
fn a_missing_library_or_gpu_is_an_error_that_says_so() {
    let fails_with = |variable: &str, value: &str, text: &str| {
        let job = Finished::of(bounded(program("all_reduce")).env(variable, value));
        assert!(job.code == Some(1) && job.stderr.contains(text), "{job}");
    };
    fails_with(
        "NCCL_RS_LIBRARY",
        "/nowhere/libnccl.so.2",
        "/nowhere/libnccl.so.2",
    );
    fails_with("CUDA_VISIBLE_DEVICES", "", "GPU");
    fails_with(
        "NCCL_RS_TIMEOUT",
        "soon",
        "NCCL_RS_TIMEOUT must be a number of seconds",
    );
}
