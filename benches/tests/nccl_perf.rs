//! `nccl-perf` at small sizes: its rows, its checks and its refusals, but never its times.

use std::process::Command;

use nccl_tests::jobs::{
    Finished, bounded, fits_in_one_process, nccl_run, on_simulator, program, succeeds,
};
use serde_json::Value;

const COLLECTIVES: [&str; 9] = [
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "send_recv",
];

fn perf(flags: &str) -> Command {
    let mut command = bounded(program("nccl-perf"));
    command.args(flags.split_whitespace());
    command
}

fn launched(ranks: usize, flags: &str) -> Command {
    let mut command = nccl_run(ranks, &[], "nccl-perf");
    command.args(flags.split_whitespace());
    command
}

/// The cells at `columns` of each row, with spaces between them.
fn rows(stdout: &str, columns: &[usize]) -> Vec<String> {
    let pick = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        Vec::from_iter(columns.iter().map(|&at| cells[at])).join(" ")
    };
    stdout
        .lines()
        .filter(|line| line.starts_with(' '))
        .map(pick)
        .collect()
}

/// The columns that no timing decides: size, count, type, operator, root, and both `#wrong`.
const FIXED: [usize; 7] = [0, 1, 2, 3, 4, 8, 12];

#[test]
fn every_collective_is_right_on_processes_and_on_threads() {
    let flags = "-b 13000 -e 13000 -n 2";
    let mut jobs = vec![launched(3, &format!("{flags} -g 1"))];
    jobs.extend(fits_in_one_process(3).then(|| perf(&format!("{flags} -g 3"))));
    for mut job in jobs {
        let stdout = succeeds(&mut job);
        let expected = [
            "13000 3250 float sum -1 0 0",
            "13000 3250 float none 0 0 0",
            "13000 3250 float sum 0 0 0",
            "12960 1080 float none -1 0 0",
            "12960 1080 float sum -1 0 0",
            "12960 1080 float none -1 0 N/A",
            "12960 1080 float none 0 0 0",
            "12960 1080 float none 0 0 0",
            "13000 3250 float none -1 0 N/A",
        ];
        assert_eq!(rows(&stdout, &FIXED), expected, "{stdout}");
        assert_eq!(stdout.matches(": 0 OK").count(), COLLECTIVES.len());
    }
}

#[test]
fn every_type_and_operator_is_right() {
    let stdout = succeeds(&mut launched(
        3,
        "reduce-scatter -d all -o all -b 1K -e 1K -n 1 -w 0",
    ));
    assert_eq!(rows(&stdout, &[8, 12]), ["0 0"; 12 * 5], "{stdout}");
}

#[test]
fn one_rank_steps_through_the_sizes() {
    let stdout = succeeds(perf("AllReduce -b 1 -f 32 -d bf16 -o max -c 0").args(["-e", " 2 KiB "]));
    let expected =
        ["2 1", "32 16", "1024 512"].map(|size| format!("{size} bfloat16 max -1 N/A N/A"));
    assert_eq!(rows(&stdout, &FIXED), expected, "{stdout}");
    assert!(stdout.contains("not checked"), "{stdout}");
    assert_eq!(
        rows(&succeeds(&mut perf("-b 1K -e 1K -c 2")), &[8]),
        ["0"; 9]
    );
}

#[test]
fn compare_prints_a_table() {
    if fits_in_one_process(3) {
        let stdout = succeeds(&mut perf("compare --suite parity --ranks 2,3 -e 8"));
        let expected = [2, 3].map(|ranks| COLLECTIVES.map(|name| format!("{name} {ranks}")));
        assert_eq!(rows(&stdout, &[0, 3]), expected.concat(), "{stdout}");
        assert!(
            stdout.contains("comm.wait()") && stdout.contains("over 18 cases"),
            "{stdout}"
        );
    }
}

#[test]
fn threads_share_a_gpu_where_nccl_can() {
    let job = Finished::of(perf("gather -g 2 -b 1K -e 1K").env("CUDA_VISIBLE_DEVICES", "0"));
    if !on_simulator() && nccl::version().unwrap() < nccl::Version::new(2, 30, 0) {
        assert!(
            job.stderr.contains("need as many GPUs or NCCL 2.30"),
            "{job}"
        );
    } else {
        assert_eq!(
            rows(&job.stdout, &FIXED),
            ["1024 128 float none 0 0 0"],
            "{job}"
        );
    }
}

#[test]
fn compare_draws_odd_sizes_and_prints_json() {
    if !fits_in_one_process(2) {
        return;
    }
    let stdout = succeeds(&mut perf("compare --json --seed 7 --ranks 2 -e 512"));
    let rows: Vec<Value> = serde_json::from_str(&stdout).unwrap();
    for row in &rows {
        assert_eq!(row.as_object().unwrap().len(), 7, "{row}");
        let fixed = ["suite", "mode", "baseline"].map(|key| row[key].as_str().unwrap());
        assert_eq!(fixed, ["parity", "eager", "raw NCCL"]);
        assert_eq!(row["ranks"], 2);
        assert!(
            row["ours_us"].is_f64() && row["baseline_us"].is_f64(),
            "{row}"
        );
    }
    let sizes = |name: &str| -> Vec<usize> {
        let size = |row: &Value| {
            row["case"]
                .as_str()?
                .strip_prefix(name)?
                .strip_suffix('B')?
                .trim()
                .parse()
                .ok()
        };
        rows.iter().filter_map(size).collect()
    };
    for name in COLLECTIVES {
        assert!(
            matches!(sizes(name)[..], [8, .., 64..=512]),
            "{name}: {stdout}"
        );
    }
    assert_eq!(sizes("all_reduce")[1] / size_of::<f32>() % 2, 1);
}

#[test]
fn bad_flags_are_refused_with_the_cause() {
    let refusals = [
        (perf("-b 12Q"), "expected a size"),
        (perf("-b 0"), "expected a size"),
        (perf("-e 99999999999G"), "expected a size"),
        (perf("-b 2K -e 1K"), "more than -e's 1024"),
        (perf("-e 1T"), "lower -e"),
        (perf("-f 1"), "at least 2"),
        (perf("-n 0"), "at least 1"),
        (perf("-g 65"), "from 1 to 64"),
        (perf("-d complex"), "expected int8, uint8"),
        (perf("-o xor"), "expected sum, prod"),
        (perf("-G 1"), "unexpected argument '-G'"),
        (perf("all_scatter"), "expected all_reduce, broadcast"),
        (perf("compare --suite speed"), "expected parity"),
        (perf("compare --ranks 2,1"), "from 2 to 64"),
        (perf("compare --seed x"), "whole number"),
        (launched(2, "-g 2"), "a job of one process"),
    ];
    for (mut command, cause) in refusals {
        let job = Finished::of(&mut command);
        assert!(
            matches!(job.code, Some(1 | 2)) && job.stderr.contains(cause),
            "{command:?}: {job}"
        );
    }
}
