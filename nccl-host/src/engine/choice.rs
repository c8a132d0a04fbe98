//! One value for each lane that all its ranks come to hold, whatever their programs do meanwhile.
//!
//! A proposal goes up to the lane's head: the root of the tree, or the sender of a pair. The first
//! to get there stands, and is passed down to all.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{Circle, Context, LaneKey};
use crate::wire::Body;

/// `None` stands for a lane whose proposal is on its way up.
#[derive(Default)]
pub(super) struct Choices(BTreeMap<LaneKey, Option<u64>>);

impl Choices {
    pub fn of(&self, lane: LaneKey) -> Option<u64> {
        *self.0.get(&lane)?
    }

    /// Takes the proposal of this rank, or of one below it.
    pub fn propose(&mut self, cx: &mut Context, circle: &Circle, lane: LaneKey, value: u64) {
        let Entry::Vacant(unheard) = self.0.entry(lane) else {
            return;
        };
        unheard.insert(None);
        let above = match lane {
            LaneKey::Collectives => circle.roster.parent(),
            LaneKey::To(_) => None,
            LaneKey::From(sender) => Some(sender),
        };
        match above {
            Some(rank) => circle.send(cx, [rank], Body::Propose(lane.flow(), value)),
            None => self.adopt(cx, circle, lane, value),
        }
    }

    /// Takes the head's choice. Those below are told unasked, so this rank may leave before they ask.
    pub fn adopt(&mut self, cx: &mut Context, circle: &Circle, lane: LaneKey, value: u64) {
        let chosen = self.0.entry(lane).or_default();
        if chosen.is_some() {
            return;
        }
        *chosen = Some(value);
        let below = match lane {
            LaneKey::Collectives => circle.roster.children(),
            LaneKey::To(receiver) => receiver..receiver + 1,
            LaneKey::From(_) => return,
        };
        circle.send(cx, below, Body::Chosen(lane.flow(), value));
    }
}
