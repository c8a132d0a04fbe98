//! How a comm's members agree to move to a larger one, so that two groups never both go on.
//!
//! All ranks confirm on the larger channel that they have started, and the members then vote on
//! the old one. A death can keep either result from some of them, and then the members part. So
//! newcomers stay only if the vote is carried, and each side counts the other against its majority.

use super::Channel;
use crate::{Cause, Error, Options, digest::mix, engine::Kin};

/// What a member learns from the vote.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Vote {
    /// All members move.
    Carried,
    /// This member moves, but others may not.
    BrokenOff,
    /// No member moves.
    Lost,
}

const GROW: &str = "grow";

impl Channel {
    /// Decides whether to go on with this channel, which some of its ranks have grown from their
    /// `parent`. Each rank calls it once it is ready; an old one that is not must fail its parent.
    #[track_caller]
    pub fn confirm_growth(&self, parent: Option<&Self>, o: &Options) -> Result<(), Error> {
        let Some(parent) = parent else {
            self.confirm_start(GROW)?;
            return self.all_gather("welcome", &[]).map(drop);
        };
        match parent.vote(GROW, Some(self), o)? {
            // A rank that is lost now fails the grown channel, on which the members recover.
            Vote::Carried => drop(self.all_gather("welcome", &[])),
            Vote::BrokenOff => drop(self.fail(Cause::Aborted)),
            Vote::Lost => return Err(self.fail(Cause::Aborted).into()),
        }
        Ok(())
    }

    /// Succeeds only if every rank of this larger channel has started.
    #[track_caller]
    pub(super) fn confirm_start(&self, call: &'static str) -> Result<(), Error> {
        self.all_gather(call, &[]).map(drop)
    }

    /// A member's part, with the larger channel if it has `started` there. After an error it stays.
    #[track_caller]
    pub(super) fn vote(
        &self,
        call: &'static str,
        started: Option<&Self>,
        o: &Options,
    ) -> Result<Vote, Error> {
        let is_ready = matches!(started, Some(larger) if larger.confirm_start(call).is_ok());
        tracing::debug!(comm = self.name(), is_ready, "voting on a larger comm");
        let votes = match self.gather(call, &is_ready) {
            Ok(votes) if !votes.contains(&false) => {
                if !self.node.with(|engine| engine.rivals(self.id)).is_empty() {
                    self.stay_in_reach(o);
                }
                return Ok(Vote::Carried);
            }
            Err(_) if is_ready => {
                self.stay_in_reach(o);
                return Ok(Vote::BrokenOff);
            }
            votes => votes,
        };
        // A member that has missed the result may move, and then does not come to this.
        let all_stay = votes.and_then(|_| self.all_gather(call, &[]));
        if let Some(larger) = started {
            if all_stay.is_err() {
                larger.stay_in_reach(o);
            }
            larger.fail(Cause::Aborted);
        }
        all_stay.map(|_| Vote::Lost)
    }

    /// Tells whoever asks, until the process ends, that this rank lives on elsewhere. A rank that
    /// recovers here would take a closed port for proof that it may go on without this one.
    fn stay_in_reach(&self, o: &Options) {
        let id = mix(self.id, [5]);
        let is_held = self.node.with(|engine| {
            engine.go_on_elsewhere(self.id);
            engine.is_open(id)
        });
        if !is_held && let Some(alone) = self.roster.select(&o.name, &[self.rank()]) {
            std::mem::forget(Self::open(&self.node, id, Kin::First, alone, o));
        }
    }
}
