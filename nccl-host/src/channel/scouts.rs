//! Threads that look for restarted ranks, so that the job itself never waits for an absent host.

use std::{
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::Channel;
use crate::{
    Error, Options,
    engine::Status,
    rendezvous::{self, Deadline, Host, Invitation, Occasion},
};

/// The pause between two looks for one rank.
const PAUSE: Duration = Duration::from_millis(200);
/// How long a restarted rank has to answer.
const ANSWER: Duration = Duration::from_secs(5);

/// A restarted rank that waits to be admitted.
pub(super) struct Found {
    pub job_rank: usize,
    pub host: Host,
    /// Where it will listen as a member.
    pub port: u16,
    /// A channel of two: the restarted rank is 0, and this one is 1.
    pub line: Channel,
}

/// This rank's scouts, which end once this is dropped or their comm has failed.
pub(super) struct Scouts(Vec<Arc<Mutex<Option<Found>>>>);

impl Scouts {
    /// Shares the job's missing ranks out among the comm's, and waits briefly for a first look.
    pub fn send_out(channel: &Channel, origin: &Occasion) -> Self {
        let roster = &channel.roster;
        let missing = (0..roster.directory.size()).filter(|&rank| roster.rank_of(rank).is_none());
        let (looking, have_looked) = mpsc::channel::<()>();
        let send = |job_rank| {
            let found = Arc::default();
            let scout = Scout {
                origin: origin.clone(),
                job_rank,
                last_host: roster.directory.host(job_rank).clone(),
                status: channel.status.clone(),
                found: Arc::downgrade(&found),
            };
            let looking = looking.clone();
            let builder = thread::Builder::new().name("nccl-scout".into());
            if let Err(error) = builder.spawn(move || scout.run(looking)) {
                tracing::warn!(job_rank, %error, "cannot look for a restarted rank");
            }
            found
        };
        let own = missing.skip(roster.rank).step_by(roster.size());
        let scouts = Self(own.map(send).collect());
        drop(looking);
        let _ = have_looked.recv_timeout(PAUSE);
        scouts
    }

    pub fn take_found(&self) -> Vec<Found> {
        let found = self.0.iter().filter_map(|found| found.lock().take());
        found
            .filter(|found| found.line.failure().is_none())
            .collect()
    }
}

struct Scout {
    origin: Occasion,
    job_rank: usize,
    last_host: Host,
    status: Arc<Status>,
    found: Weak<Mutex<Option<Found>>>,
}

impl Scout {
    fn run(self, looking: mpsc::Sender<()>) {
        let mut first_look = Some(looking);
        while let Some(slot) = self.slot() {
            let is_waiting = |found: &Found| found.line.failure().is_none();
            if !slot.lock().as_ref().is_some_and(is_waiting) {
                let found = self.look();
                // Closing a line takes a moment, so it is done outside the lock.
                let lost = std::mem::replace(&mut *slot.lock(), found);
                drop(lost);
            }
            drop((slot, first_look.take()));
            thread::sleep(PAUSE);
        }
        // The rank that was found is free to wait for the comm that takes over.
        let found = self.found.upgrade().and_then(|slot| slot.lock().take());
        drop(found);
    }

    fn slot(&self) -> Option<Arc<Mutex<Option<Found>>>> {
        let is_healthy = self.status.failure.get().is_none();
        self.found.upgrade().filter(|_| is_healthy)
    }

    fn look(&self) -> Option<Found> {
        let places = (self.origin).places_of_return(self.job_rank, self.last_host.ip, ANSWER);
        places.iter().find_map(|place| self.meet(place).ok())
    }

    fn meet(&self, place: &Invitation) -> Result<Found, Error> {
        let line = open_line(place, &self.origin, 1, Deadline::after(ANSWER))?;
        Ok(Found {
            job_rank: self.job_rank,
            host: line.roster.directory.host(0).clone(),
            port: line.gather("port", &0_u16)?[0],
            line,
        })
    }
}

/// One end of the line between a restarted rank and its scout.
pub(super) fn open_line(
    place: &Invitation,
    origin: &Occasion,
    end: usize,
    deadline: Deadline,
) -> Result<Channel, Error> {
    let admission = rendezvous::attend(place, &origin.placement.network, end, 2, deadline)?;
    let options = Options {
        name: "rejoin".into(),
        timeout: deadline.left().unwrap_or_default(),
        trace_dir: None,
    };
    Channel::enter(admission, &options)
}
