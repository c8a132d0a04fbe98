//! A set of ranks, a bit each.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankSet(Vec<u8>);

impl RankSet {
    pub fn new(size: usize) -> Self {
        Self(vec![0; size.div_ceil(8)])
    }

    /// Whether a set that came over the wire suits a comm of `size` ranks.
    pub fn fits(&self, size: usize) -> bool {
        self.0.len() == size.div_ceil(8) && !(size..size + 8).any(|rank| self.contains(rank))
    }

    pub fn insert(&mut self, rank: usize) {
        self.0[rank / 8] |= 1 << (rank % 8);
    }

    pub fn clear(&mut self) {
        self.0.fill(0);
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0
            .get(rank / 8)
            .is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a | b).collect())
    }
}
