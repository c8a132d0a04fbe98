//! One sequence of calls that must match on other ranks: a comm's collectives, or its sends to or
//! receives from one peer.
//!
//! Each call extends a running digest. Partners tell each other a count and the digest at that
//! count, and whichever is ahead compares. In a tree a rank also vouches for the ranks behind it.

use std::{collections::VecDeque, fmt, panic::Location};

use super::{Circle, Context, Time};
use crate::{
    Call,
    digest::mix,
    wire::{Body, Flow, Report, ShownCall},
};

/// The most calls in one `Show`.
const SHOWN: usize = 1024;

/// A sequence of calls that all its ranks make in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LaneKey {
    /// The comm's collectives.
    Collectives,
    /// The sends to this rank.
    To(usize),
    /// The receives from this rank.
    From(usize),
}

impl LaneKey {
    /// The lane that answers to rank `sender`'s `flow`.
    pub(super) fn facing(flow: Flow, sender: usize) -> Self {
        match flow {
            Flow::Collectives => Self::Collectives,
            Flow::Sends => Self::From(sender),
            Flow::Receives => Self::To(sender),
        }
    }

    pub(super) fn flow(self) -> Flow {
        match self {
            Self::Collectives => Flow::Collectives,
            Self::To(_) => Flow::Sends,
            Self::From(_) => Flow::Receives,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Step {
    Gpu(Call),
    /// An all-gather on the host channel.
    Exchange {
        what: &'static str,
        site: &'static Location<'static>,
    },
}

impl Step {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Gpu(call) => call.kind.name(),
            Self::Exchange { what, .. } => what,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(call) => call.fmt(f),
            Self::Exchange { what, site } => write!(f, "{what} at {site}"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub step: Step,
    pub at: Time,
    /// How many calls the recorder had taken before this one.
    pub index: u64,
    /// How many GPU collectives came before it.
    pub epoch: u64,
}

#[derive(Default)]
struct Partner {
    rank: usize,
    /// This many calls are known to be the same on both.
    matched: u64,
    heard: Report,
    told: Report,
    /// Its calls, with their numbers, that this rank has yet to compare.
    shown: VecDeque<(u64, ShownCall)>,
    /// This rank has shown it calls up to this number.
    shown_to: u64,
    owed_report: bool,
}

impl Partner {
    /// How far this partner and everyone behind it match this rank.
    fn level(&self, settled: u64) -> u64 {
        self.matched.min(self.heard.through).max(settled)
    }

    /// How far `report` lets the partner confirm.
    fn served_by(&self, report: &Report) -> u64 {
        let comparable = if report.made <= self.heard.made {
            report.made
        } else {
            0
        };
        report.agreed.max(comparable).min(report.through)
    }
}

/// A partner's call that can never match.
pub(super) struct Mismatch {
    pub rank: usize,
    pub theirs: ShownCall,
    /// `None` if this rank went on to a collective without making its call.
    pub mine: Option<Entry>,
}

pub(super) struct Lane {
    key: LaneKey,
    /// Whether partners are neighbours in a tree, and not all the ranks concerned.
    relays: bool,
    partners: Vec<Partner>,
    pub made: u64,
    pub digest: u64,
    /// The calls that are not confirmed yet, each with the digest that ends in it.
    history: VecDeque<(Entry, u64)>,
    /// Calls known to match everywhere from a receipt, or from an all-gather that followed them.
    settled: u64,
    want: u64,
}

impl Lane {
    pub fn new(key: LaneKey, circle: &Circle) -> Self {
        let (ranks, relays) = match key {
            LaneKey::Collectives => (circle.roster.partners(), !circle.roster.is_small()),
            LaneKey::To(peer) | LaneKey::From(peer) => (vec![peer], false),
        };
        let partners = ranks.into_iter().map(|rank| Partner {
            rank,
            ..Default::default()
        });
        let (partners, history) = (partners.collect(), VecDeque::new());
        Self {
            key,
            relays,
            partners,
            made: 0,
            digest: 0,
            history,
            settled: 0,
            want: 0,
        }
    }

    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.partners.iter().map(|partner| partner.rank)
    }

    pub fn push(&mut self, entry: Entry) {
        let fingerprint = match entry.step {
            Step::Gpu(call) => call.fingerprint(entry.epoch),
            Step::Exchange { what, .. } => mix(u64::MAX, what.bytes().map(u64::from)),
        };
        self.made += 1;
        self.digest = mix(self.digest, [fingerprint]);
        self.history.push_back((entry, self.digest));
    }

    pub fn backlog(&self) -> usize {
        self.history.len()
    }

    fn confirmed(&self) -> u64 {
        self.made - self.history.len() as u64
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.history.front().map(|(entry, _)| entry)
    }

    /// The partners that hold up the oldest call.
    pub fn blockers(&self) -> impl Iterator<Item = usize> {
        let blocks = |partner: &&Partner| partner.level(self.settled) <= self.confirmed();
        self.partners
            .iter()
            .filter(blocks)
            .map(|partner| partner.rank)
    }

    /// How many of its calls lie below the recorder's `index`.
    fn count_below(&self, index: u64) -> u64 {
        let below = self
            .history
            .partition_point(|(entry, _)| entry.index < index);
        self.confirmed() + below as u64
    }

    /// Asks to have the calls below the recorder's `index` confirmed without delay.
    pub fn hurry(&mut self, index: u64) {
        self.want = self.want.max(self.count_below(index));
    }

    /// Takes the calls below the recorder's `index` as confirmed.
    pub fn forget_below(&mut self, index: u64) {
        self.settle(self.count_below(index));
        self.trim();
    }

    pub fn settle(&mut self, count: u64) {
        self.settled = self.settled.max(count);
    }

    /// Whether a partner is waiting for a call that this rank has yet to make.
    pub fn is_awaited(&self) -> bool {
        self.partners
            .iter()
            .any(|partner| partner.heard.want > self.made)
    }

    /// Whether any rank has made a call that this one has not.
    pub fn is_behind(&self) -> bool {
        self.partners
            .iter()
            .any(|partner| partner.heard.highest > self.made)
    }

    fn partner(&mut self, rank: usize) -> Option<&mut Partner> {
        self.partners
            .iter_mut()
            .find(|partner| partner.rank == rank)
    }

    pub fn hear(&mut self, rank: usize, report: Report) {
        let made = self.made;
        if let Some(partner) = self.partner(rank) {
            partner.matched = partner.matched.max(report.agreed.min(made));
            partner.heard = report;
        }
    }

    pub fn see(&mut self, rank: usize, first: u64, calls: Vec<ShownCall>) {
        if let Some(partner) = self.partner(rank) {
            partner.shown = (first..=u64::MAX).zip(calls).collect();
            partner.owed_report = true;
        }
    }

    /// Compares all that can be compared. `epoch` is this rank's number of GPU collectives.
    pub fn compare(&mut self, cx: &mut Context, circle: &Circle, epoch: u64) -> Option<Mismatch> {
        let confirmed = self.confirmed();
        for index in 0..self.partners.len() {
            let own = |number: u64| {
                self.history
                    .get(number.checked_sub(confirmed + 1)? as usize)
            };
            let partner = &mut self.partners[index];
            let rank = partner.rank;
            let pairwise = self.key != LaneKey::Collectives;
            partner.matched = partner.matched.max(self.settled);

            while let Some((number, theirs)) = partner.shown.front() {
                match own(*number) {
                    _ if *number <= partner.matched => {}
                    Some((_, digest)) if *digest == theirs.digest => partner.matched = *number,
                    None if !pairwise || theirs.epoch >= epoch => break,
                    mine => {
                        let mine = mine.map(|(entry, _)| *entry);
                        return Some(Mismatch {
                            rank,
                            theirs: theirs.clone(),
                            mine,
                        });
                    }
                }
                partner.shown.pop_front();
            }

            let heard = partner.heard;
            let claimed = own(heard.made).filter(|_| heard.made > partner.matched);
            let differs = claimed.is_some_and(|(_, digest)| *digest != heard.digest);
            if claimed.is_some() && !differs {
                partner.matched = heard.made;
            }
            let next = own(heard.made.saturating_add(1));
            let skipped = pairwise && next.is_some_and(|(entry, _)| entry.epoch < heard.epoch);
            if (differs || skipped) && partner.shown_to <= partner.matched {
                self.show(cx, circle, index);
            }
        }
        None
    }

    fn show(&mut self, cx: &mut Context, circle: &Circle, index: usize) {
        let confirmed = self.confirmed();
        let partner = &mut self.partners[index];
        let unmatched = self
            .history
            .iter()
            .skip((partner.matched - confirmed) as usize);
        let shown = |(entry, digest): &(Entry, u64)| ShownCall {
            digest: *digest,
            epoch: entry.epoch,
            text: entry.step.to_string(),
        };
        let calls: Vec<_> = unmatched.take(SHOWN).map(shown).collect();
        partner.shown_to = partner.matched + calls.len() as u64;
        if !calls.is_empty() {
            let show = Body::Show {
                flow: self.key.flow(),
                first: partner.matched + 1,
                calls,
            };
            circle.send(cx, [partner.rank], show);
        }
    }

    /// Forgets the confirmed calls, and says whether a GPU call was among them.
    pub fn trim(&mut self) -> bool {
        let levels = self
            .partners
            .iter()
            .map(|partner| partner.level(self.settled));
        let newly = levels
            .fold(self.made, u64::min)
            .saturating_sub(self.confirmed());
        let is_gpu = |(entry, _): (Entry, u64)| matches!(entry.step, Step::Gpu(_));
        let any_gpu = self.history.drain(..newly as usize).any(is_gpu);
        if self.history.is_empty() {
            self.history.shrink_to(8192);
        }
        any_gpu
    }

    /// The other partners, for whom this rank speaks to `partner`.
    fn behind(&self, partner: &Partner) -> impl Iterator<Item = &Partner> {
        let all = if self.relays {
            self.partners.as_slice()
        } else {
            &[]
        };
        all.iter().filter(move |other| other.rank != partner.rank)
    }

    fn report_for(&self, partner: &Partner, epoch: u64) -> Report {
        let owes = self.key != LaneKey::Collectives && partner.heard.made > self.made;
        let mut report = Report {
            made: self.made,
            digest: self.digest,
            agreed: partner.matched,
            through: self.made,
            highest: self.made,
            want: self.want,
            epoch: if owes { epoch } else { 0 },
        };
        for other in self.behind(partner) {
            report.through = report.through.min(other.level(self.settled));
            report.highest = report.highest.max(other.heard.highest);
            report.want = report.want.max(other.heard.want);
        }
        report
    }

    /// Sends the reports that someone is waiting on, or with `everything` all that have changed.
    pub fn report(&mut self, cx: &mut Context, circle: &Circle, epoch: u64, everything: bool) {
        for index in 0..self.partners.len() {
            let report = self.report_for(&self.partners[index], epoch);
            let partner = &mut self.partners[index];
            let told = partner.told;
            let asks = partner.level(self.settled) < report.want
                && (report.want > told.want
                    || report.made > told.made && partner.matched < report.want);
            let served = partner.served_by(&told);
            let answers = served < partner.heard.want && served < partner.served_by(&report);
            if report != told && (everything || asks || answers || partner.owed_report) {
                partner.told = report;
                circle.send(cx, [partner.rank], Body::Progress(self.key.flow(), report));
            }
            partner.owed_report = false;
        }
    }

    /// The partners that have left without what this rank or those behind it need of them.
    pub fn deserters(&self, cx: &Context, circle: &Circle) -> impl Iterator<Item = usize> {
        let deserted = move |partner: &&Partner| {
            let highest = self.behind(partner).map(|other| other.heard.highest);
            let bequeathed = partner.shown.back().map_or(0, |(number, _)| *number);
            highest.fold(self.made, u64::max) > partner.level(self.settled).max(bequeathed)
        };
        let left = self
            .partners
            .iter()
            .filter(|partner| circle.has_left(cx, partner.rank));
        left.filter(deserted).map(|partner| partner.rank)
    }

    /// Whether the partners can do without this rank once it has [bequeathed](Self::bequeath).
    pub fn can_leave(&self) -> bool {
        self.history.len() <= if self.relays { 0 } else { SHOWN }
    }

    /// Leaves the unmatched calls with the partners, to compare when they get there.
    pub fn bequeath(&mut self, cx: &mut Context, circle: &Circle) {
        for index in 0..self.partners.len() {
            self.show(cx, circle, index);
        }
    }
}
