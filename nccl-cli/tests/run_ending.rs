//! How a job under `nccl run` ends: statuses, signals, and that no process is left.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use common::{Scratch, finish, run, wait_until};
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigHandler, kill, killpg, signal};
use nix::unistd::Pid;

/// What the ranks' scripts have in common. `escape` leaves a grandchild that is an orphan, has a
/// session of its own and ignores SIGTERM. `gone R` waits until rank R has ended and been reaped.
const PRELUDE: &str = r#"
    r=$NCCL_RS_RANK
    publish() { echo $2 > $1.new; mv $1.new $1; }
    await() { until [ -e $1 ]; do sleep 0.02; done; }
    ready() { publish supervisor$r $PPID; publish rank$r $$; }
    escape() { (trap '' TERM; setsid sleep 300 >/dev/null 2>&1 & publish orphan$r $!); }
    gone() { await rank$1; while [ -e /proc/$(cat rank$1) ]; do sleep 0.02; done; }
    idle() { while :; do sleep 0.05; done; }
"#;

fn job(scratch: &Scratch, options: &[&str], script: &str) -> Command {
    let mut command = scratch.nccl(&["run", "-n", "3"]);
    command
        .args(options)
        .args(["sh", "-c", &format!("{PRELUDE}{script}")]);
    // SAFETY: the closure makes one system call. A test run in the background ignores SIGINT.
    unsafe { command.pre_exec(|| Ok(signal(SIGINT, SigHandler::SigDfl).map(drop)?)) };
    command
}

/// Starts the job, and waits until each rank has called `ready`.
fn start(scratch: &Scratch, command: &mut Command) -> (Child, Pid) {
    let child = command.spawn().unwrap();
    wait_until("the ranks are ready", || {
        (0..3).all(|rank| scratch.join(&format!("rank{rank}")).exists())
    });
    let pid = Pid::from_raw(child.id() as i32);
    (child, pid)
}

fn published(scratch: &Scratch, name: &str) -> Pid {
    Pid::from_raw(
        fs::read_to_string(scratch.join(name))
            .unwrap()
            .trim()
            .parse()
            .unwrap(),
    )
}

/// Whether the supervisor, the ranks and their orphans have all ended.
fn nothing_is_left(scratch: &Scratch) -> bool {
    let names = [
        "supervisor0",
        "rank0",
        "rank1",
        "rank2",
        "orphan0",
        "orphan1",
        "orphan2",
    ];
    names.iter().all(|name| {
        let stat = fs::read_to_string(format!("/proc/{}/stat", published(scratch, name)));
        // Not every container's init reaps what it inherits.
        stat.map_or(true, |stat| stat.contains(") Z "))
    })
}

#[test]
fn a_job_that_succeeds_leaves_nothing() {
    let scratch = Scratch::new();
    run(&mut job(
        &scratch,
        &["--tag-output"],
        "escape; ready; sleep 300 &",
    ))
    .expect(0, &[]);
    assert!(nothing_is_left(&scratch));
}

#[test]
fn a_failure_ends_stopped_and_stubborn_ranks_and_gives_its_status() {
    let scratch = Scratch::new();
    let script = "trap '' TERM; escape; ready
        case $r in 0) kill -STOP $$; idle;; 1) await rank0; await rank2; exit 7;; 2) idle;; esac";
    run(&mut job(&scratch, &["--grace", "0.1"], script))
        .expect(7, &["rank 1 exited with status 7"]);
    assert!(nothing_is_left(&scratch));
}

#[test]
fn the_others_get_time_to_report_and_the_first_failure_counts() {
    let script =
        "ready; [ $r = 2 ] && kill -KILL $$; gone 2; sleep 0.3; echo $r saw it >&2; exit 1";
    run(&mut job(&Scratch::new(), &["--grace", "60"], script)).expect(
        137,
        &["rank 2 was killed by SIGKILL", "0 saw it", "1 saw it"],
    );
}

#[test]
fn a_signal_is_passed_on_and_ends_the_job() {
    for (sent, code) in [(SIGINT, 130), (SIGTERM, 143)] {
        let scratch = Scratch::new();
        let (child, pid) = start(
            &scratch,
            &mut job(&scratch, &["--grace", "0.2"], "escape; ready; idle"),
        );
        kill(pid, sent).unwrap();
        finish(child).expect(code, &[]);
        assert!(nothing_is_left(&scratch));
    }
}

#[test]
fn ctrl_c_at_a_terminal_reaches_each_rank_once_and_a_second_does_not_wait() {
    let scratch = Scratch::new();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script = "trap 'echo x >> interrupts$r' INT; [ $r = 0 ] && read line && echo $line; escape; ready; idle";
    let mut command = job(&scratch, &["--grace", "600"], script);
    // SAFETY: the closure makes two system calls, which make standard input the controlling terminal.
    unsafe {
        command.stdin(terminal.slave).pre_exec(|| {
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY, 0);
            Ok(())
        });
    }
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"typed\n").unwrap();
    let (child, _) = start(&scratch, &mut command);
    let interrupts = || {
        (0..3).map(|rank| {
            fs::read_to_string(scratch.join(&format!("interrupts{rank}"))).unwrap_or_default()
        })
    };

    keyboard.write_all(b"\x03").unwrap();
    wait_until("the ranks are interrupted", || {
        interrupts().all(|seen| !seen.is_empty())
    });
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!(interrupts().all(|seen| seen == "x\n"));
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(
        finish(child).expect(130, &["did not end on SIGINT"]).stdout,
        "typed\n"
    );
    assert!(nothing_is_left(&scratch));
}

#[test]
fn a_program_behind_a_wrapper_script_gets_its_grace() {
    let scratch = Scratch::new();
    let script = "(trap 'sleep 0.3; echo saved; exit' TERM; ready; idle); echo unreachable";
    let (child, pid) = start(&scratch, &mut job(&scratch, &["--grace", "60"], script));
    kill(pid, SIGTERM).unwrap();
    assert_eq!(finish(child).expect(143, &[]).sorted_lines(), ["saved"; 3]);
}

#[test]
fn a_request_for_a_checkpoint_does_not_end_the_job() {
    let scratch = Scratch::new();
    let script = "trap 'touch saved$r' USR1; ready; await saved$r; sleep 0.3; echo done";
    let (child, pid) = start(&scratch, &mut job(&scratch, &["--grace", "0"], script));
    kill(pid, SIGUSR1).unwrap();
    assert_eq!(finish(child).expect(0, &[]).sorted_lines(), ["done"; 3]);
}

#[test]
fn a_hangup_under_nohup_is_ignored() {
    let scratch = Scratch::new();
    let mut command = job(&scratch, &["--grace", "0"], "ready; await sent; sleep 0.3");
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(signal(SIGHUP, SigHandler::SigIgn).map(drop)?)) };
    let (child, pid) = start(&scratch, &mut command);
    kill(pid, SIGHUP).unwrap();
    fs::write(scratch.join("sent"), "").unwrap();
    finish(child).expect(0, &[]);
}

#[test]
fn sigkill_of_the_command_its_group_or_its_supervisor_leaves_nothing() {
    for victim in ["command", "group", "supervisor"] {
        let scratch = Scratch::new();
        // Rank 2 fills the output, which nobody reads.
        let script =
            "trap '' TERM HUP; escape; ready; [ $r = 1 ] && kill -STOP $$; [ $r = 2 ] && yes; idle";
        let (mut child, pid) = start(
            &scratch,
            job(&scratch, &["--tag-output"], script).process_group(0),
        );
        let supervisor = published(&scratch, "supervisor0");
        wait_until("all ranks are started", || {
            nix::unistd::getpgid(Some(supervisor)) == Ok(supervisor)
        });
        match victim {
            "command" => kill(pid, SIGKILL),
            "group" => killpg(pid, SIGKILL),
            _ => kill(supervisor, SIGKILL),
        }
        .unwrap();
        assert!(!child.wait().unwrap().success());
        wait_until("no process is left", || nothing_is_left(&scratch));
    }
}

#[test]
fn keep_going_lets_survivors_finish_and_names_the_lost() {
    let script = "ready; case $r in 0) kill -KILL $$;; 2) exit 101;; esac; gone 0; gone 2; sleep 0.3; echo survived";
    let ended = run(&mut job(
        &Scratch::new(),
        &["--keep-going", "--grace", "0"],
        script,
    ));
    assert_eq!(
        ended.expect(0, &["lost ranks 0, 2; 1 finished"]).stdout,
        "survived\n"
    );
}

#[test]
fn keep_going_fails_when_a_survivor_does_or_none_is_left() {
    let script = "ready; case $r in 0) kill -KILL $$;; 1) gone 0;; 2) gone 1; exit 5;; esac";
    run(&mut job(&Scratch::new(), &["--keep-going"], script)).expect(5, &["lost rank 0;"]);
    run(&mut job(&Scratch::new(), &["--keep-going"], "exit 4"))
        .expect(4, &["lost ranks 0, 1, 2; 0 finished"]);
}

#[test]
fn keep_going_does_not_wait_for_a_stopped_rank_once_the_rest_have_finished() {
    let script = "if [ $r = 1 ]; then kill -STOP $$; idle; fi";
    run(&mut job(
        &Scratch::new(),
        &["--keep-going", "--grace", "0.1"],
        script,
    ))
    .expect(0, &["lost rank 1; 2 finished"]);
}
