//! The process that the user started. It passes signals to the supervisor through a pipe, whose
//! closing also tells the supervisor that this process has died.

use std::io::{self, PipeWriter, Write};

use anyhow::{Result, bail};
use nix::sys::prctl;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use super::{Args, processes, supervisor};

const PASSED_ON: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// Runs the job and returns its exit status. Call it while the process has only one thread.
pub fn run(args: &Args) -> Result<u8> {
    // If our parent left SIGCHLD ignored, the kernel would discard exit statuses.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
    let mut taken: SigSet = PASSED_ON
        .into_iter()
        .filter(|&signal| !is_ignored(signal))
        .collect();
    taken.add(SIGCHLD);
    let mask_for_ranks = taken.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;

    // A shell that execs us can leave us its children, such as the `tee` of `> >(tee log)`.
    let not_ours = processes::descendants(&[]);
    prctl::set_child_subreaper(true)?;
    let (reader, writer) = io::pipe()?;
    // SAFETY: there is one thread, so the child inherits no lock that is held.
    match unsafe { fork() }? {
        ForkResult::Child => {
            drop(writer);
            supervisor::run(args, reader, mask_for_ranks)
        }
        ForkResult::Parent { child } => {
            drop(reader);
            relay(&taken, writer, child).inspect_err(|_| processes::kill_all(&not_ours))
        }
    }
}

fn relay(taken: &SigSet, mut pipe: PipeWriter, supervisor: Pid) -> Result<u8> {
    let signals = SignalFd::with_flags(taken, SfdFlags::SFD_CLOEXEC)?;
    loop {
        let Some(info) = signals.read_signal()? else {
            continue;
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        if signal != SIGCHLD {
            let typed = matches!(signal, SIGINT | SIGQUIT) && info.ssi_code == libc::SI_KERNEL;
            // This fails only when the supervisor has ended, which SIGCHLD reports next.
            let _ = pipe.write_all(&[signal as u8, typed.into()]);
            continue;
        }
        match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(_, code) => return Ok(code as u8),
            WaitStatus::Signaled(_, signal, _) => {
                bail!("the job's supervisor was killed by {signal}")
            }
            _ => {}
        }
    }
}

/// A signal that `nohup` or a shell has set to be ignored stays so.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut current);
        current.sa_sigaction == libc::SIG_IGN
    }
}
