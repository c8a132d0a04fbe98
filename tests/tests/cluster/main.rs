//! Jobs on hosts that are made of namespaces, started by the manual's own recipes.
//!
//! They need root, so they run only with `cargo xtask test --privileged`.

mod hosts;
mod slurm;

use std::thread;

use nccl_tests::jobs::{Finished, prints_the_sum, succeeds};

use hosts::Cluster;

const MANUAL: &str = include_str!("../../../docs/launching.md");
/// The size of each recipe's job.
const RANKS: usize = 16;

/// The manual's one block of shell that has `words`.
fn recipe(words: &str) -> &'static str {
    let blocks = MANUAL.split("```").filter_map(|b| b.strip_prefix("sh\n"));
    match Vec::from_iter(blocks.filter(|block| block.contains(words)))[..] {
        [block] => block,
        ref found => panic!("{} recipes have `{words}`", found.len()),
    }
}

#[test]
#[ignore = "needs root"]
fn nccl_run_spans_two_hosts() {
    let cluster = Cluster::of_two_hosts();
    thread::scope(|scope| {
        for (node, host) in cluster.hosts().enumerate() {
            let mut lines = recipe("--node-rank").lines();
            let line = lines.find(|line| line.ends_with(&format!("# on {host}")));
            let mut command = cluster.shell(host, line.unwrap());
            scope.spawn(move || {
                let stdout = succeeds(command.env("NCCL_RS_SECRET", "the same on both"));
                for rank in (0..RANKS / 2).map(|local| node * RANKS / 2 + local) {
                    let sum = format!("{rank} of {RANKS}: {}", (0..RANKS).sum::<usize>());
                    assert!(stdout.lines().any(|line| line == sum), "{sum}:\n{stdout}");
                }
            });
        }
    });
}

/// Runs `nccl run` with the same `arguments` on two hosts, where it must succeed, and gives what each printed.
fn on_two_hosts(arguments: &str) -> [String; 2] {
    let cluster = Cluster::of_two_hosts();
    let on = |node: usize, host: &str| {
        let script = format!("nccl run --nodes 2 --node-rank {node} --addr node1 {arguments}");
        succeeds(cluster.shell(host, &script).env("NCCL_RS_SECRET", "shared"))
    };
    thread::scope(|scope| {
        let second = scope.spawn(|| on(1, "node2"));
        [on(0, "node1"), second.join().unwrap()]
    })
}

#[test]
#[ignore = "needs root"]
fn the_survivors_on_two_hosts_recover_from_a_lost_rank() {
    for printed in on_two_hosts("--keep-going -n 2 elastic") {
        for part in ["(job rank 3 on node2) died", " of 3: y = 3.0000 x"] {
            assert!(printed.contains(part), "no `{part}` in:\n{printed}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn rank_0_rejoins_from_a_host_that_has_no_survivor() {
    let [first, second] = on_two_hosts("--restarts 1 -n 1 rejoin 0");
    assert!(first.contains("0 of 2: "), "{first}");
    assert!(second.contains("admitted [0]"), "{second}");
}

/// `mpi` is the suffix of Debian's name for its `mpirun`.
fn mpirun_starts_jobs(mpi: &str, recipe: &str) {
    let cluster = Cluster::of_two_hosts();
    // The input never ends: Hydra dies of SIGPIPE if it passes the end on to a rank that has left.
    succeeds(&mut cluster.shell("node1", "mkfifo input"));
    cluster.add_program("mpirun", &format!(r#"exec mpirun.{mpi} "$@" <>input"#));
    let shell = |script| {
        let mut command = cluster.shell("node1", script);
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("HYDRA_LAUNCHER_EXEC", "ssh"),
        ]);
        command
    };
    prints_the_sum(&mut shell("mpirun -n 4 -host node1:4 ./train"), 4);
    prints_the_sum(&mut shell(recipe), RANKS);
    let job = Finished::of(&mut shell("mpirun -n 2 -host node1:1,node2:1 ./train"));
    // The ranks' messages mix, and only this part of each is written in one piece.
    let says_why = job.stderr.contains("needs the name of rank 0's host");
    assert!(job.code != Some(0) && says_why, "{job}");
}

#[test]
#[ignore = "needs root"]
fn open_mpi_starts_jobs_on_one_host_and_on_two() {
    mpirun_starts_jobs("openmpi", recipe("# Open MPI"));
}

#[test]
#[ignore = "needs root"]
fn mpich_starts_jobs_on_one_host_and_on_two() {
    mpirun_starts_jobs("mpich", recipe("# MPICH"));
}

#[test]
#[ignore = "needs root"]
fn slurm_starts_jobs_on_one_host() {
    let cluster = Cluster::of_one_host();
    slurm::start(&cluster);
    let run = |script: &str, ranks| prints_the_sum(&mut cluster.shell("node1", script), ranks);
    run("srun -n 4 ./train", 4);
    run("srun -n 4 --gpus-per-task 1 ./train", 4);
    // The innermost launcher counts, and a program that no step started is alone.
    run("srun -n 1 nccl run -n 3 ./train", 3);
    run("salloc -n 4 ./train", 1);
    run(&slurm::batch(&cluster, "#!/bin/sh\n./train", "-n 4"), 1);
    run(
        &slurm::batch(&cluster, recipe("#SBATCH"), "-N 1"),
        RANKS / 2,
    );
}

#[test]
#[ignore = "needs root"]
fn slurm_spans_two_hosts() {
    let cluster = Cluster::of_two_hosts();
    slurm::start(&cluster);
    let run = |script: &str| prints_the_sum(&mut cluster.shell("node1", script), RANKS);
    run(&slurm::batch(&cluster, recipe("#SBATCH"), ""));
    run("srun -N 2 --ntasks-per-node 8 --distribution cyclic ./train");
}
