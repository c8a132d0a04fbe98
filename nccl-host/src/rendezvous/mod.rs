//! How the ranks of a job learn each other's addresses.

mod door;
mod guest;
mod locate;
mod meeting;

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

pub(crate) use door::Sign;
pub(crate) use guest::{Admission, Invitation, attend};
pub(crate) use locate::Occasion;
pub(crate) use meeting::open;

use crate::{Error, net::Secret};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 20;

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<(), Error> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::BadRank(format!(
            "a job has 1 to {MAX_RANKS} ranks, not {size}"
        )));
    }
    if rank >= size {
        return Err(Error::BadRank(format!(
            "rank {rank} is out of range for {size} ranks"
        )));
    }
    Ok(())
}

/// A time limit that has begun to run.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self {
            start: Instant::now(),
            limit,
        }
    }

    /// The time left, unless there is none.
    pub fn left(&self) -> Option<Duration> {
        self.limit.checked_sub(self.start.elapsed())
    }

    fn missed_by(&self, ranks: Vec<usize>) -> Error {
        Error::NeverJoined {
            ranks,
            limit: self.limit,
        }
    }

    /// A pause between attempts that grows with the wait, so early ranks leave the CPU to late ones.
    fn pause(&self) -> Duration {
        (self.start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    pub ip: IpAddr,
}

impl Host {
    pub fn this_one(ip: IpAddr) -> Self {
        Self {
            name: gethostname::gethostname().to_string_lossy().into_owned(),
            ip,
        }
    }
}

/// Where every rank of a job listens.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// Fresh for each meeting, so that two runs under one secret cannot talk to each other.
    pub salt: Secret,
    pub hosts: Vec<Host>,
    /// For each rank, its index in `hosts` and its port.
    pub ranks: Vec<(usize, u16)>,
}

impl Directory {
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn address(&self, rank: usize) -> SocketAddr {
        let (host, port) = self.ranks[rank];
        SocketAddr::new(self.hosts[host].ip, port)
    }

    pub fn host(&self, rank: usize) -> &Host {
        &self.hosts[self.ranks[rank].0]
    }

    /// Notes that `rank` now listens at `port` of `host`.
    pub fn reseat(&mut self, rank: usize, host: Host, port: u16) {
        let known = self.hosts.iter().position(|known| *known == host);
        self.ranks[rank] = (known.unwrap_or(self.hosts.len()), port);
        self.hosts.extend(known.is_none().then_some(host));
    }
}

#[derive(Serialize, Deserialize)]
enum Request {
    Join {
        size: usize,
        host: Host,
        port: u16,
    },
    /// The guest's time is up.
    GiveUp {
        limit: Duration,
    },
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Met(Directory),
    Missing { ranks: Vec<usize>, limit: Duration },
    Spoiled(String),
}
