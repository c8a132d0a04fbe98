//! The survivors of a comm agree on who they are, with no leader.
//!
//! Ranks gossip a [`Ballot`]. A rank in `recover` votes for going on with all who are not struck
//! off, and the votes are void whenever one more is. A list is decided once all on it have voted.
//! A rank that has decided votes no more, so no shorter list that contains it can be decided too,
//! and a list without it needs a majority against it.

use std::{collections::BTreeSet, time::Duration};

use super::{Circle, Context, RankSet, Time};
use crate::{
    Error,
    net::Loss,
    wire::{Ballot, Body},
};

/// How long a rank that the failure named as stalled has to vote.
const STALLED: Duration = Duration::from_millis(250);
/// The least time that any other rank has to vote again after the list changed.
const REVOTE: Duration = Duration::from_secs(2);
/// The least time between two ballots from one rank of a large comm.
const PACE: Duration = Duration::from_millis(10);

impl Ballot {
    fn struck(&self) -> RankSet {
        self.dead.union(&self.excluded)
    }

    pub fn survivors(&self, size: usize) -> Vec<usize> {
        let struck = self.struck();
        (0..size).filter(|&rank| !struck.contains(rank)).collect()
    }

    /// The ranks that are left behind and may be alive.
    pub fn rivals(&self, size: usize) -> impl Iterator<Item = usize> {
        (0..size).filter(|&rank| self.excluded.contains(rank) && !self.dead.contains(rank))
    }

    fn fits(&self, size: usize) -> bool {
        [&self.dead, &self.excluded, &self.votes]
            .iter()
            .all(|set| set.fits(size))
    }
}

/// This rank's own call of `recover`.
pub(super) struct Attempt {
    pub since: Time,
    pub limit: Duration,
    /// Ranks that the failure named as stalled or silent.
    pub named: Vec<usize>,
    /// The largest group that an earlier recovery left behind. Had it seen this comm's dead die, it
    /// could outnumber the rest and go on, so fewer survivors than this must not.
    pub rivals: usize,
}

/// A rank relays ballots whether or not it has called `recover`.
pub(super) struct Recovery {
    pub attempt: Option<Attempt>,
    pub outcome: Option<Result<Ballot, Error>>,
    /// What the survivors decided, even if this rank is not among them.
    pub decided: Option<Ballot>,
    ballot: Ballot,
    /// When the list last changed.
    changed: Time,
    sent: Option<(Ballot, Time)>,
    /// Ranks that wrote to this one.
    listeners: BTreeSet<usize>,
}

impl Recovery {
    pub fn new(size: usize) -> Self {
        let none = || RankSet::new(size);
        Self {
            attempt: None,
            outcome: None,
            decided: None,
            ballot: Ballot {
                dead: none(),
                excluded: none(),
                votes: none(),
            },
            changed: Time::ZERO,
            sent: None,
            listeners: BTreeSet::new(),
        }
    }

    /// Sends the ballot again, for a connection that may have lost it.
    pub fn repeat(&mut self) {
        self.sent = None;
    }

    pub fn hear_ballot(&mut self, cx: &mut Context, circle: &Circle, rank: usize, theirs: &Ballot) {
        if let Some(decided) = &self.decided {
            return circle.send(cx, [rank], Body::Decided(Box::new(decided.clone())));
        }
        if self.listeners.insert(rank) && !circle.neighbours.contains(&rank) {
            self.repeat();
        }
        if theirs.fits(circle.roster.size()) && !self.ballot.struck().contains(rank) {
            self.merge(cx.now, theirs);
        }
    }

    pub fn hear_decision(
        &mut self,
        cx: &mut Context,
        circle: &Circle,
        rank: usize,
        ballot: Ballot,
    ) {
        // This rank may have voted for a list without the sender, and must stand by that.
        let credible =
            !self.ballot.struck().contains(rank) || ballot.struck().contains(circle.roster.rank);
        if self.decided.is_none() && ballot.fits(circle.roster.size()) && credible {
            self.decide(cx, circle, ballot);
        }
    }

    fn merge(&mut self, now: Time, theirs: &Ballot) {
        let before = self.ballot.struck();
        self.ballot.dead = self.ballot.dead.union(&theirs.dead);
        self.ballot.excluded = self.ballot.excluded.union(&theirs.excluded);
        let after = self.ballot.struck();
        match (after == before, after == theirs.struck()) {
            (true, true) => self.ballot.votes = self.ballot.votes.union(&theirs.votes),
            (true, false) => {}
            (false, true) => self.ballot.votes = theirs.votes.clone(),
            (false, false) => self.ballot.votes.clear(),
        }
        if after != before {
            self.changed = now;
        }
    }

    fn strike(&mut self, now: Time, dead: &[usize], excluded: &[usize]) {
        let mut update = self.ballot.clone();
        update.votes.clear();
        dead.iter().for_each(|&rank| update.dead.insert(rank));
        excluded
            .iter()
            .for_each(|&rank| update.excluded.insert(rank));
        self.merge(now, &update);
    }

    fn decide(&mut self, cx: &mut Context, circle: &Circle, ballot: Ballot) {
        circle.send(
            cx,
            self.audience(circle),
            Body::Decided(Box::new(ballot.clone())),
        );
        let is_out = ballot.struck().contains(circle.roster.rank);
        self.outcome.get_or_insert(if is_out {
            Err(Error::Excluded)
        } else {
            Ok(ballot.clone())
        });
        self.decided = Some(ballot);
    }

    /// The usual neighbours, who must hear if they are out, and stand-ins for those struck off.
    fn audience(&self, circle: &Circle) -> BTreeSet<usize> {
        let struck = self.ballot.struck();
        let mut ranks = self.listeners.clone();
        ranks.extend(&circle.neighbours);
        ranks.extend(circle.roster.neighbours_past(|rank| struck.contains(rank)));
        ranks
    }

    pub fn advance(&mut self, cx: &mut Context, circle: &Circle) {
        if self.decided.is_some() {
            return;
        }
        let roster = &circle.roster;
        let went_on = |rank: &usize| circle.closed.get(rank) == Some(&true);
        let gone = cx.peers.iter().filter(|(_, peer)| peer.gone);
        let gone = gone.filter_map(|(job_rank, _)| roster.rank_of(*job_rank));
        let (elsewhere, dead): (Vec<_>, Vec<_>) =
            gone.chain(circle.closed.keys().copied()).partition(went_on);
        self.strike(cx.now, &dead, &[]);
        if self.outcome.is_none() {
            self.vote(cx, circle, elsewhere);
        }
        let due = self.sent.as_ref().is_none_or(|(sent, at)| {
            *sent != self.ballot && (roster.is_small() || cx.since(*at) >= PACE)
        });
        if due && self.decided.is_none() {
            circle.send(
                cx,
                self.audience(circle),
                Body::Ballot(Box::new(self.ballot.clone())),
            );
            self.sent = Some((self.ballot.clone(), cx.now));
        }
    }

    fn vote(&mut self, cx: &mut Context, circle: &Circle, mut given_up: Vec<usize>) {
        let Some(attempt) = &self.attempt else { return };
        let (me, size) = (circle.roster.rank, circle.roster.size());
        let struck = self.ballot.struck();
        if struck.contains(me) {
            self.outcome = Some(Err(Error::Excluded));
            return;
        }
        self.ballot.votes.insert(me);

        let (waited, steady) = (cx.since(attempt.since), cx.since(self.changed));
        let undecided = |rank: &usize| !self.ballot.votes.contains(*rank);
        if waited >= attempt.limit && steady >= REVOTE.min(attempt.limit) {
            given_up.extend((0..size).filter(undecided));
        } else if waited.min(steady) >= STALLED {
            given_up.extend(attempt.named.iter().copied().filter(undecided));
        }
        let silent = cx
            .peers
            .iter()
            .filter(|(_, peer)| peer.loss == Some(Loss::Silent));
        given_up.extend(silent.filter_map(|(job_rank, _)| circle.roster.rank_of(*job_rank)));
        given_up.retain(|&rank| rank != me && !struck.contains(rank));
        given_up.sort_unstable();
        given_up.dedup();

        let reachable = size - struck.len() - given_up.len();
        let counted = size - self.ballot.dead.len();
        if 2 * reachable <= counted || reachable < attempt.rivals {
            let counted = counted.max(reachable + attempt.rivals);
            self.outcome = Some(Err(Error::NoMajority { reachable, counted }));
            // A rank that is cut off strikes nobody but itself, lest it spoil the majority's list.
            return self.strike(cx.now, &[me], &[]);
        }
        self.strike(cx.now, &[], &given_up);
        self.ballot.votes.insert(me);
        if self.ballot.votes.union(&self.ballot.struck()).len() == size {
            self.decide(cx, circle, self.ballot.clone());
        }
    }
}
