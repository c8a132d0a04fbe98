//! After a timeout: who is really holding things up?
//!
//! Every rank pings its neighbours, which finds stopped ranks. Blame also travels along the chain
//! of waiting ranks, which finds the one that is behind and waits for nobody.

use std::{collections::HashMap, time::Duration};

use super::{Circle, Context, Time, comm::Comm};
use crate::{Cause, Failure, wire::Body};

/// How long a rank has to answer. Ranks on the chain of blame speak then.
const ANSWER: Duration = Duration::from_millis(300);
/// When a rank that is off the chain names a silent neighbour.
const BYSTANDER: Duration = Duration::from_millis(380);
/// When the rank that timed out settles for those that it waits for.
const VERDICT: Duration = Duration::from_millis(480);
/// When an inquiry whose origin has left is forgotten.
const STALE: Duration = Duration::from_secs(2);

/// All ranks here are numbered in the family.
pub(super) struct Inquiry {
    since: Time,
    limit: Duration,
    operation: String,
    pub is_origin: bool,
    pinged: Vec<usize>,
    /// Once this rank is on the chain: whom it waits for, and whether each is waiting too.
    blockers: Option<HashMap<usize, Option<bool>>>,
}

impl Inquiry {
    /// Pings the neighbours and the partners in `comms`, and draws the neighbours in.
    pub fn open(
        cx: &mut Context,
        family: &Circle,
        comms: &[&Comm],
        limit: Duration,
        operation: String,
    ) -> Self {
        let contacts = comms.iter().flat_map(|comm| comm.contacts());
        let mut pinged = family.neighbours.clone();
        pinged.extend(contacts.filter_map(|job_rank| family.roster.rank_of(job_rank)));
        family.ping(cx, pinged.iter().copied());
        let inquiry = Self {
            since: cx.now,
            limit,
            operation,
            is_origin: false,
            pinged,
            blockers: None,
        };
        family.send(
            cx,
            family.neighbours.iter().copied(),
            inquiry.message(false),
        );
        inquiry
    }

    fn message(&self, blamed: bool) -> Body {
        Body::Inquire {
            limit: self.limit,
            operation: self.operation.clone(),
            blamed,
        }
    }

    /// Blames those who hold up the oldest call in `comms`, and says whether there are any.
    pub fn pass_blame(&mut self, cx: &mut Context, family: &Circle, comms: &[&Comm]) -> bool {
        let waits = comms
            .iter()
            .filter_map(|comm| Some((comm, comm.ledger.oldest()?)));
        let Some((comm, (_, lane))) = waits.min_by_key(|(_, (entry, _))| entry.at) else {
            return false;
        };
        if self.blockers.is_none() {
            let job_ranks = lane.blockers().map(|rank| comm.circle.roster.members[rank]);
            let ranks: Vec<_> = job_ranks
                .filter_map(|job| family.roster.rank_of(job))
                .collect();
            self.blockers = Some(ranks.iter().map(|&rank| (rank, None)).collect());
            family.send(cx, ranks, self.message(true));
        }
        true
    }

    pub fn hear_answer(&mut self, rank: usize, waiting: bool) {
        if let Some(answer) = self.blockers.as_mut().and_then(|all| all.get_mut(&rank)) {
            *answer = Some(waiting);
        }
    }

    pub fn is_stale(&self, cx: &Context) -> bool {
        cx.since(self.since) >= STALE
    }

    /// The failure, once it is this rank's turn to name it.
    pub fn verdict(&self, cx: &Context, family: &Circle) -> Option<Failure> {
        let age = cx.since(self.since);
        if age
            < if self.blockers.is_some() {
                ANSWER
            } else {
                BYSTANDER
            }
        {
            return None;
        }
        let silent = |rank: &usize| {
            family
                .asked(cx, *rank)
                .is_some_and(|t| cx.since(t) >= ANSWER)
        };
        let blockers = || self.blockers.iter().flatten();
        let idle = blockers().filter(|(_, waiting)| **waiting == Some(false));
        let mut ranks: Vec<usize> = self.pinged.iter().copied().filter(silent).collect();
        ranks.extend(idle.map(|(rank, _)| rank));
        if ranks.is_empty() {
            if !self.is_origin || age < VERDICT {
                return None;
            }
            ranks.extend(blockers().map(|(rank, _)| rank));
        }
        let mut failure = family
            .roster
            .blame(ranks, Cause::TimedOut { limit: self.limit });
        failure.operation = Some(self.operation.clone());
        Some(failure)
    }
}
