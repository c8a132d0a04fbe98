//! `nccl run --restarts`, with shell scripts for ranks.

mod common;

use common::{Ended, Scratch, run};

fn job(ranks: &str, restarts: &str, script: &str) -> Ended {
    let options = ["run", "-n", ranks, "--restarts", restarts];
    run(Scratch::new().nccl(&options).args(["sh", "-c", script]))
}

#[test]
fn a_lost_rank_starts_again_in_its_place_and_its_process_group() {
    let script = r#"
        echo $NCCL_RS_RANK $NCCL_RS_RESTARTS
        echo $NCCL_RS_SECRET $(cut -d' ' -f5 /proc/$$/stat) >> seen
        case $NCCL_RS_RANK$NCCL_RS_RESTARTS in
            00) until [ -e back ]; do sleep 0.02; done; [ $(sort -u seen | wc -l) = 1 ];;
            10) kill -KILL $$;;
            11) exit 3;;
            12) touch back;;
        esac"#;
    let said = [
        "restarting rank 1; restarts left: 1",
        "lost rank 1; 2 finished",
    ];
    let ended = job("2", " 3 ", script).expect(0, &said);
    assert_eq!(ended.sorted_lines(), ["0 0", "1 0", "1 1", "1 2"]);
}

#[test]
fn restarts_run_out() {
    let ended = job("1", "2", "echo $NCCL_RS_RESTARTS; exit 7").expect(7, &["0 finished"]);
    assert_eq!(ended.sorted_lines(), ["0", "1", "2"]);
}

#[test]
fn no_rank_is_restarted_once_one_has_finished() {
    let script = r#"
        if [ $NCCL_RS_RANK = 0 ]; then echo $$ > new; mv new pid; exit; fi
        until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done
        kill -KILL $$"#;
    let ended = job("2", "1", script).expect(0, &["lost rank 1"]);
    assert!(!ended.stderr.contains("restarting"), "{ended:#?}");
}

#[test]
fn a_program_that_has_gone_is_not_restarted() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink("/bin/sh", scratch.join("gone")).unwrap();
    let mut command = scratch.nccl(&["run", "-n", "1", "--restarts", "1"]);
    run(command.args(["./gone", "-c", "rm gone; exit 5"])).expect(5, &["cannot restart rank 0"]);
}

#[test]
fn a_count_that_is_no_number_is_refused() {
    for count in ["-1", "many", ""] {
        job("1", count, "true").expect(2, &["expected a whole number"]);
    }
}
