//! An all-gather: parts go up the comm's tree, and the whole comes down.

use std::collections::{BTreeMap, BTreeSet};

use super::{Circle, Context, Time, lane::Step};
use crate::wire::Body;

/// This rank's own call.
pub(super) struct Caller {
    pub step: Step,
    /// Its number among the comm's collectives.
    pub number: u64,
    pub since: Time,
}

/// Keyed by the digest of all collectives up to it, so ranks that disagree never meet in one.
#[derive(Default)]
pub(super) struct Gather {
    pub caller: Option<Caller>,
    pub result: Option<Vec<Vec<u8>>>,
    parts: BTreeMap<usize, Vec<u8>>,
    /// This rank and those of its children that have given their parts.
    givers: BTreeSet<usize>,
}

impl Gather {
    /// Takes the parts of this rank or of a child's subtree.
    pub fn give(
        &mut self,
        cx: &mut Context,
        circle: &Circle,
        key: u64,
        giver: usize,
        parts: Vec<(usize, Vec<u8>)>,
    ) {
        let roster = &circle.roster;
        let expected = giver == roster.rank || roster.children().contains(&giver);
        if !expected || !self.givers.insert(giver) {
            return;
        }
        self.parts.extend(parts);
        if self.givers.len() <= roster.children().len() {
            return;
        }
        let parts = std::mem::take(&mut self.parts);
        match roster.parent() {
            Some(parent) => {
                let parts = parts.into_iter().collect();
                circle.send(cx, [parent], Body::GatherUp { key, parts });
            }
            None => self.finish(cx, circle, key, parts.into_values().collect()),
        }
    }

    pub fn finish(&mut self, cx: &mut Context, circle: &Circle, key: u64, parts: Vec<Vec<u8>>) {
        if parts.len() == circle.roster.size() {
            let children = circle.roster.children();
            if !children.is_empty() {
                circle.send(
                    cx,
                    children,
                    Body::GatherDown {
                        key,
                        parts: parts.clone(),
                    },
                );
            }
            self.result = Some(parts);
        }
    }
}
