//! Seeded faults: what strikes which rank of how many, and when.

use std::time::Duration;

/// What happens to the victim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// SIGKILL.
    Kill,
    /// SIGSTOP, until well after the limit.
    Stop,
    /// A panic.
    Panic,
    /// `std::process::exit(0)`.
    Exit,
    /// It makes a call that the others do not.
    Mismatch,
}

/// What the job is doing then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// Making the comm.
    Init,
    /// All-reduces.
    Collectives,
    /// A group over two comms.
    Groups,
    /// Registering a buffer and making a window.
    Registration,
    /// Recovering from another rank's death.
    Recovery,
    /// Dropping the comm.
    Drop,
}

/// One job's fault.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The size of the job.
    pub ranks: usize,
    /// The rank that it strikes.
    pub victim: usize,
    /// What strikes.
    pub fault: Fault,
    /// When.
    pub phase: Phase,
    /// How far into the phase a signal comes.
    pub delay: Duration,
}

impl Schedule {
    /// The timeout of a job in which someone must wait for all of it.
    pub const SHORT_LIMIT: Duration = Duration::from_millis(1500);

    /// Any 30 seeds in a row have every fault in every phase.
    pub fn draw(seed: u64) -> Self {
        use {Fault::*, Phase::*};
        let fault = [Kill, Stop, Panic, Exit, Mismatch][seed as usize % 5];
        let phase = [Init, Collectives, Groups, Registration, Recovery, Drop][seed as usize % 6];
        let mut random = fastrand::Rng::with_seed(seed);
        let ranks = random.usize(if phase == Recovery { 3 } else { 2 }..=8);
        Self {
            ranks,
            victim: random.usize(..ranks),
            fault,
            phase,
            delay: Duration::from_micros(random.u64(..4000)),
        }
    }

    /// The rank that is killed to bring a recovery about, if one is needed.
    pub fn first_victim(&self) -> Option<usize> {
        (self.phase == Phase::Recovery).then_some((self.victim + 1) % self.ranks)
    }

    /// Whether the fault can be noticed only at the timeout.
    pub fn is_silent(&self) -> bool {
        self.fault == Fault::Stop || (self.phase == Phase::Init && self.fault != Fault::Mismatch)
    }

    /// The comm's timeout. Where none should be needed, it is so long that needing it shows as a hang.
    pub fn limit(&self) -> Duration {
        if self.is_silent() {
            Self::SHORT_LIMIT
        } else {
            Duration::from_secs(600)
        }
    }
}
