//! What went wrong with a comm, and who is to blame.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// The most ranks that a sentence lists.
const LISTED: usize = 8;

/// Why a comm failed. [`Aborted`](Self::Aborted) and [`Revoked`](Self::Revoked) fail one comm;
/// every other cause fails all comms split from the same root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// The rank's process ended without a word.
    Died,
    /// The rank's host stopped answering.
    Silent,
    /// The rank left in good order, but without making a call that others made.
    Left,
    /// The rank panicked, with this message if it is known.
    Panicked(String),
    /// The rank was waited for until the limit.
    TimedOut {
        /// The limit.
        limit: Duration,
    },
    /// Two ranks made calls that do not match.
    Disagreement {
        /// The lower rank's call.
        first: Box<RankCall>,
        /// The higher rank's call.
        second: Box<RankCall>,
    },
    /// The rank aborted the comm.
    Aborted,
    /// The rank revoked the comm.
    Revoked,
    /// NCCL, CUDA or a kernel reported this error on the rank.
    Library(String),
}

impl Cause {
    /// Whether it fails all comms split from the same root, and not only its own.
    pub fn fails_family(&self) -> bool {
        !matches!(self, Self::Aborted | Self::Revoked)
    }
}

/// One side of a [`Cause::Disagreement`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankCall {
    /// The caller's rank in the comm.
    pub rank: usize,
    /// The call, its arguments and its source line.
    pub call: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Culprit {
    pub rank: usize,
    pub job_rank: usize,
    pub host: String,
}

/// The first thing that went wrong with a comm. It displays as one sentence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// What happened.
    pub cause: Cause,
    pub(crate) comm: String,
    pub(crate) culprits: Vec<Culprit>,
    pub(crate) operation: Option<String>,
    pub(crate) is_borrowed: bool,
}

impl Failure {
    /// The comm in which [`ranks`](Self::ranks) are numbered: the one that holds this failure, or
    /// the relative in which it arose.
    pub fn comm(&self) -> &str {
        &self.comm
    }

    /// The ranks to blame, in [`comm`](Self::comm). Empty if a wait timed out with nobody
    /// behind, or on a borrowed comm.
    pub fn ranks(&self) -> Vec<usize> {
        self.culprits.iter().map(|c| c.rank).collect()
    }

    /// The same ranks as they were numbered when the job met.
    pub fn job_ranks(&self) -> Vec<usize> {
        self.culprits.iter().map(|c| c.job_rank).collect()
    }

    /// The host of each of those ranks.
    pub fn hosts(&self) -> Vec<&str> {
        self.culprits.iter().map(|c| c.host.as_str()).collect()
    }

    /// The call that was waiting, or else the last one made, with its source line.
    pub fn operation(&self) -> Option<&str> {
        self.operation.as_deref()
    }

    fn who(&self) -> String {
        list(&self.culprits, |c| {
            format!("rank {} (job rank {} on {})", c.rank, c.job_rank, c.host)
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = self.who();
        write!(f, "comm \"{}\" failed", self.comm)?;
        if let Some(operation) = &self.operation {
            write!(f, " in {operation}")?;
        }
        f.write_str(": ")?;
        match &self.cause {
            Cause::Died => write!(f, "{who} died"),
            Cause::Silent => write!(f, "the host of {who} fell silent"),
            Cause::Left => write!(f, "{who} left without making the matching call"),
            Cause::Panicked(text) if text.is_empty() => write!(f, "{who} panicked"),
            Cause::Panicked(text) => write!(f, "{who} panicked: {text}"),
            Cause::TimedOut { limit } if self.is_borrowed => write!(
                f,
                "timed out after {limit:?}; a borrowed comm cannot tell for which rank, \
                 and only its owner can stop the work"
            ),
            Cause::TimedOut { limit } if self.culprits.is_empty() => write!(
                f,
                "timed out after {limit:?}, though every rank answers and has made its calls"
            ),
            Cause::TimedOut { limit } => write!(f, "timed out after {limit:?} waiting for {who}"),
            Cause::Disagreement { first, second } => write!(
                f,
                "{who} disagree: rank {} called {}, but rank {} called {}",
                first.rank, first.call, second.rank, second.call
            ),
            Cause::Aborted => write!(f, "{who} aborted it"),
            Cause::Revoked => write!(f, "{who} revoked it"),
            Cause::Library(text) => write!(f, "{who} reported: {text}"),
        }
    }
}

impl std::error::Error for Failure {}

/// "rank 3", or "ranks 1, 2 and 5".
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", list(ranks, usize::to_string))
}

fn list<T>(items: &[T], name: impl Fn(&T) -> String) -> String {
    let mut names: Vec<String> = items.iter().take(LISTED).map(name).collect();
    if items.len() > LISTED {
        names.push(format!("{} more", items.len() - LISTED));
    }
    match names.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => names.concat(),
    }
}
