//! Letting restarted ranks back into their job.
//!
//! The members and the newcomers start a larger channel that shares nothing with the old one, so
//! whatever goes wrong there leaves the old one whole. The members then vote on the old one.

use std::{fmt::Display, sync::Arc};

use mio::net::TcpListener;
use serde::{Deserialize, Serialize};

use super::{
    Channel,
    scouts::{Found, Scouts, open_line},
    vote::Vote,
};
use crate::{
    Cause, Error, Options, Placement,
    engine::Roster,
    net::{Identity, Secret},
    rendezvous::{Admission, Deadline, Directory, Host, Occasion, Sign},
};

/// All that it takes to start the larger channel. It numbers ranks as the job does.
#[derive(Clone, Serialize, Deserialize)]
struct Ticket {
    directory: Directory,
    members: Vec<usize>,
    newcomers: Vec<usize>,
    rivals: Vec<Vec<usize>>,
}

/// A newcomer's job rank, host and port.
type Seat = (usize, Host, u16);

impl Channel {
    /// Lets in the restarted ranks that wait in [`rejoin`](Self::rejoin). All ranks must call it.
    ///
    /// If any wait, it calls `start` with the channel of the members and the newcomers, in the
    /// job's order, and gives its result if that succeeded on all. If not, it gives `None`, passes
    /// the cause to `warn`, and leaves this channel as it was.
    #[track_caller]
    pub fn admit<T, E: Display>(
        &self,
        o: &Options,
        start: impl FnOnce(Arc<Self>) -> Result<T, E>,
        warn: impl FnOnce(&dyn Display),
    ) -> Result<Option<T>, Error> {
        self.require_peers("admit")?;
        let origin = self.origin.as_ref().ok_or(Error::NoWayBack)?;
        if let Some(failure) = self.failure() {
            return Err(failure.into());
        }
        if self.size() == self.job_size() {
            return Ok(None);
        }
        let found = (self.scouts.lock())
            .get_or_insert_with(|| Scouts::send_out(self, origin))
            .take_found();
        let seat = |found: &Found| (found.job_rank, found.host.clone(), found.port);
        let seats = self.gather("admit", &Vec::from_iter(found.iter().map(seat)))?;
        if seats.iter().all(Vec::is_empty) {
            return Ok(None);
        }

        let me = self.job_rank(self.rank());
        let listener = (origin.placement.network).listen(self.roster.directory.host(me).ip);
        // Nobody listens on port 0, so the others find that this rank is not coming.
        let port = listener.as_ref().map_or(0, |(_, address)| address.port());
        let ticket = self.issue_ticket(seats.concat(), port)?;
        let larger = listener.and_then(|(listener, _)| ticket.redeem(origin, listener, o));
        let started = larger.map_err(|error| error.to_string());
        let started = started.and_then(|larger| {
            for Found { line, .. } in &found {
                let given = line.gather("ticket", &Some(ticket.clone()));
                given.map_err(|error| larger.spoil(error))?;
            }
            let value = start(larger.clone()).map_err(|error| larger.spoil(error))?;
            Ok((larger, value))
        });

        let larger = started.as_ref().ok().map(|(larger, _)| &**larger);
        let vote = self.vote("admit", larger, o)?;
        match started {
            Err(cause) => warn(&cause),
            Ok((larger, _)) if vote == Vote::Lost => warn(&larger.fail(Cause::Aborted)),
            Ok((_, value)) => {
                for Found { line, .. } in found.iter().filter(|_| vote == Vote::Carried) {
                    // A newcomer that is lost now fails the larger channel, like any member.
                    let _ = line.all_gather("welcome", &[]);
                }
                self.recall_scouts();
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// Waits, as a rank that has been restarted, until its job calls [`admit`](Self::admit). It
    /// takes the place of [`from_placement`](Self::from_placement).
    ///
    /// `start` is called for each attempt. It tries again until `o.timeout`, unless this rank is
    /// to blame for the failure of one.
    #[track_caller]
    pub fn rejoin<T, E: Display + From<Error>>(
        p: &Placement,
        o: &Options,
        mut start: impl FnMut(Arc<Self>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (origin, deadline) = (Occasion::next(p), Deadline::after(o.timeout));
        let _sign = Sign::put_up(p.waiting_label()).map_err(Error::io(format_args!(
            "wait as rank {}, which only one process may do",
            p.rank
        )))?;
        let mut setback = None;
        while deadline.left().is_some() {
            let (line, larger) = match Self::await_ticket(&origin, deadline, o) {
                Err(Error::Failed(_) | Error::Rendezvous(_) | Error::NeverJoined { .. }) => {
                    continue;
                }
                outcome => outcome?,
            };
            let started = start(larger.clone()).and_then(|value| {
                larger.confirm_start("admit")?;
                line.all_gather("welcome", &[])?;
                Ok(value)
            });
            let error = match started {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let is_jilted = line.failure().is_some();
            if larger.fail(Cause::Library(error.to_string())).ranks() == [larger.rank()]
                && !is_jilted
            {
                return Err(error);
            }
            setback = Some(format!("the last attempt ended because {error}"));
        }
        Err(Error::NotAdmitted {
            rank: p.rank,
            limit: o.timeout,
            setback,
        }
        .into())
    }

    /// The ranks that came in by the [`admit`](Self::admit) which made this channel, or the
    /// one that it descends from.
    pub fn newcomers(&self) -> &[usize] {
        &self.newcomers
    }

    /// Gives the line to the scout that came, and the larger channel.
    fn await_ticket(
        origin: &Occasion,
        deadline: Deadline,
        o: &Options,
    ) -> Result<(Self, Arc<Self>), Error> {
        let place = origin.announce_return(deadline)?;
        let line = open_line(&place, origin, 0, deadline)?;
        let ip = line.roster.directory.host(0).ip;
        let (listener, address) = origin.placement.network.listen(ip)?;
        line.gather("port", &address.port())?;
        let ticket = line.gather("ticket", &None::<Ticket>)?.pop().flatten();
        let larger = ticket
            .ok_or(Error::Garbled("ticket"))?
            .redeem(origin, listener, o)?;
        Ok((line, larger))
    }

    /// Gives all members the same ticket, but for the rivals, which each knows for itself.
    #[track_caller]
    fn issue_ticket(&self, seats: Vec<Seat>, port: u16) -> Result<Ticket, Error> {
        let all = self.gather("admit", &(port, Secret::random()))?;
        let mut directory = Directory::clone(&self.roster.directory);
        directory.salt = all[0].1;
        for (&job_rank, &(port, _)) in self.roster.members.iter().zip(&all) {
            directory.ranks[job_rank].1 = port;
        }
        let mut newcomers = Vec::new();
        for (job_rank, host, port) in seats {
            directory.reseat(job_rank, host, port);
            newcomers.push(job_rank);
        }
        newcomers.sort_unstable();
        let mut members = [&self.roster.members[..], &newcomers].concat();
        members.sort_unstable();
        let mut rivals = self.node.with(|engine| engine.rivals(self.id));
        rivals.retain_mut(|group| {
            group.retain(|job_rank| newcomers.binary_search(job_rank).is_err());
            !group.is_empty()
        });
        Ok(Ticket {
            directory,
            members,
            newcomers,
            rivals,
        })
    }

    /// Fails the larger channel, and gives the first cause.
    fn spoil(&self, error: impl Display) -> String {
        self.fail(Cause::Library(error.to_string())).to_string()
    }

    pub(super) fn recall_scouts(&self) {
        let scouts = self.scouts.lock().take();
        drop(scouts);
    }
}

impl Ticket {
    fn redeem(
        &self,
        origin: &Occasion,
        listener: TcpListener,
        o: &Options,
    ) -> Result<Arc<Channel>, Error> {
        let place = |job_rank: &usize| self.members.binary_search(job_rank).ok();
        let rank = place(&origin.placement.rank).ok_or(Error::Garbled("ticket"))?;
        let admission = Admission {
            me: Identity {
                secret: origin.secret.derive(&[&self.directory.salt.0]),
                rank: origin.placement.rank,
            },
            listener,
            directory: self.directory.clone(),
        };
        let roster = |directory| Roster::new(&o.name, rank, self.members.clone(), directory);
        let mut channel = Channel::start(admission, roster, o)?;
        channel.origin = Some(origin.clone());
        channel.newcomers = self.newcomers.iter().filter_map(place).collect();
        let rivals = self.rivals.clone();
        (channel.node).with(|engine| engine.inherit_rivals(channel.id, rivals));
        Ok(Arc::new(channel))
    }
}

impl Placement {
    /// Whether a process on this host waits in [`Channel::rejoin`] with this placement.
    pub fn is_waiting_to_rejoin(&self) -> bool {
        Sign::is_up(self.waiting_label())
    }

    fn waiting_label(&self) -> u64 {
        self.job.label(&format!("rank {} waits", self.rank))
    }
}
