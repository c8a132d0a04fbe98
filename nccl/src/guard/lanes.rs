//! What a launch on exposed memory must wait for, if anything.

use std::collections::BTreeMap;

use nccl_host::{Call, CallKind, Mark};

use super::Twins;
use super::forecast::Forecast;
use crate::Result;
use crate::comm::Core;

/// Foreseen calls after a surprise before registrations are used again. All ranks must switch at
/// the same call, so it cannot depend on when they hear from each other. By then they have heard.
const PROBATION: u32 = 128;

/// How peers can reach into the memory of a launch.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Exposure {
    pub has_registered: bool,
    pub has_windows: bool,
    /// A peer's call that differs could reach outside the memory, even if it is a small one.
    pub could_overrun: bool,
    /// Its ranks' buffers differ in size, and so may what they make of `could_overrun`.
    pub is_lopsided: bool,
    /// It uses the connections of sends and receives, whose order no forecast of collectives knows.
    pub has_sends: bool,
}

impl Exposure {
    pub fn is_exposed(self) -> bool {
        self.has_registered || self.has_windows
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            has_registered: self.has_registered || other.has_registered,
            has_windows: self.has_windows || other.has_windows,
            could_overrun: self.could_overrun || other.could_overrun,
            is_lopsided: self.is_lopsided || other.is_lopsided,
            has_sends: self.has_sends || other.has_sends,
        }
    }
}

/// On what terms a launch may go ahead.
#[must_use]
pub(crate) enum Clearance {
    Free,
    /// Once the peers have matched the calls up to the mark.
    After(Mark),
    /// At the buffers' twin addresses. A later launch will need the peers to have matched the mark.
    Unregistered(Option<Mark>),
}

impl Clearance {
    /// Waits as need be, and says whether NCCL may be shown the registrations.
    pub fn obtain(self, call: &'static str, core: &Core) -> Result<bool> {
        match self {
            Self::Free => Ok(true),
            Self::After(mark) => core.await_agreement(call, mark).map(|()| true),
            Self::Unregistered(needed) => {
                needed.iter().for_each(|mark| core.channel.request(mark));
                Ok(false)
            }
        }
    }
}

/// Calls that all their ranks see in the same order.
#[derive(Default)]
struct Lane {
    forecast: Forecast,
    surprise: Mark,
    since_surprise: u32,
}

impl Lane {
    fn observe(&mut self, call: u64, now: &Mark) -> &Self {
        if self.forecast.observe(call) {
            self.since_surprise = self.since_surprise.saturating_add(1);
        } else {
            (self.surprise, self.since_surprise) = (now.clone(), 0);
        }
        self
    }

    fn after_surprise(&self) -> Clearance {
        Clearance::After(self.surprise.clone())
    }

    fn without_waiting(&self) -> Clearance {
        match self.since_surprise {
            PROBATION.. => self.after_surprise(),
            calls => {
                Clearance::Unregistered((calls == PROBATION / 2).then(|| self.surprise.clone()))
            }
        }
    }
}

/// One comm's lanes. Each method takes `now`, the mark of the launch's own calls.
#[derive(Default)]
pub(crate) struct Guard {
    pub twins: Twins,
    collectives: Option<Lane>,
    /// By peer, and whether they are sends.
    transfers: BTreeMap<(u32, bool), Lane>,
    /// A peer may launch a large collective unchecked, so small ones are not harmless any more.
    collectives_may_race: bool,
    /// The same for sends and receives.
    transfers_may_race: bool,
}

impl Guard {
    /// For all the collectives of one launch, which `digest` stands for: NCCL reorders them.
    pub fn collectives(&mut self, digest: u64, exposure: Exposure, now: &Mark) -> Clearance {
        if exposure.has_windows {
            return self.in_place(digest, exposure, now);
        }
        if exposure.has_sends {
            return Clearance::Unregistered(None);
        }
        self.collectives_may_race = true;
        let lane = self.collectives.get_or_insert_default();
        lane.observe(digest, now).without_waiting()
    }

    /// For collectives, or a graph, whose addresses cannot be changed.
    pub fn in_place(&mut self, digest: u64, exposure: Exposure, now: &Mark) -> Clearance {
        if exposure.has_sends {
            let may_race = self.transfers_may_race || self.collectives_may_race;
            return match exposure.could_overrun || may_race {
                true => Clearance::After(now.clone()),
                false => Clearance::Free,
            };
        }
        let lane = self.collectives.get_or_insert_default();
        let lane = lane.observe(digest, now);
        if exposure.could_overrun && exposure.is_lopsided {
            return Clearance::After(now.clone());
        }
        self.collectives_may_race |= exposure.could_overrun;
        match self.collectives_may_race {
            true => lane.after_surprise(),
            false => Clearance::Free,
        }
    }

    /// For a send or a receive of a registered buffer.
    pub fn transfer(&mut self, call: &Call, now: &Mark) -> Clearance {
        self.transfers_may_race = true;
        let lane = self
            .transfers
            .entry((call.peer, call.kind == CallKind::Send));
        let lane = lane.or_default().observe(call.fingerprint(0), now);
        lane.without_waiting()
    }
}
