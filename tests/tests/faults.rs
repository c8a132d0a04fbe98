//! Jobs in which something goes wrong end, say who was to blame, and can go on.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nccl_tests::jobs::{
    Finished, bounded, fits_in_one_process, nccl_run, on_simulator, program, share_gpu_in_process,
    succeeds,
};
use nccl_tests::report::Report;
use nccl_tests::schedule::{Fault, Phase, Schedule};

fn faults(ranks: usize, scenario: &str) -> Command {
    let mut command = nccl_run(ranks, &["--keep-going"], "faults");
    command.args(scenario.split(' '));
    command
}

/// Runs a job, with its flight records in a folder that goes when the test is done.
fn run(command: &mut Command) -> (Finished, tempfile::TempDir) {
    let traces = tempfile::tempdir().unwrap();
    (
        Finished::of(command.env("NCCL_RS_TRACE_DIR", traces.path())),
        traces,
    )
}

/// Exactly `ranks` must have reported `event`, each with all of `texts` in its detail.
#[track_caller]
fn assert_reported(job: &Finished, event: &str, ranks: &[usize], texts: &[&str]) {
    let reports = Report::all(&job.stdout, event);
    assert_eq!(
        reports.iter().map(|report| report.rank).collect::<Vec<_>>(),
        ranks,
        "who reported {event}: {job}"
    );
    for (report, text) in reports
        .iter()
        .flat_map(|report| texts.iter().map(move |text| (report, text)))
    {
        assert!(
            report.detail.contains(text),
            "rank {} does not say `{text}`: {job}",
            report.rank
        );
    }
}

#[test]
fn a_lost_rank_is_named_and_the_rest_go_on() {
    let cases = [
        ("kill 2", "died"),
        ("kill 0", "died"),
        ("kill 1 --window", "died"),
        ("kill 3 --graph", "died"),
        ("stop 1 --limit 3 --graph", "timed out"),
        ("panic 1", "panicked"),
        ("return 3", "left without"),
        ("stop 2 --limit 3", "timed out"),
    ];
    for (how, verb) in cases {
        let victim: usize = how.split(' ').nth(1).unwrap().parse().unwrap();
        let (job, _traces) = run(&mut faults(4, &format!("lose {how}")));
        let survivors: Vec<_> = (0..4).filter(|&rank| rank != victim).collect();
        let culprit = format!("rank {victim} (job rank {victim} on ");
        assert_reported(
            &job,
            "named",
            &survivors,
            &["comm \"world\"", &culprit, verb],
        );
        let map: Vec<_> = (0..4)
            .map(|rank| survivors.iter().position(|&survivor| survivor == rank))
            .collect();
        assert_reported(&job, "recovered", &survivors, &[&format!("{map:?}")]);
        if how.starts_with("stop") {
            assert_reported(&job, "out", &[victim], &["out of the job"]);
        }
        assert_eq!(job.code, Some(0), "{job}");
    }
}

#[test]
fn a_rank_that_never_joins_is_named() {
    for victim in [0, 2] {
        let (job, _traces) = run(&mut faults(
            3,
            &format!("lose never-join {victim} --limit 3"),
        ));
        let others: Vec<_> = (0..3).filter(|&rank| rank != victim).collect();
        assert_reported(
            &job,
            "named",
            &others,
            &[&format!("rank {victim} did not join")],
        );
    }
}

#[test]
fn a_thread_that_is_blocked_in_nccl_is_freed_by_an_abort() {
    let (job, _traces) = run(&mut faults(2, "flood"));
    let queued: usize = Report::all(&job.stdout, "aborting")[0]
        .detail
        .parse()
        .unwrap();
    assert!((1..100_000).contains(&queued), "{job}");
    assert_reported(&job, "named", &[0, 1], &["rank 0 ", "aborted it"]);
    assert_reported(&job, "dropped", &[0], &[]);
    assert_reported(&job, "drained", &[0], &[]);
}

#[test]
fn a_failure_that_no_call_returns_ends_the_process_before_garbage_is_read() {
    for scenario in [
        "uncollected",
        "uncollected --dropped",
        "uncollected --shared",
    ] {
        let (job, _traces) = run(&mut faults(2, scenario));
        assert_reported(&job, "garbage", &[], &[]);
        assert!(
            job.stderr.contains("ending the process") && job.stderr.contains("died"),
            "{job}"
        );
    }
}

#[test]
fn a_rank_keeps_its_kernel_stuck_while_a_neighbour_could_read_garbage() {
    let (job, _traces) = run(&mut faults(3, "uncollected"));
    assert_reported(&job, "garbage", &[], &[]);
    assert_reported(&job, "named", &[1], &["rank 2 ", "died"]);
    let [copying, drained] =
        ["copying", "drained"].map(|event| Report::all(&job.stdout, event).remove(0));
    // Ranks that take turns on one GPU have no memory in common, and need not wait.
    let waited = drained.since(&copying).as_secs() >= 3;
    assert!(waited || nccl::device_count().unwrap() < 3, "{job}");
}

#[test]
fn a_thread_that_drives_several_ranks_needs_the_failure_only_once() {
    if fits_in_one_process(2) {
        let (job, _traces) = run(share_gpu_in_process(
            bounded(program("faults")).arg("one-driver"),
        ));
        assert_reported(&job, "named", &[0], &["disagree"]);
        assert_reported(&job, "finished", &[0], &[]);
    }
}

#[test]
fn a_rank_hears_of_a_death_wherever_it_is() {
    for scenario in [
        "full-stream 0",
        "full-stream 1",
        "full-stream 2",
        "full-stream 3",
        "checkpoint",
    ] {
        let (job, _traces) = run(&mut faults(2, scenario));
        assert_reported(&job, "named", &[0], &["rank 1 ", "died"]);
        assert_eq!(job.code, Some(0), "{job}");
    }
}

#[test]
fn a_mesh_recovers_and_splits_again() {
    let (job, _traces) = run(&mut faults(4, "mesh"));
    assert_reported(&job, "named", &[0, 1, 2], &["Some([3])"]);
    assert_reported(&job, "recovered", &[0, 1, 2], &["3"]);
}

#[test]
fn a_stalled_thread_ends_the_kernels_of_its_peers() {
    if fits_in_one_process(2) {
        let (job, _traces) = run(share_gpu_in_process(
            bounded(program("faults")).args(["stalled-thread", "2"]),
        ));
        assert_reported(&job, "named", &[0, 1], &["timed out"]);
        assert_reported(&job, "released", &[0, 1], &[]);
        assert_eq!(job.code, Some(0), "{job}");
    }
}

#[test]
fn a_disagreement_shows_both_calls() {
    let cases = [
        ("operation", ["all_reduce", "broadcast"]),
        ("op", ["sum", "max"]),
        ("count", ["2048 x", "2047 x"]),
        ("type", ["u32", "f32"]),
        ("root", ["root 0", "root 1"]),
        ("order", ["max", "sum"]),
        ("send-count", ["200 x", "100 x"]),
        ("registration", ["all_reduce", "registered"]),
        ("registered-count", ["1024 x", "2048 x"]),
        ("window", ["window 0", "window 1"]),
        ("window-count", ["2048 x", "(1 x"]),
        ("offset", ["window 0", "4096"]),
        ("grouping", ["all_reduce", "group(2 collectives)"]),
        ("captured", ["sum", "max"]),
        ("replay", ["graph 0", "graph 1"]),
        ("capture-end", ["barrier", "capture(graph 0)"]),
        ("in-place", ["registered input", "in place"]),
    ];
    for (what, [one, other]) in cases {
        let (job, _traces) = run(&mut faults(3, &format!("disagree {what}")));
        assert_reported(
            &job,
            "named",
            &[0, 1, 2],
            &["disagree", one, other, "disagreement.rs:"],
        );
        assert_eq!(job.code, Some(0), "{job}");
    }
}

#[test]
fn neither_a_disagreement_nor_an_abort_overruns_registered_memory() {
    if fits_in_one_process(2) {
        for call in ["all-reduce", "broadcast", "transfer", "window", "replay"] {
            for (flag, cause) in [(None, "disagree"), (Some("--late"), "aborted it")] {
                let (job, _traces) = run(share_gpu_in_process(
                    bounded(program("faults"))
                        .args(["overrun", call])
                        .args(flag),
                ));
                assert_reported(&job, "named", &[0, 1], &[cause]);
                assert_reported(&job, "intact", &[0, 1], &[]);
            }
        }
    }
}

#[test]
fn no_stray_write_comes_from_a_sharing_comm_or_follows_a_recovery() {
    if fits_in_one_process(2) {
        for scenario in ["shared-overrun", "late-writer", "late-writer --child"] {
            let (job, _traces) = run(share_gpu_in_process(
                bounded(program("faults")).args(scenario.split(' ')),
            ));
            assert_reported(&job, "intact", &[0, 1], &[]);
        }
    }
}

#[test]
fn a_failure_is_logged_and_so_is_a_flight_record_that_cannot_be_written() {
    let job = Finished::of(faults(2, "checkpoint").env("NCCL_RS_TRACE_DIR", "/dev/null/traces"));
    for words in [
        "nccl: rank 0: comm \"world\" failed",
        "cannot write the flight record /dev/null/traces/",
    ] {
        assert!(job.stderr.contains(words), "{job}");
    }
}

#[test]
fn a_process_may_choose_to_outlive_a_failure_that_no_call_returns() {
    let (job, _traces) = run(&mut faults(2, "unheeded"));
    assert_reported(&job, "named", &[0], &["rank 1 ", "died"]);
}

#[test]
fn the_flight_recorder_says_who_was_waited_for_and_where() {
    let (job, traces) = run(&mut faults(3, "lose kill 1"));
    let timeline = traces.path().join("timeline.json");
    let sentence = succeeds(
        bounded(program("nccl"))
            .arg("trace")
            .arg(traces.path())
            .arg("--perfetto")
            .arg(&timeline),
    );
    assert!(
        sentence.contains("rank 1") && sentence.contains("faults/main.rs:"),
        "{sentence}\n{job}"
    );
    let timeline: serde_json::Value =
        serde_json::from_slice(&std::fs::read(timeline).unwrap()).unwrap();
    assert!(!timeline["traceEvents"].as_array().unwrap().is_empty());
}

#[test]
fn the_elastic_example_finishes_without_a_rank() {
    for victim in ["0", "3"] {
        let (job, _traces) = run(nccl_run(4, &["--keep-going"], "elastic").arg(victim));
        assert!(
            job.code == Some(0) && job.stdout.matches("of 3: y = 3.0000 x + 0.5000").count() == 3,
            "{job}"
        );
    }
}

#[test]
fn healthy_jobs_raise_no_alarm_and_leak_nothing() {
    let (many, some) = if on_simulator() {
        (100_000, 2_000)
    } else {
        (1_000_000, 10_000)
    };
    let jobs = [
        (1, "collectives", many),
        (1, "trifles", many / 5),
        (2, "collectives", some),
        (4, "pipeline", 200),
        (3, "suspension", 5),
        (1, "churn", 1000),
        (2, "churn", 100),
        (3, "linger", 700),
    ];
    for (ranks, work, rounds) in jobs {
        let job = Finished::of(
            nccl_run(ranks, &[], "faults")
                .args(["endure", work, &rounds.to_string()])
                .env("NCCL_SIM_GIN", "1"),
        );
        assert!(
            job.code == Some(0) && !job.stderr.contains("failed"),
            "{work}: {job}"
        );
    }
}

/// The processes that still have `variable` in their environment.
fn processes_with(variable: &str) -> usize {
    let environments = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| std::fs::read(entry.ok()?.path().join("environ")).ok());
    environments
        .filter(|bytes| {
            bytes
                .split(|&byte| byte == 0)
                .any(|entry| entry == variable.as_bytes())
        })
        .count()
}

fn check_schedule(seed: u64) {
    let schedule = Schedule::draw(seed);
    let (job, traces) = run(&mut faults(schedule.ranks, &format!("schedule {seed}")));
    let context = format!("seed {seed}, {schedule:?}: {job}");
    assert_ne!(job.code, Some(124), "it hung: {context}");
    assert!(
        ![
            "WRONG RESULT",
            "nccl-simulator:",
            "SIGSEGV",
            "SIGABRT",
            "Error:"
        ]
        .iter()
        .any(|bad| job.stderr.contains(bad)),
        "{context}"
    );
    assert_eq!(
        processes_with(&format!("NCCL_RS_TRACE_DIR={}", traces.path().display())),
        0,
        "{context}"
    );

    let is_victim = |rank| rank == schedule.victim || Some(rank) == schedule.first_victim();
    let (finished, out) = (
        Report::all(&job.stdout, "finished"),
        Report::all(&job.stdout, "out"),
    );
    for rank in (0..schedule.ranks).filter(|&rank| !is_victim(rank)) {
        let has = |reports: &[Report]| reports.iter().any(|report| report.rank == rank);
        // With a short limit a busy machine can cost a healthy rank its place, or the job its majority.
        // So can a failure that comes while a slow rank is still making its comm.
        let is_early = (schedule.fault, schedule.phase) == (Fault::Mismatch, Phase::Init);
        assert!(
            has(&finished) || ((schedule.is_silent() || is_early) && has(&out)),
            "rank {rank} did not finish: {context}"
        );
    }
    if schedule.fault == Fault::Mismatch && schedule.phase != Phase::Recovery {
        assert!(
            !Report::all(&job.stdout, "named").is_empty(),
            "nobody noticed: {context}"
        );
    }
}

#[test]
fn seeded_faults_end_with_no_hang_no_wrong_result_and_no_process_left() {
    // On a GPU each job takes seconds to start, and the short limit does not allow for that.
    let (seeds, at_once) = if on_simulator() { (200, 4) } else { (30, 1) };
    let next = AtomicU64::new(0);
    std::thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|&seed| seed < seeds)
                    .for_each(check_schedule)
            });
        }
    });
}

#[test]
fn a_large_job_names_a_killed_rank() {
    let ranks = if on_simulator() { 256 } else { 8 };
    let (job, _traces) = run(&mut faults(ranks, "lose kill 5"));
    let survivors: Vec<_> = (0..ranks).filter(|&rank| rank != 5).collect();
    assert_reported(&job, "named", &survivors, &["rank 5 ", "died"]);
    assert_reported(&job, "recovered", &survivors, &[]);
}
