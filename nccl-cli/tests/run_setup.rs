//! What `nccl run` gives the ranks: arguments, variables, input, output and the plugin.

mod common;

use std::collections::HashSet;
use std::fs::{self, File};
use std::process::Command;

use common::{Scratch, run};
use nccl_cli::fetch::{Cache, Release};

fn job(scratch: &Scratch, ranks: &str, options: &[&str], script: &str) -> Command {
    let mut command = scratch.nccl(&["run", "-n", ranks]);
    command.args(options).args(["sh", "-c", script]);
    command
}

fn real_nccl(version: &str) -> std::path::PathBuf {
    Cache::user()
        .unwrap()
        .nccl(Release::for_host(version.parse().unwrap()).unwrap())
        .unwrap()
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $NCCL_RS_RANK $NCCL_RS_SIZE $NCCL_RS_LOCAL_RANK $NCCL_RS_LOCAL_SIZE";
    let ended = run(&mut job(&Scratch::new(), " 3 ", &[], script)).expect(0, &[]);
    assert_eq!(ended.sorted_lines(), ["0 3 0 3", "1 3 1 3", "2 3 2 3"]);
}

#[test]
fn each_job_has_a_secret_of_its_own() {
    let secret = || {
        let scratch = Scratch::new();
        let ended =
            run(job(&scratch, "2", &[], "echo $NCCL_RS_SECRET").env("NCCL_RS_SECRET", "stale"));
        let lines = ended.sorted_lines();
        assert_eq!(lines[0], lines[1]);
        hex::decode(lines[0]).unwrap()
    };
    assert_eq!(secret().len(), 32);
    assert_ne!(secret(), secret());
}

#[test]
fn arguments_reach_the_program_untouched() {
    let args = [
        "run",
        "-n",
        "1",
        "printf",
        "%s|",
        "-n",
        "--keep-going",
        "--",
        "a b",
        "$(x)",
        "",
        "--help",
    ];
    let ended = run(&mut Scratch::new().nccl(&args)).expect(0, &[]);
    assert_eq!(ended.stdout, "-n|--keep-going|--|a b|$(x)||--help|");
}

#[test]
fn bad_command_lines_are_refused() {
    let scratch = Scratch::new();
    for ranks in ["0", "1025", "two", "99999999999999999999"] {
        run(&mut job(&scratch, ranks, &[], "true")).expect(2, &["from 1 to 1024"]);
    }
    run(&mut job(&scratch, "1", &["--grace=nan"], "true")).expect(2, &["expected seconds"]);
    run(&mut scratch.nccl(&["run", "-n", "2", "./absent"])).expect(127, &["cannot start ./absent"]);
    fs::write(scratch.join("text"), "").unwrap();
    run(&mut scratch.nccl(&["run", "-n", "2", "./text"])).expect(126, &["cannot start ./text"]);
}

#[test]
fn only_rank_0_reads_standard_input() {
    let scratch = Scratch::new();
    fs::write(scratch.join("input"), "hello").unwrap();
    let mut command = job(&scratch, "2", &[], "echo $NCCL_RS_RANK:$(cat)");
    let ended = run(command.stdin(File::open(scratch.join("input")).unwrap()));
    assert_eq!(ended.sorted_lines(), ["0:hello", "1:"]);
}

#[test]
fn tagged_lines_stay_whole_and_on_their_stream() {
    let script = r"seq 2000 | sed s/$/-$NCCL_RS_RANK/; printf 'no newline \377' >&2";
    let ended = run(&mut job(&Scratch::new(), "2", &["--tag-output"], script));
    let ended = ended.expect(
        0,
        &["[0] no newline \u{fffd}\n", "[1] no newline \u{fffd}\n"],
    );
    for rank in 0..2 {
        let lines = ended
            .stdout
            .lines()
            .filter(|line| line.starts_with(&format!("[{rank}] ")));
        assert!(lines.eq((1..=2000).map(|number| format!("[{rank}] {number}-{rank}"))));
    }
}

#[test]
fn with_enough_gpus_nccl_is_left_alone() {
    let scratch = Scratch::new().with_driver(13000, 2);
    let mut command = job(
        &scratch,
        "2",
        &[],
        "env | grep ^NCCL_ | grep -v ^NCCL_RS_; true",
    );
    let ended = run(command.env("NCCL_RS_LIBRARY", real_nccl("2.28.7"))).expect(0, &[]);
    assert_eq!((ended.stdout.as_str(), ended.stderr.as_str()), ("", ""));
}

#[test]
fn ranks_that_share_a_gpu_pose_as_hosts_on_loopback() {
    let scratch = Scratch::new().with_driver(13000, 1);
    let ended = run(job(&scratch, "3", &[], "echo $NCCL_HOSTID").env("NCCL_HOSTID", "same"));
    let ended = ended.expect(0, &["3 ranks on one shared GPU"]);
    assert_eq!(ended.stdout.lines().collect::<HashSet<_>>().len(), 3);

    let mut command = job(
        &scratch,
        "2",
        &[],
        "echo $NCCL_SOCKET_IFNAME $NCCL_IB_DISABLE",
    );
    assert_eq!(run(&mut command).stdout, "lo 1\nlo 1\n");
    command.envs([("NCCL_SOCKET_IFNAME", ""), ("NCCL_IB_DISABLE", "0")]);
    assert_eq!(run(&mut command).stdout, "lo 0\nlo 0\n");
}

#[test]
fn ranks_that_share_a_gpu_on_2_28_can_load_the_plugin() {
    let scratch = Scratch::new().with_driver(13000, 1);
    let script = r#"python3 -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGinPlugin_v11' "$NCCL_NET_PLUGIN" && echo $NCCL_NET"#;
    let ended = run(job(&scratch, "2", &[], script).env("NCCL_RS_LIBRARY", real_nccl("2.28.7")));
    assert_eq!(
        ended.expect(0, &["plugin is on"]).sorted_lines(),
        [nccl_loopback::NETWORK_NAME; 2]
    );
}

#[test]
fn the_plugin_is_off_when_unwanted_or_on_another_release() {
    let scratch = Scratch::new().with_driver(13000, 1);
    let on = |version, options| {
        let mut command = job(&scratch, "2", options, "printf %s \"$NCCL_NET_PLUGIN\"");
        command.env("NCCL_RS_LIBRARY", real_nccl(version));
        command
    };
    assert_eq!(
        run(&mut on("2.28.7", &["--no-loopback"]))
            .expect(0, &[])
            .stdout,
        ""
    );
    assert_eq!(
        run(on("2.28.7", &[]).env("NCCL_NET", "Socket"))
            .expect(0, &[])
            .stdout,
        ""
    );
    assert_eq!(
        run(on("2.28.7", &[]).env("NCCL_NET_PLUGIN", "x")).stdout,
        "xx"
    );
    let said = "development aid for NCCL 2.28, and is off with NCCL 2.32.7";
    assert_eq!(run(&mut on("2.32.7", &[])).expect(0, &[said]).stdout, "");
}
