//! The protocol between ranks, with no sockets, threads or clocks: events and calls go in, letters
//! and chores come out.

mod absent;
mod calls;
mod choice;
mod circle;
mod comm;
mod context;
mod dump;
mod gather;
mod handover;
mod inquiry;
mod lane;
mod ledger;
mod rank_set;
mod recovery;
mod roster;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

pub(crate) use calls::{Kin, Plan};
use circle::Circle;
pub(crate) use circle::FLOOD_LIMIT;
use comm::Comm;
pub(crate) use comm::{Callback, Status};
use context::Time;
pub(crate) use context::{Chore, Context, Letter};
use inquiry::Inquiry;
pub use lane::LaneKey;
pub(crate) use lane::Step;
pub(crate) use rank_set::RankSet;
use recovery::Recovery;
pub(crate) use roster::Roster;

use crate::{
    Cause, Failure,
    net::{Event, Loss},
    wire::{Body, Id, Message},
};

/// The longest that the engine goes without [`Engine::advance`].
const IDLE: Duration = Duration::from_millis(100);
const BUSY: Duration = Duration::from_millis(10);

/// A root comm and all that are split from it.
struct Family {
    circle: Circle,
    inquiry: Option<Inquiry>,
    /// The job ranks that each earlier recovery left behind.
    rivals: Vec<Vec<usize>>,
}

#[derive(Default)]
pub(crate) struct Engine {
    pub cx: Context,
    comms: BTreeMap<Id, Comm>,
    families: BTreeMap<Id, Family>,
    /// What to tell a rank that writes to a comm or family that is closed here.
    tombstones: VecDeque<(Id, Vec<Message>)>,
    early: VecDeque<(Id, usize, Body)>,
}

fn members_of(comms: &BTreeMap<Id, Comm>, family: Id) -> Vec<&Comm> {
    comms
        .values()
        .filter(|comm| comm.family == family)
        .collect()
}

impl Engine {
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Connected(job_rank) => {
                self.cx.peers.entry(job_rank).or_default().loss = None;
                let recoveries = self
                    .comms
                    .values_mut()
                    .filter_map(|comm| comm.recovery.as_mut());
                recoveries.for_each(Recovery::repeat);
            }
            Event::Received(job_rank, message) => {
                self.cx.peers.entry(job_rank).or_default().asked = None;
                match message {
                    Message::To(id, body) => self.deliver(id, job_rank, body),
                    Message::Ping => self.cx.send([job_rank], Message::Pong),
                    Message::Pong | Message::Bye => {}
                }
            }
            Event::Lost(job_rank, loss) => {
                let peer = self.cx.peers.entry(job_rank).or_default();
                peer.asked = None;
                peer.gone |= loss == Loss::Gone;
                peer.loss.get_or_insert(loss);
                for family in self.families.keys().copied().collect::<Vec<_>>() {
                    self.mourn(family, job_rank, loss);
                }
            }
        }
    }

    /// Fails a family that has lost a member.
    fn mourn(&mut self, family: Id, job_rank: usize, loss: Loss) {
        let cause = match loss {
            Loss::Broken => Cause::Died,
            Loss::Silent => Cause::Silent,
            // It may have finished. That is an error only for a call that needs it.
            Loss::Gone => return,
        };
        let circle = &self.families[&family].circle;
        if let Some(rank) = circle.roster.rank_of(job_rank)
            && !circle.closed.contains_key(&rank)
        {
            self.fail_family(family, &circle.roster.blame([rank], cause));
        }
    }

    fn deliver(&mut self, id: Id, job_rank: usize, body: Body) {
        let circle = match (self.comms.get_mut(&id), self.families.get_mut(&id)) {
            (Some(comm), _) => &mut comm.circle,
            (_, Some(family)) => &mut family.circle,
            _ => return self.deliver_to_absent(id, job_rank, body),
        };
        let Some(rank) = circle.roster.rank_of(job_rank) else {
            return;
        };
        match body {
            Body::Closed { went_on } => drop(circle.closed.insert(rank, went_on)),
            Body::Braced => drop(circle.braced.insert(rank)),
            Body::Knows { radius } => circle.hear_radius(rank, radius),
            Body::Failed(failure) => {
                self.fail_family(id, &failure);
                self.fail_comm(id, &failure);
                let comm = self.comms.get_mut(&id).map(|comm| &mut comm.circle);
                let family = self.families.get_mut(&id).map(|family| &mut family.circle);
                comm.into_iter()
                    .chain(family)
                    .for_each(|circle| circle.hear_radius(rank, 0));
            }
            Body::Inquire {
                limit,
                operation,
                blamed,
            } => {
                self.inquire(id, limit, operation, blamed.then_some(rank));
            }
            Body::Answer { waiting } => {
                if let Some(inquiry) = self.families.get_mut(&id).and_then(|f| f.inquiry.as_mut()) {
                    inquiry.hear_answer(rank, waiting);
                }
            }
            body => self.deliver_to_comm(id, rank, body),
        }
    }

    fn deliver_to_comm(&mut self, id: Id, rank: usize, body: Body) {
        let Some(comm) = self.comms.get_mut(&id) else {
            return;
        };
        let (cx, circle) = (&mut self.cx, &comm.circle);
        let start = || Recovery::new(circle.roster.size());
        match body {
            Body::Ballot(ballot) => {
                comm.recovery
                    .get_or_insert_with(start)
                    .hear_ballot(cx, circle, rank, &ballot);
            }
            Body::Decided(ballot) => {
                comm.recovery
                    .get_or_insert_with(start)
                    .hear_decision(cx, circle, rank, *ballot);
            }
            body if comm.failure().is_none() => comm.receive(cx, rank, body),
            // The flood misses a rank whose neighbours have all left.
            _ => {
                for notice in notices(circle, &self.families[&comm.family].circle) {
                    cx.send([circle.roster.members[rank]], notice);
                }
            }
        }
    }

    /// Fails the comm `id` or its whole family, as the cause demands.
    fn raise(&mut self, id: Id, failure: &Failure) {
        match self.comms.get(&id) {
            Some(comm) if failure.cause.fails_family() => self.fail_family(comm.family, failure),
            _ => self.fail_comm(id, failure),
        }
    }

    fn fail_comm(&mut self, id: Id, failure: &Failure) {
        let Some(comm) = self.comms.get_mut(&id) else {
            return;
        };
        let contacts = comm.contacts().collect();
        comm.circle.raise(&mut self.cx, failure, contacts);
        if comm.failure().is_none() {
            comm.adopt(&mut self.cx, failure);
            let family = comm.family;
            self.dump(family, Some(id));
        }
    }

    fn fail_family(&mut self, id: Id, failure: &Failure) {
        let healthy = |family: &&mut Family| family.circle.alarm.is_none();
        let Some(family) = self.families.get_mut(&id).filter(healthy) else {
            return;
        };
        let contacts = members_of(&self.comms, id)
            .into_iter()
            .flat_map(Comm::contacts)
            .collect();
        family.circle.raise(&mut self.cx, failure, contacts);
        family.inquiry = None;
        for comm in self.comms.values_mut().filter(|comm| comm.family == id) {
            comm.adopt(&mut self.cx, failure);
        }
        self.dump(id, None);
    }

    /// Joins an inquiry, in which `accuser` may be waiting for this rank.
    fn inquire(&mut self, id: Id, limit: Duration, operation: String, accuser: Option<usize>) {
        if accuser.is_some() {
            // Whether this rank is waiting too may depend on calls that are still in a ring.
            for comm in self.comms.keys().copied().collect::<Vec<_>>() {
                self.catch_up(comm);
            }
        }
        let Some(Family {
            circle, inquiry, ..
        }) = self.families.get_mut(&id)
        else {
            return;
        };
        if circle.alarm.is_some() {
            return;
        }
        let (cx, mut comms) = (&mut self.cx, members_of(&self.comms, id));
        comms.retain(|comm| comm.failure().is_none());
        let inquiry =
            inquiry.get_or_insert_with(|| Inquiry::open(cx, circle, &comms, limit, operation));
        if let Some(accuser) = accuser {
            let waiting = inquiry.pass_blame(cx, circle, &comms);
            circle.send(cx, [accuser], Body::Answer { waiting });
        }
    }

    /// Starts an inquiry into a wait of comm `id`. It always ends in the family's failure.
    fn open_inquiry(&mut self, id: Id) {
        let comm = &self.comms[&id];
        let (family, limit) = (comm.family, comm.options.timeout);
        let operation = comm.timed_out_in.clone().or_else(|| comm.operation());
        self.inquire(family, limit, operation.unwrap_or_default(), None);
        if let Some(Family {
            circle,
            inquiry: Some(inquiry),
            ..
        }) = self.families.get_mut(&family)
        {
            inquiry.is_origin = true;
            // With its own calls matched, its kernel may be queued behind a relative's.
            if !inquiry.pass_blame(&mut self.cx, circle, &[&self.comms[&id]]) {
                let mut comms = members_of(&self.comms, family);
                comms.retain(|comm| comm.failure().is_none());
                inquiry.pass_blame(&mut self.cx, circle, &comms);
            }
        }
    }

    /// Does all that is due.
    pub fn advance(&mut self) {
        let mut next = self.comms.keys().next().copied();
        while let Some(id) = next {
            self.advance_comm(id);
            let later = (std::ops::Bound::Excluded(id), std::ops::Bound::Unbounded);
            next = self.comms.range(later).next().map(|(id, _)| *id);
        }
        let mut verdicts = Vec::new();
        for (
            id,
            Family {
                circle, inquiry, ..
            },
        ) in &mut self.families
        {
            let verdict = inquiry
                .as_ref()
                .and_then(|open| open.verdict(&self.cx, circle));
            verdicts.extend(verdict.map(|failure| (*id, failure)));
            inquiry.take_if(|open| open.is_stale(&self.cx));
        }
        for (id, failure) in verdicts {
            self.fail_family(id, &failure);
        }
        self.families
            .values_mut()
            .for_each(|family| family.circle.advance(&mut self.cx));
    }

    fn advance_comm(&mut self, id: Id) {
        let Some(comm) = self.comms.get_mut(&id) else {
            return;
        };
        if comm.failure().is_none() {
            match comm.advance(&mut self.cx) {
                Some(failure) => self.raise(id, &failure),
                None if comm.timed_out_in.is_some() || comm.is_overdue(&self.cx) => {
                    self.open_inquiry(id);
                }
                None => {}
            }
        }
        let Some(comm) = self.comms.get_mut(&id) else {
            return;
        };
        comm.circle.advance(&mut self.cx);
        if let Some(recovery) = &mut comm.recovery {
            recovery.advance(&mut self.cx, &comm.circle);
        }
        if comm.try_to_leave(&mut self.cx) {
            self.close(id);
        }
    }

    /// How soon [`advance`](Self::advance) should run again if nothing arrives.
    pub fn patience(&self) -> Duration {
        let of_comm = |comm: &Comm| {
            let recovering = comm
                .recovery
                .as_ref()
                .is_some_and(|it| it.decided.is_none());
            // The recorder wakes nobody, so its ring is polled while a peer waits for a call.
            match comm.awaited.map(|since| self.cx.since(since).as_millis()) {
                Some(0..2) => Duration::from_micros(50),
                Some(2..100) => Duration::from_millis(1),
                Some(_) => BUSY,
                None if recovering || comm.leaving.is_some() || comm.is_active(&self.cx) => BUSY,
                None => IDLE,
            }
        };
        let inquiring = self
            .families
            .values()
            .any(|family| family.inquiry.is_some());
        self.comms
            .values()
            .map(of_comm)
            .fold(if inquiring { BUSY } else { IDLE }, Duration::min)
    }
}

/// The messages that told of a comm's and its family's failures.
fn notices(comm: &Circle, family: &Circle) -> Vec<Message> {
    let notice = |circle: &Circle| {
        let failure = Box::new(circle.alarm.as_ref()?.failure.clone());
        Some(Message::To(circle.id, Body::Failed(failure)))
    };
    [comm, family].into_iter().filter_map(notice).collect()
}
