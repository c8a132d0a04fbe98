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
fn graphs_are_right_in_place_and_out_of_place() {
    let stdout = succeeds(&mut launched(2, "-b 1K -e 1K -n 3 -G 2"));
    assert!(stdout.contains("replayed 2 time(s)"), "{stdout}");
    assert_eq!(stdout.matches(": 0 OK").count(), COLLECTIVES.len());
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

/// The rows of a comparison with as few rounds as can be, and its table.
fn compare(flags: &str) -> (Vec<Value>, String) {
    let job = Finished::of(&mut perf(&format!("compare --json --time 0 {flags}")));
    assert_eq!(job.code, Some(0), "{job}");
    let rows: Vec<Value> = serde_json::from_str(&job.stdout).unwrap();
    for row in &rows {
        assert_eq!(row.as_object().unwrap().len(), 7, "{row}");
        assert!(
            row["ours_us"].is_f64() && row["baseline_us"].is_f64(),
            "{row}"
        );
    }
    assert_eq!(rows.len(), self::rows(&job.stderr, &[0]).len(), "{job}");
    (rows, job.stderr)
}

/// The values of `keys` in each row, with bars between them.
fn fields(rows: &[Value], keys: &[&str]) -> Vec<String> {
    let pick = |row: &Value| Vec::from_iter(keys.iter().map(|&key| row[key].to_string())).join("|");
    rows.iter().map(|row| pick(row).replace('"', "")).collect()
}

#[test]
fn parity_prints_a_table_and_a_verdict() {
    if fits_in_one_process(3) {
        let stdout = succeeds(&mut perf(
            "compare --suite parity --ranks 3,2,3 -e 8 --time 0",
        ));
        let expected =
            [2, 3].map(|ranks| COLLECTIVES.map(|name| format!("parity {name} {ranks} eager")));
        assert_eq!(rows(&stdout, &[0, 1, 4, 5]), expected.concat(), "{stdout}");
        let verdict = stdout.lines().last().unwrap();
        assert!(
            verdict.starts_with("# parity: target") && verdict.contains("over 18 rows"),
            "{stdout}"
        );
    }
}

#[test]
fn a_seed_draws_other_sizes_and_odd_ones() {
    if !fits_in_one_process(2) {
        return;
    }
    let sizes = |seed: usize| -> Vec<usize> {
        let (rows, _) = compare(&format!(
            "--suite parity --case all-reduce, --seed {seed} --ranks 2 -e 512"
        ));
        assert_eq!(
            fields(&rows, &["suite", "ranks", "mode", "baseline"]),
            ["parity|2|eager|raw NCCL"; 3]
        );
        let size = |case: &String| case.split(' ').nth(1).unwrap().parse().unwrap();
        fields(&rows, &["case"]).iter().map(size).collect()
    };
    let drawn = sizes(7);
    assert!(matches!(drawn[..], [8, 9..=64, 64..=512]), "{drawn:?}");
    assert_eq!(drawn[1] / size_of::<f32>() % 2, 1);
    assert_eq!(drawn, sizes(7));
    assert_ne!(drawn, sizes(8));
}

#[test]
fn overhead_has_each_form_and_finds_no_allocation() {
    let forms = ["typed", "run-time dtype", "grouped", "side stream"];
    let expected = forms
        .map(|form| ["in place", "out of place"].map(|place| format!("{form}, {place}|1|cudarc")));
    let (rows, _) = compare("--suite overhead --seed 3");
    assert_eq!(
        fields(&rows, &["case", "ranks", "baseline"]),
        expected.concat()
    );
}

#[test]
fn latency_has_each_collective_in_both_modes_and_a_plot() {
    if !fits_in_one_process(2) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("plot.svg");
    let (rows, table) = compare(&format!(
        "--suite latency --ranks 2 -e 1K -d bf16 --plot {}",
        plot.display()
    ));
    let names = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"];
    let expected = ["eager", "graph"].map(|mode| names.map(|name| format!("{name} 1024 B|{mode}")));
    assert_eq!(fields(&rows, &["case", "mode"]), expected.concat());
    assert!(
        fields(&rows, &["baseline"])
            .iter()
            .all(|name| name.starts_with("NCCL on"))
    );
    assert!(
        table.contains("eager mean") && table.contains("graph mean"),
        "{table}"
    );

    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(names.iter().all(|name| svg.contains(name)), "{svg}");
    assert_eq!(
        svg.matches("<circle").count(),
        rows.len() + ["eager", "graph"].len()
    );
}

#[test]
fn buckets_meet_both_baselines() {
    if fits_in_one_process(2) {
        let (rows, _) = compare("--suite buckets --ranks 2 -e 1K --seed 1");
        let expected = ["GPT-2 small", "ResNet-50"].map(|model| {
            ["cudarc per tensor", "one NCCL group"].map(|baseline| format!("{model}|{baseline}"))
        });
        assert_eq!(fields(&rows, &["case", "baseline"]), expected.concat());
    }
}

#[test]
fn fused_runs_where_kernels_do() {
    let flags = "--suite fused --ranks 2 --case 2x4096 --mode all";
    if on_simulator() {
        let job = Finished::of(&mut perf(&format!("compare {flags}")));
        assert!(
            job.code == Some(1) && job.stderr.contains("fused on 2 rank(s)"),
            "{job}"
        );
    } else if fits_in_one_process(2) {
        let expected =
            ["eager", "graph"].map(|mode| [2, 32].map(|rows| format!("{rows}x4096 bf16|{mode}")));
        assert_eq!(
            fields(&compare(flags).0, &["case", "mode"]),
            expected.concat()
        );
    }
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
        (perf("-G x"), "whole number"),
        (perf("all_scatter"), "expected all_reduce, broadcast"),
        (perf("compare --suite speed"), "expected overhead, parity"),
        (perf("compare --mode lazy"), "expected eager, graph"),
        (perf("compare -d int8"), "expected float, half or bfloat16"),
        (perf("compare --case nothing"), "no case to run"),
        (perf("compare --suite latency -e 512"), "no case to run"),
        (
            perf("compare --suite parity --mode graph"),
            "no case to run",
        ),
        (
            perf("compare --plot /dev/null/plot.svg"),
            "cannot write the plot",
        ),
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
