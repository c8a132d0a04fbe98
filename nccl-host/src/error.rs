//! The crate's error type.

use std::{fmt::Display, io, sync::Arc, time::Duration};

use crate::{Failure, failure::name_ranks};

/// Why a call on the host channel did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The comm has failed.
    #[error(transparent)]
    Failed(#[from] Arc<Failure>),
    /// An environment variable is missing or makes no sense.
    #[error("{variable} {problem}")]
    Environment {
        /// The variable's name.
        variable: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// Bytes or text that are not a [`UniqueId`](crate::UniqueId).
    #[error("not a valid unique id: {0}")]
    BadId(String),
    /// A rank, a size or a list of ranks that cannot be right.
    #[error("{0}")]
    BadRank(String),
    /// More bytes than an all-gather carries.
    #[error("{actual} bytes are too many to exchange: each rank of this comm may give {limit}")]
    TooLarge {
        /// The bytes offered.
        actual: usize,
        /// The most that one rank may give.
        limit: usize,
    },
    /// What a rank sent for this call cannot be read.
    #[error("{0}: the ranks run different builds of this crate")]
    Garbled(&'static str),
    /// The operating system refused something.
    #[error("cannot {action}: {error}")]
    Io {
        /// What was being done.
        action: String,
        /// The system's error.
        error: Arc<io::Error>,
    },
    /// Some ranks had not come to the meeting point at the limit.
    #[error("{} did not join within {limit:?}", name_ranks(ranks))]
    NeverJoined {
        /// The missing ranks.
        ranks: Vec<usize>,
        /// How long they were waited for.
        limit: Duration,
    },
    /// The meeting point is gone, or the ranks that came to it cannot form a job.
    #[error("the ranks could not meet: {0}")]
    Rendezvous(String),
    /// The other ranks have recovered without this one.
    #[error("this rank is out of the job: the others have gone on without it")]
    Excluded,
    /// Too few ranks are in reach to rule out that the others go on as well.
    #[error(
        "cannot recover without a majority: {reachable} of the {counted} ranks that may be alive can go on"
    )]
    NoMajority {
        /// The ranks that could go on together.
        reachable: usize,
        /// All ranks that are not proven dead.
        counted: usize,
    },
    /// `recover` was called twice on one channel.
    #[error("this comm has been recovered already: use the comm that was returned")]
    AlreadyRecovered,
    /// A restarted rank was not let back in.
    #[error(
        "restarted rank {rank} was not admitted within {limit:?}: {}",
        .setback.as_deref().unwrap_or("its job has ended, or does not call `admit`")
    )]
    NotAdmitted {
        /// The rank's number in the job.
        rank: usize,
        /// How long it waited.
        limit: Duration,
        /// What spoilt the last attempt, if the job made one.
        setback: Option<String>,
    },
    /// `admit` was called on a comm that restarted ranks cannot find.
    #[error(
        "admit: restarted ranks return only to a comm from `from_env`, \
         or to what `recover`, `shrink` or `admit` made of one"
    )]
    NoWayBack,
    /// This call needs the host channel, which a borrowed comm lacks.
    #[error("{0}: this cannot work on a borrowed comm, whose ranks have no host channel")]
    Borrowed(&'static str),
    /// A folder with no readable flight record.
    #[error("{0}")]
    Trace(String),
}

impl Error {
    pub(crate) fn io(action: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io {
            action: action.to_string(),
            error: Arc::new(error),
        }
    }

    pub(crate) fn environment(variable: &'static str, problem: impl Into<String>) -> Self {
        Self::Environment {
            variable,
            problem: problem.into(),
        }
    }
}
