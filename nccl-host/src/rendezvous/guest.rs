//! A rank's side of the rendezvous.

use std::{io, net::SocketAddr, thread, time::Duration};

use mio::{Events, Poll, Token, net::TcpListener};

use super::{Deadline, Directory, Host, Request, Verdict};
use crate::{
    Error, UniqueId,
    net::{End, Identity, Link, Network, Secret},
    wire,
};

/// How long one address may keep a guest from trying the next as well.
const STAGGER: Duration = Duration::from_millis(100);
/// How long the meeting point may take to say who is missing.
const LAST_WORD: Duration = Duration::from_millis(500);

/// Where a meeting point may be.
pub(crate) struct Invitation {
    pub addresses: Vec<SocketAddr>,
    pub secret: Secret,
    /// False if rank 0 may have yet to open it.
    pub already_open: bool,
    /// Whether all ranks are on this host.
    pub local: bool,
}

impl From<&UniqueId> for Invitation {
    fn from(id: &UniqueId) -> Self {
        let local = id.address.ip().is_loopback();
        Self {
            addresses: vec![id.address],
            secret: id.secret,
            already_open: true,
            local,
        }
    }
}

/// What a rank takes away from the meeting.
pub(crate) struct Admission {
    pub me: Identity,
    pub listener: TcpListener,
    pub directory: Directory,
}

/// Goes to the meeting point and waits there for all `size` ranks.
pub(crate) fn attend(
    invitation: &Invitation,
    network: &Network,
    rank: usize,
    size: usize,
    deadline: Deadline,
) -> Result<Admission, Error> {
    let poll = Poll::new().map_err(Error::io("poll"))?;
    let me = Identity {
        secret: invitation.secret,
        rank,
    };
    let mut guest = Guest {
        poll,
        events: Events::with_capacity(64),
        me,
        deadline,
    };
    let (link, meeting) = guest.reach(invitation)?;

    let ip = match invitation.local {
        true => meeting.ip(),
        false => network.public_address(meeting.is_ipv6())?,
    };
    let (listener, address) = network.listen(ip)?;
    let host = Host::this_one(ip);
    let lost = |how: &str| {
        let owner = if invitation.already_open {
            "the maker of the id"
        } else {
            "rank 0"
        };
        Error::Rendezvous(format!(
            "{owner}, whose meeting point is at {meeting}, {how}"
        ))
    };
    match guest.ask(
        link,
        &Request::Join {
            size,
            host,
            port: address.port(),
        },
        lost,
    )? {
        Verdict::Met(directory) => {
            let hosts = directory.hosts.len();
            if directory.size() != size || directory.ranks.iter().any(|seat| seat.0 >= hosts) {
                return Err(lost("sent a malformed list of ranks"));
            }
            let secret = me.secret.derive(&[&directory.salt.0]);
            Ok(Admission {
                me: Identity { secret, rank },
                listener,
                directory,
            })
        }
        Verdict::Missing { ranks, limit } => Err(Error::NeverJoined { ranks, limit }),
        Verdict::Spoiled(problem) => Err(Error::Rendezvous(problem)),
    }
}

struct Guest {
    poll: Poll,
    events: Events,
    me: Identity,
    deadline: Deadline,
}

impl Guest {
    fn wait(&mut self, limit: Duration) -> Result<(), Error> {
        match self
            .poll
            .poll(&mut self.events, Some(limit.min(Duration::from_secs(60))))
        {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                Err(Error::io("poll")(error))
            }
            _ => Ok(()),
        }
    }

    /// Dials the addresses in turn until one proves to be this job's meeting point.
    fn reach(&mut self, invitation: &Invitation) -> Result<(Link, SocketAddr), Error> {
        let addresses = &invitation.addresses;
        let mut links: Vec<Option<Link>> = addresses.iter().map(|_| None).collect();
        let closed = |end: End| match end {
            End::Refused | End::Stranger if invitation.already_open => {
                Err(Error::Rendezvous(format!(
                    "no meeting point at {} takes this id: it is used up, or its maker has ended",
                    addresses[0]
                )))
            }
            _ => Ok(()),
        };
        for turn in (0..addresses.len()).cycle() {
            if links[turn].is_none() {
                let registry = self.poll.registry();
                match Link::dial(addresses[turn], Identity::MEETING, registry, Token(turn)) {
                    Ok(link) => links[turn] = Some(link),
                    Err(error) => closed(End::from(&error))?,
                }
            }
            let patience = Deadline::after(STAGGER);
            while let (Some(left), Some(_)) = (patience.left(), &links[turn]) {
                self.wait(left)?;
                for (slot, &address) in links.iter_mut().zip(addresses) {
                    let Some(mut link) = slot.take() else {
                        continue;
                    };
                    match link.pump::<Verdict>(&self.me, &mut Vec::new()) {
                        Ok(()) if link.peer().is_some() => return Ok((link, address)),
                        Ok(()) => *slot = Some(link),
                        Err(end) => closed(end)?,
                    }
                }
            }
            if self.deadline.left().is_none() {
                break;
            }
            if turn + 1 == addresses.len() {
                thread::sleep(self.deadline.pause());
            }
        }
        Err(match invitation.already_open {
            true => Error::Rendezvous(format!(
                "the meeting point at {} did not answer within {:?}",
                addresses[0], self.deadline.limit
            )),
            false => self.deadline.missed_by(vec![0]),
        })
    }

    fn ask(
        &mut self,
        mut link: Link,
        request: &Request,
        lost: impl Fn(&str) -> Error,
    ) -> Result<Verdict, Error> {
        link.send(wire::encode(request));
        let mut last_word = None;
        loop {
            let mut verdicts = Vec::new();
            let outcome = link.pump(&self.me, &mut verdicts);
            if let Some(verdict) = verdicts.pop() {
                return Ok(verdict);
            }
            outcome.map_err(|_| lost("ended before all ranks had come"))?;
            let left = self.deadline.left().or_else(|| {
                let give_up = || {
                    link.send(wire::encode(&Request::GiveUp {
                        limit: self.deadline.limit,
                    }));
                    Deadline::after(LAST_WORD)
                };
                last_word.get_or_insert_with(give_up).left()
            });
            self.wait(left.ok_or_else(|| lost("has stopped answering"))?)?;
        }
    }
}
