//! What this rank's own threads ask of the engine. A comm that is closed ignores them all.

use std::{sync::Arc, time::Duration};

use rtrb::Consumer;

use super::{
    Callback, Circle, Comm, Engine, Family, LaneKey, Roster, Status, Step,
    comm::Leaving,
    recovery::{Attempt, Recovery},
};
use crate::{
    Call, Cause, Error, Options,
    digest::mix,
    wire::{Body, Id},
};

/// How a new comm is related to an old one.
#[derive(Clone, Copy)]
pub(crate) enum Kin {
    First,
    /// In the same family as this comm.
    Child(Id),
    /// The root of a new family that takes over from this comm.
    Successor(Id),
}

pub(crate) struct Plan {
    pub id: Id,
    pub kin: Kin,
    pub roster: Arc<Roster>,
    pub options: Options,
}

impl Engine {
    pub fn is_open(&self, id: Id) -> bool {
        self.comms.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.comms.is_empty()
    }

    pub fn open(&mut self, plan: Plan, ring: Consumer<Call>) -> Arc<Status> {
        let Plan {
            id,
            kin,
            roster,
            options,
        } = plan;
        let family = match kin {
            Kin::Child(parent) if self.is_open(parent) => self.comms[&parent].family,
            _ => mix(id, [0]),
        };
        let rivals = match kin {
            Kin::Successor(old) => self.succeed(old),
            _ => Vec::new(),
        };
        let found = || Family {
            circle: Circle::new(family, roster.clone()),
            inquiry: None,
            rivals,
        };
        let alarm = &self
            .families
            .entry(family)
            .or_insert_with(found)
            .circle
            .alarm;

        let mut comm = Comm::new(Circle::new(id, roster.clone()), family, options, ring);
        if let Some(alarm) = alarm {
            comm.adopt(&mut self.cx, &alarm.failure);
        }
        // Only an open connection tells of a death at once, or holds news for a stopped rank.
        comm.circle
            .ping(&mut self.cx, comm.circle.neighbours.iter().copied());
        let status = comm.status.clone();
        self.comms.insert(id, comm);

        for (to, job_rank, body) in std::mem::take(&mut self.early) {
            self.deliver(to, job_rank, body);
        }
        let losses = self
            .cx
            .peers
            .iter()
            .filter_map(|(rank, peer)| Some((*rank, peer.loss?)));
        for (job_rank, loss) in losses.collect::<Vec<_>>() {
            self.mourn(family, job_rank, loss);
        }
        status
    }

    /// Notes that comm `id` has a successor, and returns the groups that were left behind.
    fn succeed(&mut self, id: Id) -> Vec<Vec<usize>> {
        let Some(comm) = self.comms.get_mut(&id) else {
            return Vec::new();
        };
        comm.went_on = true;
        let roster = &comm.circle.roster;
        let mut rivals = self.families[&comm.family].rivals.clone();
        if let Some(ballot) = comm.recovery.as_ref().and_then(|it| it.decided.as_ref()) {
            rivals.push(
                ballot
                    .rivals(roster.size())
                    .map(|rank| roster.members[rank])
                    .collect(),
            );
        }
        rivals.retain(|group| group.iter().any(|&job_rank| !self.cx.is_gone(job_rank)));
        rivals
    }

    /// Whether every neighbour has answered since the comm was opened.
    pub fn is_connected(&self, id: Id) -> bool {
        self.comms.get(&id).is_none_or(|Comm { circle, .. }| {
            circle
                .neighbours
                .iter()
                .all(|&rank| circle.asked(&self.cx, rank).is_none())
        })
    }

    /// Empties the recorder's ring, and returns the comm if it is still healthy.
    pub(super) fn catch_up(&mut self, id: Id) -> Option<&mut Comm> {
        if let Some(failure) = self.comms.get_mut(&id)?.take_calls(self.cx.now) {
            self.raise(id, &failure);
        }
        self.comms
            .get_mut(&id)
            .filter(|comm| comm.failure().is_none())
    }

    /// Asks to have the recorder's first `count` calls confirmed without delay.
    pub fn hurry(&mut self, id: Id, count: u64) {
        if let Some(comm) = self.catch_up(id) {
            comm.hurry(count);
        }
    }

    pub fn propose(&mut self, id: Id, lane: LaneKey, value: u64) {
        if let Some(comm) = self.comms.get_mut(&id) {
            (comm.choices).propose(&mut self.cx, &comm.circle, lane, value);
        }
    }

    pub fn chosen(&self, id: Id, lane: LaneKey) -> Option<u64> {
        self.comms.get(&id)?.choices.of(lane)
    }

    /// Empties the ring unless too many calls are unconfirmed, and says whether it did.
    pub fn make_room(&mut self, id: Id) -> bool {
        let blocked = |comm: &Comm| comm.failure().is_none() && comm.ledger.is_backed_up();
        if self.comms.get(&id).is_some_and(blocked) {
            return false;
        }
        self.catch_up(id);
        true
    }

    pub fn start_gather(&mut self, id: Id, step: Step, mine: &[u8]) -> Option<u64> {
        self.catch_up(id)?;
        Some(
            self.comms
                .get_mut(&id)?
                .start_gather(&mut self.cx, step, mine),
        )
    }

    pub fn take_gather(&mut self, id: Id, key: u64) -> Option<Vec<Vec<u8>>> {
        self.comms.get_mut(&id)?.take_gather(key)
    }

    pub fn last_gather(&self, id: Id) -> u64 {
        self.comms.get(&id).map_or(0, |comm| comm.last_gather)
    }

    pub fn fail(&mut self, id: Id, cause: Cause) {
        if let Some(comm) = self.catch_up(id) {
            let mut failure = comm.blame_self(cause);
            failure.operation = comm.operation();
            self.raise(id, &failure);
        }
    }

    pub fn fail_all(&mut self, cause: &Cause) {
        for id in self.comms.keys().copied().collect::<Vec<_>>() {
            self.fail(id, cause.clone());
        }
    }

    pub fn on_failure(&mut self, id: Id, callback: Callback) {
        match self
            .comms
            .get_mut(&id)
            .map(|comm| (comm.failure().cloned(), comm))
        {
            Some((None, comm)) => comm.callbacks.push(callback),
            Some((Some(failure), _)) => self.cx.chores.push(Box::new(move || callback(&failure))),
            None => self.cx.chores.push(Box::new(|| drop(callback))),
        }
    }

    pub fn time_out(&mut self, id: Id, what: &str) {
        if let Some(comm) = self.catch_up(id) {
            let call = comm.operation().map(|call| format!(" for {call}"));
            comm.timed_out_in
                .get_or_insert(format!("{what}{}", call.unwrap_or_default()));
        }
    }

    /// Whether every responsive rank knows that the comm has failed, or it has not.
    pub fn failure_is_known(&self, id: Id) -> bool {
        self.comms.get(&id).is_none_or(|comm| {
            comm.failure().is_none()
                || comm.circle.failure_is_known(&self.cx)
                || self.families[&comm.family]
                    .circle
                    .failure_is_known(&self.cx)
        })
    }

    pub fn brace(&mut self, id: Id, ranks: &[usize]) {
        if let Some(comm) = self.comms.get(&id) {
            comm.circle
                .send(&mut self.cx, ranks.iter().copied(), Body::Braced);
        }
    }

    /// Whether each of `ranks` has braced itself or is out of reach.
    pub fn are_braced(&self, id: Id, ranks: &[usize]) -> bool {
        let Some(Comm { circle, .. }) = self.comms.get(&id) else {
            return true;
        };
        ranks.iter().all(|rank| {
            let peer = self.cx.peers.get(&circle.roster.members[*rank]);
            circle.braced.contains(rank)
                || circle.has_left(&self.cx, *rank)
                || peer.is_some_and(|peer| peer.loss.is_some())
        })
    }

    pub fn start_recovery(&mut self, id: Id, limit: Duration) -> Result<(), Error> {
        self.fail(id, Cause::Revoked);
        let comm = self.comms.get_mut(&id).ok_or(Error::Excluded)?;
        let (roster, family) = (&comm.circle.roster, &self.families[&comm.family]);
        let failure = family.circle.alarm.as_ref().map(|alarm| &alarm.failure);
        let alive = |group: &Vec<usize>| group.iter().filter(|&&it| !self.cx.is_gone(it)).count();
        let attempt = Attempt {
            since: self.cx.now,
            limit,
            named: failure
                .map(|failure| roster.stalled_by(failure))
                .unwrap_or_default(),
            // The rivals of a whole family say nothing of a majority within a part of it.
            rivals: match roster.size() == family.circle.roster.size() {
                true => family.rivals.iter().map(alive).max().unwrap_or(0),
                false => 0,
            },
        };
        match &mut comm
            .recovery
            .get_or_insert_with(|| Recovery::new(roster.size()))
            .attempt
        {
            Some(_) => return Err(Error::AlreadyRecovered),
            unset => *unset = Some(attempt),
        }
        Ok(())
    }

    /// The ranks that go on, once that is settled for this rank.
    pub fn recovery_outcome(&self, id: Id) -> Option<Result<Vec<usize>, Error>> {
        let Some(comm) = self.comms.get(&id) else {
            return Some(Err(Error::Excluded));
        };
        let outcome = comm.recovery.as_ref()?.outcome.clone()?;
        Some(outcome.map(|ballot| ballot.survivors(comm.circle.roster.size())))
    }

    /// The comm closes as soon as the others can do without it.
    pub fn leave(&mut self, id: Id) {
        self.start_leaving(id, Leaving::Dropped);
    }

    /// The process is exiting with comms that were not dropped.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn exit(&mut self) {
        for id in self.comms.keys().copied().collect::<Vec<_>>() {
            self.start_leaving(id, Leaving::Exiting(self.cx.now));
        }
    }

    fn start_leaving(&mut self, id: Id, leaving: Leaving) {
        self.hurry(id, u64::MAX);
        if let Some(comm) = self.comms.get_mut(&id) {
            comm.leaving.get_or_insert(leaving);
        }
    }
}
