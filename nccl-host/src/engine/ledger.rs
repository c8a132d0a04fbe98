//! All the calls of one comm: taken from the recorder, sorted into lanes and confirmed.

use std::collections::{BTreeMap, VecDeque};

use rtrb::Consumer;

use super::{
    Circle, Context, Time,
    lane::{Entry, Lane, LaneKey, Mismatch, Step},
};
use crate::{Call, CallKind, Cause, Failure, RankCall};

/// How many calls the flight record keeps.
const RECENT: usize = 512;
/// With this many calls unconfirmed, the recorder waits for the peers.
const BACKLOG: usize = 1 << 18;

pub(super) struct Ledger {
    ring: Consumer<Call>,
    /// How many calls have been taken from the ring.
    taken: u64,
    /// How many of them were collectives.
    epoch: u64,
    last_collective: Option<Call>,
    pub lanes: BTreeMap<LaneKey, Lane>,
    pub recent: VecDeque<Entry>,
    /// When a GPU call was last made or confirmed.
    pub active: Option<Time>,
}

impl Ledger {
    pub fn new(ring: Consumer<Call>, circle: &Circle) -> Self {
        let lanes = [(
            LaneKey::Collectives,
            Lane::new(LaneKey::Collectives, circle),
        )]
        .into();
        let recent = VecDeque::with_capacity(RECENT);
        Self {
            ring,
            taken: 0,
            epoch: 0,
            last_collective: None,
            lanes,
            recent,
            active: None,
        }
    }

    pub fn lane(&mut self, key: LaneKey, circle: &Circle) -> &mut Lane {
        self.lanes
            .entry(key)
            .or_insert_with(|| Lane::new(key, circle))
    }

    pub fn is_backed_up(&self) -> bool {
        self.lanes.values().map(Lane::backlog).sum::<usize>() >= BACKLOG
    }

    /// Empties the ring. Calls are timed here, so that the recorder needs no clock.
    pub fn take_calls(&mut self, now: Time, circle: &Circle) -> Result<(), Cause> {
        let size = circle.roster.size();
        for _ in 0..self.ring.slots() {
            let Ok(call) = self.ring.pop() else { break };
            if call.kind == CallKind::Matched {
                self.lanes
                    .values_mut()
                    .for_each(|lane| lane.forget_below(call.count));
                continue;
            }
            let entry = self.remember(Step::Gpu(call), now);
            self.taken += 1;
            self.active = Some(now);
            if call.kind.is_collective() {
                self.epoch += 1;
                self.last_collective = Some(call);
            }
            let peer = call.peer as usize;
            let key = match call.kind {
                // Its peers have no channel, so there is nobody to compare with.
                _ if circle.roster.is_borrowed => continue,
                CallKind::Send | CallKind::Recv if peer >= size => {
                    return Err(Cause::Library(format!(
                        "{call} is outside the {size} ranks"
                    )));
                }
                CallKind::Send => LaneKey::To(peer),
                CallKind::Recv => LaneKey::From(peer),
                kind if kind.is_collective() && size > 1 => LaneKey::Collectives,
                _ => continue,
            };
            self.lane(key, circle).push(entry);
        }
        Ok(())
    }

    pub fn discard_calls(&mut self) {
        while self.ring.pop().is_ok() {}
    }

    fn remember(&mut self, step: Step, at: Time) -> Entry {
        let entry = Entry {
            step,
            at,
            index: self.taken,
            epoch: self.epoch,
        };
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
        entry
    }

    /// Enters an all-gather among the collectives; returns its number and the digest up to it.
    pub fn exchange(&mut self, step: Step, now: Time, circle: &Circle) -> (u64, u64) {
        let entry = self.remember(step, now);
        let lane = self.lane(LaneKey::Collectives, circle);
        lane.push(entry);
        (lane.made, lane.digest)
    }

    /// Compares, confirms and reports: everything new if `gossip`, else what someone waits for.
    pub fn advance(&mut self, cx: &mut Context, circle: &Circle, gossip: bool) -> Option<Failure> {
        for lane in self.lanes.values_mut() {
            if let Some(mismatch) = lane.compare(cx, circle, self.epoch) {
                return Some(self.disagreement(mismatch, circle));
            }
            if lane.trim() {
                self.active = Some(cx.now);
            }
            lane.report(cx, circle, self.epoch, gossip);
        }
        None
    }

    fn disagreement(&self, Mismatch { rank, theirs, mine }: Mismatch, circle: &Circle) -> Failure {
        let placed = |text: String, epoch| match epoch {
            0 => format!("{text} before the first collective"),
            _ => format!("{text} after collective {epoch}"),
        };
        let (mine, theirs) = match (mine, self.last_collective) {
            (Some(mine), _) if mine.epoch != theirs.epoch => (
                placed(mine.step.to_string(), mine.epoch),
                placed(theirs.text, theirs.epoch),
            ),
            (Some(mine), _) => (mine.step.to_string(), theirs.text),
            (None, call) => (
                call.map(|call| call.to_string()).unwrap_or_default(),
                theirs.text,
            ),
        };
        let me = circle.roster.rank;
        let mut calls = [
            RankCall {
                rank: me,
                call: mine,
            },
            RankCall { rank, call: theirs },
        ];
        calls.sort_by_key(|call| call.rank);
        let [first, second] = calls.map(Box::new);
        circle
            .roster
            .blame([me, rank], Cause::Disagreement { first, second })
    }

    /// The first call that is not confirmed, and its lane.
    pub fn oldest(&self) -> Option<(&Entry, &Lane)> {
        let fronts = self
            .lanes
            .values()
            .filter_map(|lane| Some((lane.oldest()?, lane)));
        fronts.min_by_key(|(entry, _)| entry.index)
    }

    /// How many of the recorder's calls are confirmed, with no gap.
    pub fn confirmed(&self) -> u64 {
        self.oldest().map_or(self.taken, |(entry, _)| entry.index)
    }

    /// Every rank that shares a lane with this one, some more than once.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.lanes.values().flat_map(Lane::partners)
    }
}
