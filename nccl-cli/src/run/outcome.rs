//! Turns the ends of the ranks, in the order in which they came, into the job's exit status.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nccl_cli::note;
use nix::sys::signal::Signal;

#[derive(Default)]
pub struct Outcome {
    keep_going: bool,
    succeeded: usize,
    /// Ranks that the others went on without, each with its status.
    lost: Vec<(usize, u8)>,
    /// The status of the first failure that counts against the job.
    failure: Option<u8>,
}

impl Outcome {
    pub fn new(keep_going: bool) -> Self {
        Self {
            keep_going,
            ..Self::default()
        }
    }

    pub fn any_succeeded(&self) -> bool {
        self.succeeded > 0
    }

    /// Notes the end of a rank that nobody had asked to end.
    pub fn record(&mut self, rank: usize, status: ExitStatus) {
        if status.success() {
            self.succeeded += 1;
            return;
        }
        note!("rank {rank} {}", describe(status));
        // A rank that reports an error after another has finished was one of those that remained.
        if self.keep_going && (status.signal().is_some() || !self.any_succeeded()) {
            self.lost.push((rank, shell_status(status)));
        } else {
            self.fail(shell_status(status));
        }
    }

    /// Makes the job fail with `status`, unless it has failed already or that is 0.
    pub fn fail(&mut self, status: u8) {
        self.failure = self.failure.or((status != 0).then_some(status));
    }

    pub fn finish(self) -> u8 {
        let Some(&(_, first_loss)) = self.lost.first() else {
            return self.failure.unwrap_or(0);
        };
        let mut ranks: Vec<usize> = self.lost.iter().map(|&(rank, _)| rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let ranks: Vec<String> = ranks.iter().map(usize::to_string).collect();
        let plural = if ranks.len() == 1 { "" } else { "s" };
        note!(
            "lost rank{plural} {}; {} finished",
            ranks.join(", "),
            self.succeeded
        );
        self.failure
            .unwrap_or(if self.any_succeeded() { 0 } else { first_loss })
    }
}

/// The exit code, or 128 plus the signal, as a shell reports it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(Signal::try_from) {
        Some(Ok(signal)) => format!("was killed by {signal}"),
        _ => format!("exited with status {}", shell_status(status)),
    }
}
