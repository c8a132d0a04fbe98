//! Who is in a comm, and which of them talk to each other.

use std::{collections::HashMap, ops::Range, sync::Arc};

use crate::{Cause, Failure, failure::Culprit, rendezvous::Directory};

/// In a comm up to this size every rank talks to every other.
const SMALL: usize = 16;
const FAN_OUT: usize = 16;

pub(crate) struct Roster {
    pub name: String,
    /// This process's rank.
    pub rank: usize,
    /// The job rank of each rank.
    pub members: Vec<usize>,
    ranks: HashMap<usize, usize>,
    pub directory: Arc<Directory>,
    /// The other ranks have no channel, so this one talks to none of them.
    pub is_borrowed: bool,
}

impl Roster {
    pub fn new(
        name: &str,
        rank: usize,
        members: Vec<usize>,
        directory: Arc<Directory>,
    ) -> Arc<Self> {
        let ranks = members.iter().copied().zip(0..).collect();
        Arc::new(Self {
            name: name.to_owned(),
            rank,
            members,
            ranks,
            directory,
            is_borrowed: false,
        })
    }

    /// A roster of all the directory's ranks, of which only `rank` is there.
    pub fn borrowed(name: &str, rank: usize, directory: Arc<Directory>) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            rank,
            members: (0..directory.size()).collect(),
            ranks: [(rank, rank)].into(),
            directory,
            is_borrowed: true,
        })
    }

    /// The roster of `ranks`, in that order, if this rank is among them.
    pub fn select(&self, name: &str, ranks: &[usize]) -> Option<Arc<Self>> {
        let rank = ranks.iter().position(|&rank| rank == self.rank)?;
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        Some(Self::new(name, rank, members, self.directory.clone()))
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn is_small(&self) -> bool {
        self.size() <= SMALL
    }

    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        self.ranks.get(&job_rank).copied()
    }

    pub fn host(&self, rank: usize) -> &str {
        &self.directory.host(self.members[rank]).name
    }

    pub fn parent(&self) -> Option<usize> {
        Some(self.rank.checked_sub(1)? / FAN_OUT)
    }

    pub fn children(&self) -> Range<usize> {
        let first = self.rank * FAN_OUT + 1;
        first.min(self.size())..(first + FAN_OUT).min(self.size())
    }

    /// The ranks with which this one compares its collectives.
    pub fn partners(&self) -> Vec<usize> {
        match self.is_small() || self.is_borrowed {
            true => self.neighbours(),
            false => self.parent().into_iter().chain(self.children()).collect(),
        }
    }

    /// The ranks that this one watches and passes news to. The relation is symmetric.
    pub fn neighbours(&self) -> Vec<usize> {
        self.neighbours_past(|_| false)
    }

    /// Everyone in a small comm. Otherwise the ranks at each power of two round the ring in both
    /// directions, or the first beyond each that is not `skipped`.
    pub fn neighbours_past(&self, skipped: impl Fn(usize) -> bool) -> Vec<usize> {
        let size = if self.is_borrowed { 1 } else { self.size() };
        let mut found = Vec::new();
        for first in (1..size).filter(|first| self.is_small() || first.is_power_of_two()) {
            let ahead = (first..size).map(|distance| (self.rank + distance) % size);
            let behind = (first..size).map(|distance| (self.rank + size - distance) % size);
            found.extend(ahead.filter(|&rank| !skipped(rank)).take(1));
            found.extend(behind.filter(|&rank| !skipped(rank)).take(1));
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The most hops between two ranks over [`neighbours`](Self::neighbours).
    pub fn diameter(&self) -> u32 {
        if self.is_small() {
            1
        } else {
            self.size().next_power_of_two().ilog2().div_ceil(2)
        }
    }

    /// The ranks that `failure` names as stalled. A silent host stalls all its ranks.
    pub fn stalled_by(&self, failure: &Failure) -> Vec<usize> {
        let culprits = failure.culprits.iter().map(|culprit| culprit.job_rank);
        match failure.cause {
            Cause::TimedOut { .. } => culprits
                .filter_map(|job_rank| self.rank_of(job_rank))
                .collect(),
            Cause::Silent => {
                let host_of = |job_rank| {
                    self.directory
                        .ranks
                        .get(job_rank)
                        .map(|seat: &(_, _)| seat.0)
                };
                let hosts: Vec<_> = culprits.map(host_of).collect();
                (0..self.size())
                    .filter(|&rank| hosts.contains(&host_of(self.members[rank])))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn blame(&self, ranks: impl IntoIterator<Item = usize>, cause: Cause) -> Failure {
        let culprit = |rank| Culprit {
            rank,
            job_rank: self.members[rank],
            host: self.host(rank).to_owned(),
        };
        let mut culprits: Vec<_> = ranks.into_iter().map(culprit).collect();
        culprits.sort_by_key(|culprit| culprit.rank);
        culprits.dedup();
        Failure {
            cause,
            comm: self.name.clone(),
            culprits,
            operation: None,
            is_borrowed: self.is_borrowed,
        }
    }
}
