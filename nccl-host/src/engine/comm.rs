//! One comm on this rank: its calls, its watchdog, its failure and its departure.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use rtrb::Consumer;

use super::{
    Circle, Context, Time,
    choice::Choices,
    gather::{Caller, Gather},
    lane::{Lane, LaneKey, Step},
    ledger::Ledger,
    recovery::Recovery,
};
use crate::{
    Call, Cause, Failure, Options,
    wire::{Body, Id},
};

/// How often news that nobody waits for is passed on.
const GOSSIP: Duration = Duration::from_millis(50);
/// Partners are pinged this often, for [`WATCH`] after a call, whose kernel may be waiting for them.
const PING: Duration = Duration::from_millis(200);
const WATCH: Duration = Duration::from_millis(600);
/// A rank may have left over a failure that is still on its way here.
const DESERTION_GRACE: Duration = Duration::from_millis(100);
/// How long an exiting process waits to learn that its calls were matched.
const EXIT_GRACE: Duration = Duration::from_millis(500);

pub(crate) type Callback = Box<dyn Fn(&Arc<Failure>) + Send + Sync>;

/// What other threads read with no lock.
#[derive(Default)]
pub(crate) struct Status {
    pub failure: OnceLock<Arc<Failure>>,
    pub confirmed: AtomicU64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Leaving {
    /// The comm was dropped, so its GPU work is done and its calls stand.
    Dropped,
    /// The process is exiting, so calls that are not matched by now never will be.
    Exiting(Time),
}

pub(super) struct Comm {
    pub circle: Circle,
    pub family: Id,
    pub options: Options,
    pub status: Arc<Status>,
    pub ledger: Ledger,
    pub choices: Choices,
    pub callbacks: Vec<Callback>,
    pub recovery: Option<Recovery>,
    pub leaving: Option<Leaving>,
    /// Some of its ranks have gone on in a new family.
    pub went_on: bool,
    /// The wait that timed out on this rank.
    pub timed_out_in: Option<String>,
    /// The key of the last all-gather.
    pub last_gather: u64,
    gathers: HashMap<u64, Gather>,
    gossiped: Time,
    pinged: Time,
    deserted: Option<Time>,
    /// Since when a partner has been waiting for this rank's next call.
    pub awaited: Option<Time>,
}

impl Comm {
    pub fn new(circle: Circle, family: Id, options: Options, ring: Consumer<Call>) -> Self {
        Self {
            ledger: Ledger::new(ring, &circle),
            circle,
            family,
            options,
            status: Arc::default(),
            choices: Choices::default(),
            callbacks: Vec::new(),
            recovery: None,
            leaving: None,
            went_on: false,
            timed_out_in: None,
            last_gather: 0,
            gathers: HashMap::new(),
            gossiped: Time::ZERO,
            pinged: Time::ZERO,
            deserted: None,
            awaited: None,
        }
    }

    pub fn failure(&self) -> Option<&Arc<Failure>> {
        self.status.failure.get()
    }

    pub fn blame_self(&self, cause: Cause) -> Failure {
        self.circle.roster.blame([self.circle.roster.rank], cause)
    }

    pub fn take_calls(&mut self, now: Time) -> Option<Failure> {
        if self.failure().is_some() {
            self.ledger.discard_calls();
            return None;
        }
        let cause = self.ledger.take_calls(now, &self.circle).err()?;
        Some(self.blame_self(cause))
    }

    pub fn hurry(&mut self, index: u64) {
        self.ledger
            .lanes
            .values_mut()
            .for_each(|lane| lane.hurry(index));
        self.awaited = None;
    }

    /// The job ranks of all partners.
    pub fn contacts(&self) -> impl Iterator<Item = usize> {
        self.ledger
            .partners()
            .map(|rank| self.circle.roster.members[rank])
    }

    pub fn start_gather(&mut self, cx: &mut Context, step: Step, mine: &[u8]) -> u64 {
        let (number, key) = self.ledger.exchange(step, cx.now, &self.circle);
        let rank = self.circle.roster.rank;
        let gather = self.gathers.entry(key).or_default();
        gather.caller = Some(Caller {
            step,
            number,
            since: cx.now,
        });
        gather.give(cx, &self.circle, key, rank, vec![(rank, mine.to_vec())]);
        self.last_gather = key;
        key
    }

    pub fn take_gather(&mut self, key: u64) -> Option<Vec<Vec<u8>>> {
        let result = self.gathers.get_mut(&key)?.result.take()?;
        self.gathers.remove(&key);
        Some(result)
    }

    /// Takes a message about calls from a member of this healthy comm.
    pub fn receive(&mut self, cx: &mut Context, rank: usize, body: Body) {
        let circle = &self.circle;
        match body {
            Body::Progress(flow, report) => {
                self.ledger
                    .lane(LaneKey::facing(flow, rank), circle)
                    .hear(rank, report);
            }
            Body::Show { flow, first, calls } => {
                self.ledger
                    .lane(LaneKey::facing(flow, rank), circle)
                    .see(rank, first, calls);
            }
            Body::GatherUp { key, parts } => {
                self.gathers
                    .entry(key)
                    .or_default()
                    .give(cx, circle, key, rank, parts);
            }
            Body::GatherDown { key, parts } => {
                if let Some(gather) = self.gathers.get_mut(&key) {
                    gather.finish(cx, circle, key, parts);
                }
            }
            Body::Propose(flow, value) => {
                (self.choices).propose(cx, circle, LaneKey::facing(flow, rank), value);
            }
            Body::Chosen(flow, value) => {
                (self.choices).adopt(cx, circle, LaneKey::facing(flow, rank), value);
            }
            _ => {}
        }
    }

    /// Moves a healthy comm on, and returns what fails it.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Failure> {
        if !self.ledger.is_backed_up()
            && let Some(failure) = self.take_calls(cx.now)
        {
            return Some(failure);
        }
        let complete = self
            .gathers
            .values()
            .filter(|gather| gather.result.is_some());
        for caller in complete.filter_map(|gather| gather.caller.as_ref()) {
            self.ledger
                .lane(LaneKey::Collectives, &self.circle)
                .settle(caller.number);
        }
        let gossip = cx.since(self.gossiped) >= GOSSIP;
        if gossip {
            self.gossiped = cx.now;
        }
        if let Some(failure) = self.ledger.advance(cx, &self.circle, gossip) {
            return Some(failure);
        }
        self.status
            .confirmed
            .store(self.ledger.confirmed(), Ordering::Release);

        let awaited = self.ledger.lanes.values().any(Lane::is_awaited);
        self.awaited = awaited.then(|| self.awaited.unwrap_or(cx.now));
        if self.is_active(cx) && cx.since(self.pinged) >= PING {
            self.pinged = cx.now;
            self.circle.ping(cx, self.ledger.partners());
        }
        self.desertion(cx)
    }

    pub fn is_active(&self, cx: &Context) -> bool {
        self.ledger
            .active
            .is_some_and(|time| cx.since(time) < WATCH)
    }

    fn desertion(&mut self, cx: &Context) -> Option<Failure> {
        let lanes = || self.ledger.lanes.values();
        let mut ranks: Vec<_> = lanes()
            .flat_map(|lane| lane.deserters(cx, &self.circle))
            .collect();
        if self.leaving.is_some() && lanes().any(Lane::is_behind) {
            ranks.push(self.circle.roster.rank);
        }
        self.deserted = (!ranks.is_empty()).then(|| self.deserted.unwrap_or(cx.now));
        (cx.since(self.deserted?) >= DESERTION_GRACE)
            .then(|| self.circle.roster.blame(ranks, Cause::Left))
    }

    /// The first call that is waiting for other ranks, and since when.
    pub fn waiting_call(&self) -> Option<(Step, Time)> {
        let unconfirmed = self
            .ledger
            .oldest()
            .map(|(entry, _)| (entry.step, entry.at));
        let open = self
            .gathers
            .values()
            .filter(|gather| gather.result.is_none());
        let gathering = open.filter_map(|gather| gather.caller.as_ref());
        gathering
            .map(|caller| (caller.step, caller.since))
            .chain(unconfirmed)
            .min_by_key(|w| w.1)
    }

    /// Whether a call is unmatched at the limit, or a partner has not stirred since a call.
    pub fn is_overdue(&self, cx: &Context) -> bool {
        let expired = |since| cx.since(since) >= self.options.timeout;
        let stopped = |rank| match (self.circle.asked(cx, rank), self.ledger.active) {
            (Some(asked), Some(active)) => asked <= active + WATCH && expired(asked),
            _ => false,
        };
        self.waiting_call().is_some_and(|(_, since)| expired(since))
            || self.ledger.partners().any(stopped)
    }

    /// The waiting call, or else the last one.
    pub fn operation(&self) -> Option<String> {
        let last = || self.ledger.recent.back().map(|entry| entry.step);
        self.waiting_call()
            .map(|(step, _)| step)
            .or_else(last)
            .map(|step| step.to_string())
    }

    /// Makes `failure` this comm's own, unless it has one.
    pub fn adopt(&mut self, cx: &mut Context, failure: &Failure) {
        if self.failure().is_some() {
            return;
        }
        // The calls in the ring belong in the error and the flight record.
        self.take_calls(cx.now);
        let failure = Arc::new(self.localise(failure));
        self.status.failure.get_or_init(|| failure.clone());
        self.awaited = None;
        let (rank, callbacks) = (self.circle.roster.rank, std::mem::take(&mut self.callbacks));
        cx.chores.push(Box::new({
            let failure = failure.clone();
            move || match failure.cause.fails_family() {
                true => tracing::error!(rank, "{failure}"),
                false => tracing::warn!(rank, "{failure}"),
            }
        }));
        for callback in callbacks {
            let failure = failure.clone();
            cx.chores.push(Box::new(move || callback(&failure)));
        }
    }

    /// The failure in this comm's own numbering, if its culprits are members, and with its call.
    fn localise(&self, failure: &Failure) -> Failure {
        if matches!(failure.cause, Cause::Disagreement { .. }) {
            return failure.clone();
        }
        let roster = &self.circle.roster;
        let ranks: Option<Vec<_>> = failure
            .culprits
            .iter()
            .map(|culprit| roster.rank_of(culprit.job_rank))
            .collect();
        let mut local = match ranks {
            Some(ranks) => roster.blame(ranks, failure.cause.clone()),
            None => failure.clone(),
        };
        let reported = || {
            failure
                .operation
                .clone()
                .filter(|_| self.waiting_call().is_none())
        };
        local.operation = self
            .timed_out_in
            .clone()
            .or_else(reported)
            .or_else(|| self.operation());
        local
    }

    /// Says this rank's last words if the others can do without it now.
    pub fn try_to_leave(&mut self, cx: &mut Context) -> bool {
        let Some(leaving) = self.leaving else {
            return false;
        };
        if self.failure().is_some() {
            return true;
        }
        let ready = match leaving {
            Leaving::Dropped => self.ledger.lanes.values().all(Lane::can_leave),
            Leaving::Exiting(since) => {
                self.ledger.oldest().is_none() || cx.since(since) >= EXIT_GRACE
            }
        };
        if ready {
            self.ledger.advance(cx, &self.circle, true);
        }
        if ready && leaving == Leaving::Dropped {
            self.ledger
                .lanes
                .values_mut()
                .for_each(|lane| lane.bequeath(cx, &self.circle));
        }
        ready
    }
}
