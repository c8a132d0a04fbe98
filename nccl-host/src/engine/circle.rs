//! What a comm and a family have in common: members, who of them has left, and the flood that
//! tells them all of a failure.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use super::{Context, Letter, Roster, Time};
use crate::{
    Failure,
    wire::{Body, Id, Message},
};

/// How long an unresponsive rank is waited for before a failure counts as known.
pub(crate) const FLOOD_LIMIT: Duration = Duration::from_millis(300);

pub(super) struct Alarm {
    pub failure: Failure,
    since: Time,
    /// Every rank within this many hops knows.
    radius: u32,
    /// The same for each neighbour that has been heard from.
    heard: HashMap<usize, u32>,
}

pub(super) struct Circle {
    pub id: Id,
    pub roster: Arc<Roster>,
    pub neighbours: Vec<usize>,
    /// Ranks that have said `Closed`, and whether each went on in a successor.
    pub closed: HashMap<usize, bool>,
    /// Ranks that have said `Braced`.
    pub braced: HashSet<usize>,
    pub alarm: Option<Alarm>,
}

impl Circle {
    pub fn new(id: Id, roster: Arc<Roster>) -> Self {
        Self {
            id,
            neighbours: roster.neighbours(),
            roster,
            closed: HashMap::new(),
            braced: HashSet::new(),
            alarm: None,
        }
    }

    pub fn send(&self, cx: &mut Context, ranks: impl IntoIterator<Item = usize>, body: Body) {
        let present = ranks
            .into_iter()
            .filter(|rank| !self.closed.contains_key(rank));
        cx.send(
            present.map(|rank| self.roster.members[rank]),
            Message::To(self.id, body),
        );
    }

    pub fn ping(&self, cx: &mut Context, ranks: impl IntoIterator<Item = usize>) {
        cx.ping(ranks.into_iter().map(|rank| self.roster.members[rank]));
    }

    /// Since when a rank that is still a member has left a ping unanswered.
    pub fn asked(&self, cx: &Context, rank: usize) -> Option<Time> {
        cx.asked(self.roster.members[rank])
            .filter(|_| !self.has_left(cx, rank))
    }

    pub fn has_left(&self, cx: &Context, rank: usize) -> bool {
        self.closed.contains_key(&rank) || cx.is_gone(self.roster.members[rank])
    }

    /// Passes the first failure on to the neighbours and to the job ranks in `also`.
    pub fn raise(&mut self, cx: &mut Context, failure: &Failure, mut also: Vec<usize>) {
        if self.alarm.is_some() {
            return;
        }
        also.extend(
            self.neighbours
                .iter()
                .map(|&rank| self.roster.members[rank]),
        );
        also.sort_unstable();
        also.dedup();
        cx.send(
            also,
            Message::To(self.id, Body::Failed(Box::new(failure.clone()))),
        );
        let failure = failure.clone();
        self.alarm = Some(Alarm {
            failure,
            since: cx.now,
            radius: 0,
            heard: HashMap::new(),
        });
    }

    pub fn hear_radius(&mut self, rank: usize, radius: u32) {
        if let Some(alarm) = &mut self.alarm {
            let heard = alarm.heard.entry(rank).or_default();
            *heard = radius.max(*heard);
        }
    }

    /// Widens the radius within which the failure is known.
    pub fn advance(&mut self, cx: &mut Context) {
        let Some(alarm) = &self.alarm else { return };
        let diameter = self.roster.diameter();
        let reachable = self.neighbours.iter().filter(|&&rank| {
            !self.has_left(cx, rank) && cx.loss(self.roster.members[rank]).is_none()
        });
        let reach = reachable.map(|rank| alarm.heard.get(rank).map_or(0, |r| r.saturating_add(1)));
        let radius = reach.fold(diameter, u32::min);
        if let Some(alarm) = self.alarm.as_mut().filter(|alarm| radius > alarm.radius) {
            alarm.radius = radius;
            if diameter > 1 {
                self.send(cx, self.neighbours.iter().copied(), Body::Knows { radius });
            }
        }
    }

    pub fn failure_is_known(&self, cx: &Context) -> bool {
        self.alarm.as_ref().is_some_and(|alarm| {
            alarm.radius >= self.roster.diameter() || cx.since(alarm.since) >= FLOOD_LIMIT
        })
    }

    /// Tells the members that this rank has talked to. The rest find out when they first write.
    pub fn tell_acquaintances(&self, cx: &mut Context, message: Message) {
        cx.outbox.push(Letter {
            to: self.roster.members.clone(),
            message,
            dial: false,
        });
    }
}
