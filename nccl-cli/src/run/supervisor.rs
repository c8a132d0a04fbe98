//! The parent of the ranks: starts them, watches them and ends them.

use std::collections::HashMap;
use std::io::{self, ErrorKind, PipeReader, Read};
use std::ops::ControlFlow;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nccl_cli::note;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getpgrp, getppid, setpgid};

use super::environment::Environment;
use super::hosts::Share;
use super::outcome::{Outcome, shell_status};
use super::roll_call::RollCall;
use super::{Args, output, processes};

/// How long a rank has between SIGTERM and SIGKILL.
const TERM_LIMIT: Duration = Duration::from_secs(2);
/// How often deadlines and stopped ranks are looked at.
const TICK: Duration = Duration::from_millis(100);

/// Keeps the reaper from a child that cannot run its program, which `spawn` must reap itself.
static STARTING: Mutex<()> = Mutex::new(());

enum Event {
    Exited(Pid, ExitStatus),
    /// The front got a signal. One that was `typed` at the terminal has reached its whole group.
    Signal {
        signal: Signal,
        typed: bool,
    },
}

enum Phase {
    Running,
    /// A rank has failed, and the others may still be saying what they saw.
    Failed {
        until: Instant,
    },
    /// The job has been sent `signal`, and is killed at the deadline.
    Ending {
        signal: Signal,
        until: Instant,
    },
}

struct Job<'a> {
    args: &'a Args,
    environment: Environment,
    /// The signal mask that ranks start with.
    mask: SigSet,
    /// The process group of the front and the ranks.
    group: Pid,
    running: HashMap<Pid, usize>,
    /// How often each rank has been restarted.
    restarts: HashMap<usize, u32>,
    restarts_left: u32,
    copiers: Vec<JoinHandle<()>>,
    phase: Phase,
    outcome: Outcome,
}

/// Runs the job and returns its exit status. The ranks start with the signal mask `mask`.
pub fn run(args: &Args, front: PipeReader, mask: SigSet) -> Result<u8> {
    prctl::set_child_subreaper(true)?;
    // Lets us write to the terminal from outside its foreground group.
    SigSet::from(SIGTTOU).thread_block()?;
    let (sender, events) = mpsc::channel();
    thread::spawn({
        let sender = sender.clone();
        move || listen_to_front(front, &sender)
    });
    let share = match args.hosts.roll_call(args.ranks)? {
        None => Share::whole_job(args.ranks)?,
        Some(roll_call) => match await_other_hosts(roll_call, &events)? {
            ControlFlow::Continue(share) => share,
            ControlFlow::Break(signal) => return Ok(128 + signal as u8),
        },
    };
    let mut ranks = share.ranks.clone();
    let mut job = Job {
        args,
        environment: Environment::new(args, share)?,
        mask,
        group: getpgrp(),
        running: HashMap::new(),
        restarts: HashMap::new(),
        restarts_left: args.restarts,
        copiers: Vec::new(),
        phase: Phase::Running,
        outcome: Outcome::new(args.keeps_going()),
    };
    match ranks.try_for_each(|rank| job.start(rank)) {
        Ok(()) => {
            // The ranks stay in the user's group, where the terminal works for them. We leave it,
            // to survive a SIGKILL of the whole group.
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            thread::spawn(move || reap(&sender));
            job.watch(&events);
        }
        Err(error) => {
            note!("error: cannot start {}: {error}", args.command[0].display());
            job.outcome.fail(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            });
        }
    }
    processes::kill_all(&[]);
    for copier in job.copiers {
        let _ = copier.join();
    }
    Ok(job.outcome.finish())
}

/// Attends the roll call, unless a signal ends the job first.
fn await_other_hosts(
    roll_call: RollCall,
    events: &Receiver<Event>,
) -> Result<ControlFlow<Signal, Share>> {
    let attending = thread::spawn(|| roll_call.attend());
    while !attending.is_finished() {
        if let Ok(Event::Signal { signal, .. }) = events.recv_timeout(TICK)
            && !matches!(signal, SIGUSR1 | SIGUSR2)
        {
            return Ok(ControlFlow::Break(signal));
        }
    }
    let share = attending
        .join()
        .map_err(|_| anyhow!("the roll call panicked"))?;
    share.map(ControlFlow::Continue)
}

/// Ends the job itself when the front dies, since the main thread may be blocked on full output.
fn listen_to_front(mut front: PipeReader, events: &Sender<Event>) {
    let mut message = [0; 2];
    while front.read_exact(&mut message).is_ok() {
        if let Ok(signal) = Signal::try_from(i32::from(message[0])) {
            let _ = events.send(Event::Signal {
                signal,
                typed: message[1] != 0,
            });
        }
    }
    processes::kill_all(&[]);
    process::exit(1);
}

fn reap(events: &Sender<Event>) {
    loop {
        if waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) == Err(Errno::ECHILD) {
            // A rank may yet be restarted.
            thread::sleep(TICK);
        }
        let (_not_starting, mut status) = (STARTING.lock(), 0);
        // SAFETY: `status` is valid for writes. nix's `wait` would lose a death by a real-time signal.
        if let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            let _ = events.send(Event::Exited(
                Pid::from_raw(pid),
                ExitStatus::from_raw(status),
            ));
        }
    }
}

impl Job<'_> {
    fn start(&mut self, rank: usize) -> io::Result<()> {
        let mut command = Command::new(&self.args.command[0]);
        command.args(&self.args.command[1..]);
        let (restarts, mask) = (self.restarts.get(&rank).copied(), self.mask);
        self.environment
            .apply(rank, restarts.unwrap_or(0), &mut command);
        if restarts.is_some() {
            command.process_group(self.group.as_raw());
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if self.args.tag_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe {
            command.pre_exec(move || {
                // For when the front and the supervisor are killed together.
                prctl::set_pdeathsig(SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            });
        }
        let child = {
            let _starting = STARTING.lock();
            command.spawn()?
        };
        self.running.insert(Pid::from_raw(child.id() as i32), rank);
        if let (Some(stdout), Some(stderr)) = (child.stdout, child.stderr) {
            self.copiers.push(output::tag(rank, stdout, io::stdout())?);
            self.copiers.push(output::tag(rank, stderr, io::stderr())?);
        }
        Ok(())
    }

    /// Returns when every rank has ended, or when those that are left are to be killed.
    fn watch(&mut self, events: &Receiver<Event>) {
        let mut last_seen_going = Instant::now();
        while !self.running.is_empty() || self.orphans_are_winding_down() {
            match events.recv_timeout(TICK) {
                Ok(Event::Exited(pid, status)) => self.exited(pid, status),
                Ok(Event::Signal { signal, typed }) => self.pass_on(signal, typed),
                Err(_) => {}
            }
            let now = Instant::now();
            match self.phase {
                Phase::Running if !self.only_stalled_ranks_are_left() => last_seen_going = now,
                Phase::Running if now >= last_seen_going + self.args.grace => {
                    note!("killing the ranks that are stopped or have no job left to rejoin");
                    (self.restarts_left, last_seen_going) = (0, now);
                    processes::signal(self.running.keys().copied(), SIGKILL);
                }
                Phase::Failed { until } if now >= until => {
                    note!("ending the other ranks");
                    processes::signal(processes::descendants(&[]), SIGTERM);
                    self.phase = Phase::Ending {
                        signal: SIGTERM,
                        until: now + TERM_LIMIT,
                    };
                }
                Phase::Ending { signal, until } if now >= until && !self.running.is_empty() => {
                    note!("killing the ranks that did not end on {signal}");
                    return self.outcome.fail(128 + signal as u8);
                }
                _ => {}
            }
        }
    }

    fn exited(&mut self, pid: Pid, status: ExitStatus) {
        // Orphans that we have adopted end here too.
        let Some(rank) = self.running.remove(&pid) else {
            return;
        };
        if let Phase::Ending { .. } = self.phase {
            return self.outcome.fail(shell_status(status));
        }
        self.outcome.record(rank, status);
        if !status.success() && !self.args.keeps_going() && matches!(self.phase, Phase::Running) {
            self.phase = Phase::Failed {
                until: Instant::now() + self.args.grace,
            };
        }
        // Once a rank has finished, so has the job.
        if !self.outcome.any_succeeded() && self.restarts_left > 0 {
            self.restart(rank);
        }
    }

    fn restart(&mut self, rank: usize) {
        self.restarts_left -= 1;
        *self.restarts.entry(rank).or_default() += 1;
        note!(
            "restarting rank {rank}; restarts left: {}",
            self.restarts_left
        );
        if let Err(error) = self.start(rank) {
            note!("cannot restart rank {rank}: {error}");
        }
    }

    fn pass_on(&mut self, signal: Signal, typed: bool) {
        if matches!(signal, SIGUSR1 | SIGUSR2) {
            // Schedulers send these to ask for a checkpoint, and the job goes on.
            for &pid in self.running.keys() {
                let _ = kill(pid, signal);
            }
            return;
        }
        for pid in processes::descendants(&[]) {
            let has_it = typed && getpgid(Some(pid)) == Ok(self.group);
            processes::signal([pid], if has_it { SIGCONT } else { signal });
        }
        let until = match self.phase {
            // A second Ctrl-C does not wait.
            Phase::Ending { .. } if signal == SIGINT => Instant::now(),
            Phase::Ending { until, .. } => until,
            _ => Instant::now() + self.args.grace,
        };
        self.phase = Phase::Ending { signal, until };
    }

    /// A rank that is a wrapper script dies of the signal at once, before the program that it runs.
    fn orphans_are_winding_down(&self) -> bool {
        matches!(self.phase, Phase::Ending { until, .. } if Instant::now() < until)
            && !processes::descendants(&[]).is_empty()
    }

    /// Whether the survivors have finished without the ranks that are left, which are stopped or
    /// wait to rejoin; or all the job's ranks wait to. Ctrl-Z does not count: it stops the front too.
    fn only_stalled_ranks_are_left(&self) -> bool {
        let has_finished = self.outcome.any_succeeded();
        let is_stalled = |(&pid, &rank): (&Pid, &usize)| {
            (has_finished && processes::is_stopped(pid))
                || (self.restarts.contains_key(&rank)
                    && self.environment.is_waiting_to_rejoin(rank))
        };
        self.args.keeps_going()
            && (has_finished || self.environment.is_whole_job())
            && self.running.iter().all(is_stalled)
            && !processes::is_stopped(getppid())
    }
}
