//! Jobs that take restarted ranks back, grow, and share comms with other code.

use std::process::Command;

use nccl_tests::jobs::{Finished, nccl_run};
use nccl_tests::report::Report;

/// Runs a job that must succeed, with its flight records in a folder that then goes.
#[track_caller]
fn run(command: &mut Command) -> Finished {
    let traces = tempfile::tempdir().unwrap();
    let job = Finished::of(command.env("NCCL_RS_TRACE_DIR", traces.path()));
    assert_eq!(job.code, Some(0), "{command:?}: {job}");
    // A rank that fails a check would pass for one that is lost.
    assert!(!job.stderr.contains("exited with status"), "{job}");
    job
}

#[track_caller]
fn scenario(ranks: usize, flags: &[&str], words: &str) -> Finished {
    run(nccl_run(ranks, flags, "adoption").args(words.split(' ')))
}

fn details(job: &Finished, event: &str) -> Vec<String> {
    let reports = Report::all(&job.stdout, event);
    reports.into_iter().map(|report| report.detail).collect()
}

#[test]
fn the_example_takes_a_rank_back() {
    for victim in ["0", "2"] {
        let job = run(nccl_run(3, &["--restarts", "1"], "rejoin").arg(victim));
        assert_eq!(
            job.stdout.matches(&format!("admitted [{victim}]")).count(),
            2,
            "{job}"
        );
        assert_eq!(job.stdout.matches(" of 3: ").count(), 3, "{job}");
    }
}

#[test]
fn rank_0_returns_to_a_host_on_which_no_rank_survived() {
    let secret = fastrand::u64(..).to_string();
    let host = |index| {
        let flags = [
            "--restarts",
            "1",
            "--nodes",
            "2",
            "--node-rank",
            index,
            "--addr",
            "127.0.0.1",
        ];
        run(nccl_run(1, &flags, "rejoin")
            .envs([("NCCL_RS_SECRET", &*secret), ("NCCL_HOSTID", index)]))
    };
    let other = std::thread::scope(|scope| {
        scope.spawn(|| host("0"));
        host("1")
    });
    assert!(other.stdout.contains("admitted [0]"), "{other}");
}

#[test]
fn several_restarted_ranks_get_their_places_back() {
    let job = scenario(4, &["--restarts", "3"], "rejoin 0 1 3");
    assert_eq!(details(&job, "whole"), ["1", "1", "0", "1"], "{job}");
}

#[test]
fn a_newcomer_that_dies_half_way_is_restarted_again() {
    let job = scenario(3, &["--restarts", "2"], "rejoin 1 --fumble 0");
    assert_eq!(details(&job, "whole"), ["0", "2", "0"], "{job}");
}

#[test]
fn a_member_that_dies_during_the_vote_is_survived_and_returns_too() {
    for (voter, restarts) in [(0, ["1", "1", "0", "0"]), (3, ["0", "1", "0", "1"])] {
        let words = format!("rejoin 1 --voter {voter}");
        let job = scenario(4, &["--restarts", "2"], &words);
        assert_eq!(details(&job, "whole"), restarts, "{job}");
    }
}

#[test]
fn a_job_that_admits_nobody_does_not_wait_for_its_restarted_rank() {
    let job = run(&mut nccl_run(
        3,
        &["--restarts", "5", "--grace", "0.2"],
        "elastic",
    ));
    assert!(job.stderr.contains("no job left to rejoin"), "{job}");
    assert!(job.stderr.contains("lost rank 2; 2 finished"), "{job}");
}

#[test]
fn a_job_whose_ranks_all_wait_to_rejoin_ends() {
    let mut command = nccl_run(2, &["--restarts", "5", "--grace", "0.2"], "adoption");
    let traces = tempfile::tempdir().unwrap();
    let job = Finished::of(
        command
            .args(["rejoin", "0", "1"])
            .env("NCCL_RS_TRACE_DIR", traces.path()),
    );
    assert_eq!(job.code, Some(128 + libc::SIGABRT), "{job}");
    assert!(job.stderr.contains("lost ranks 0, 1; 0 finished"), "{job}");
}

#[test]
fn a_comm_grows_or_names_the_version_needed() {
    let can_grow = nccl::version().unwrap() >= nccl::sys::later::SINCE;
    for (ranks, words, outcome) in [
        (2, "grow 1", "grew"),
        (4, "grow 2", "grew"),
        (4, "grow 3", "grew"),
        (3, "grow 2 --fumble 0", "went on"),
        (4, "grow 3 --voter 0", "went on"),
    ] {
        let job = scenario(ranks, &["--keep-going"], words);
        let expected = match can_grow {
            true => vec![outcome; ranks - 1],
            false => vec!["refused"; ranks],
        };
        assert_eq!(details(&job, "done"), expected, "{job}");
    }
}

#[test]
fn properties_are_given_or_name_the_version_needed() {
    scenario(2, &[], "properties");
}

#[test]
fn a_borrowed_comm_works_and_stays_its_owners() {
    for ranks in [1, 3] {
        scenario(ranks, &[], "borrow");
    }
}

#[test]
fn a_borrowed_comm_times_out_and_leaves_the_work_and_the_process_alone() {
    scenario(2, &[], "overdue");
}

#[test]
fn raw_handles_are_lent_out() {
    scenario(2, &[], "lend");
}
