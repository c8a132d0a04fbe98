//! Finds and ends the processes below this one. As a subreaper it adopts orphans, so no process
//! of the job can leave that tree, whatever group or session it moves to.

use std::time::{Duration, Instant};
use std::{fs, thread};

use nccl_cli::note;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpid};

/// How long to wait for a killed process that is stuck in a driver.
const KILL_LIMIT: Duration = Duration::from_secs(60);

pub fn is_stopped(pid: Pid) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state == 'T')
}

/// Every process below this one, parents first, less the `spared` ones and those below them.
pub fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let mut others: Vec<(Pid, Pid)> = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| {
            Some(Pid::from_raw(
                entry.ok()?.file_name().to_str()?.parse().ok()?,
            ))
        })
        .filter(|pid| !spared.contains(pid))
        .filter_map(|pid| Some((pid, state_and_parent(pid)?.1)))
        .collect();
    let mut tree = vec![getpid()];
    let mut next = 0;
    while let Some(&parent) = tree.get(next) {
        tree.extend(
            others
                .extract_if(.., |other| other.1 == parent)
                .map(|(pid, _)| pid),
        );
        next += 1;
    }
    tree.split_off(1)
}

/// Sends `signal` to each process, and wakes the stopped ones so that they can act on it.
pub fn signal(pids: impl IntoIterator<Item = Pid>, signal: Signal) {
    for pid in pids {
        // The process may have ended since it was listed.
        let _ = kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT));
    }
}

/// Kills and reaps every descendant but the `spared` ones.
pub fn kill_all(spared: &[Pid]) {
    let start = Instant::now();
    loop {
        let left = descendants(spared);
        signal(left.iter().copied(), Signal::SIGKILL);
        for &pid in &left {
            let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
        }
        // A listing can miss a process that forks meanwhile; having no children is proof.
        if left.is_empty()
            && (!spared.is_empty() || waitpid(None, Some(WaitPidFlag::WNOHANG)).is_err())
        {
            return;
        }
        if start.elapsed() > KILL_LIMIT {
            let pids: Vec<i32> = left.iter().map(|pid| pid.as_raw()).collect();
            return note!("processes {pids:?} have been killed but do not end");
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the program's name, which is in brackets and may hold any bytes.
    let mut fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?)
        .ok()?
        .split_whitespace();
    Some((
        fields.next()?.chars().next()?,
        Pid::from_raw(fields.next()?.parse().ok()?),
    ))
}
