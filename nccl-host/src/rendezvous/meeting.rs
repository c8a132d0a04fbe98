//! The meeting point: a thread that collects every rank's address and gives all of them to each.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    time::{Duration, Instant},
};

use mio::{Events, Poll, Token, net::TcpListener};

use super::{Directory, Host, Request, Verdict, check_rank, door::Door};
use crate::{
    Error,
    net::{Identity, Lobby, Secret, allow_connections},
    wire::{self, Frame},
};

/// How long a meeting point stays open while nobody waits at it.
const UNUSED: Duration = Duration::from_secs(3600);
/// How long the verdict stays on offer to ranks that are slow to come or to read it.
const AFTERMATH: Duration = Duration::from_secs(60);

struct Guest {
    host: Host,
    port: u16,
}

struct Meeting {
    lobby: Lobby,
    door: Option<Door>,
    size: Option<usize>,
    guests: BTreeMap<usize, Guest>,
    /// The open connections of guests, and their ranks.
    seats: HashMap<Token, usize>,
    verdict: Option<Frame>,
    closes_at: Instant,
}

/// Starts a meeting point on `listener`, with a `door` at which local ranks can ask the way.
pub(crate) fn open(listener: TcpListener, secret: Secret, door: Option<Door>) -> Result<(), Error> {
    let start = || -> io::Result<()> {
        let poll = Poll::new()?;
        let mut meeting = Meeting::new(listener, secret, door, &poll)?;
        if let Some(door) = &mut meeting.door {
            door.register(poll.registry(), Lobby::SPARE[0])?;
        }
        std::thread::Builder::new()
            .name("nccl-meeting".into())
            .spawn(|| meeting.run(poll))?;
        Ok(())
    };
    start().map_err(Error::io("open the meeting point"))
}

impl Meeting {
    fn new(
        listener: TcpListener,
        secret: Secret,
        door: Option<Door>,
        poll: &Poll,
    ) -> io::Result<Self> {
        let me = Identity {
            secret,
            rank: Identity::MEETING,
        };
        Ok(Self {
            lobby: Lobby::new(me, listener, poll.registry())?,
            door,
            size: None,
            guests: BTreeMap::new(),
            seats: HashMap::new(),
            verdict: None,
            closes_at: Instant::now() + UNUSED,
        })
    }

    fn run(mut self, mut poll: Poll) {
        let mut events = Events::with_capacity(1024);
        while !self.is_over() {
            if let Err(error) = poll.poll(&mut events, Some(Duration::from_secs(1)))
                && error.kind() != io::ErrorKind::Interrupted
            {
                return tracing::error!(%error, "the meeting point cannot poll");
            }
            let ready: Vec<Token> = events.iter().map(|event| event.token()).collect();
            if let Some(door) = &self.door {
                door.answer();
            }
            ready.iter().for_each(|&token| self.serve(token));
            self.lobby.admit(&ready);
        }
    }

    fn is_over(&self) -> bool {
        let expired = Instant::now() > self.closes_at;
        match self.verdict {
            None => expired && self.guests.is_empty(),
            Some(_) => expired || self.is_full() && self.seats.is_empty(),
        }
    }

    fn is_full(&self) -> bool {
        self.size.is_some_and(|size| self.guests.len() >= size)
    }

    fn serve(&mut self, token: Token) {
        let Some(link) = self.lobby.links.get_mut(&token) else {
            return;
        };
        let mut requests = Vec::new();
        let outcome = link.pump(&self.lobby.me, &mut requests);
        let rank = link.peer().unwrap_or_default();
        for request in requests {
            self.hear(token, rank, request);
        }
        if outcome.is_err() {
            self.lobby.links.remove(&token);
            if self.seats.remove(&token).is_some() {
                let host = &self.guests[&rank].host.name;
                let problem = format!("rank {rank} on {host} died while waiting for the others");
                self.conclude(&Verdict::Spoiled(problem));
            }
        }
    }

    fn hear(&mut self, token: Token, rank: usize, request: Request) {
        match request {
            Request::Join { size, host, port } => {
                self.seat(token, rank, size, Guest { host, port })
            }
            Request::GiveUp { limit } if self.verdict.is_none() => {
                let all = 0..self.size.unwrap_or(0);
                let ranks = all.filter(|rank| !self.guests.contains_key(rank)).collect();
                self.conclude(&Verdict::Missing { ranks, limit });
            }
            Request::GiveUp { .. } => {}
        }
    }

    fn seat(&mut self, token: Token, rank: usize, size: usize, guest: Guest) {
        let problem = match (check_rank(rank, size), self.size) {
            (Err(error), _) => Some(error.to_string()),
            (_, Some(expected)) if size != expected => Some(format!(
                "rank {rank} expects {size} ranks, but others expect {expected}"
            )),
            _ if self.guests.contains_key(&rank) => {
                Some(format!("two processes claim to be rank {rank}"))
            }
            (_, Some(_)) => None,
            (_, None) => {
                self.size = Some(size);
                let limit = allow_connections(size);
                (limit <= size as u64).then(|| {
                    format!(
                        "the meeting point needs a connection from each of {size} ranks, \
                         but its process may open only {limit} files (ulimit -Hn)"
                    )
                })
            }
        };
        if let Some(problem) = problem {
            self.conclude(&Verdict::Spoiled(problem));
        }
        self.guests.insert(rank, guest);
        self.seats.insert(token, rank);
        if self.is_full() {
            // Before anyone is told, so that the job's next meeting finds the port free.
            self.lobby.stop_listening();
            self.door = None;
        }
        if let Some(verdict) = self.verdict.clone() {
            self.tell(token, verdict);
        } else if self.is_full() {
            self.conclude(&Verdict::Met(self.directory()));
        }
    }

    fn directory(&self) -> Directory {
        let mut hosts = Vec::new();
        let mut indices = HashMap::new();
        let ranks = self.guests.values().map(|guest| {
            let index = indices.entry(&guest.host).or_insert_with(|| {
                hosts.push(guest.host.clone());
                hosts.len() - 1
            });
            (*index, guest.port)
        });
        Directory {
            salt: Secret::random(),
            ranks: ranks.collect(),
            hosts,
        }
    }

    /// Tells every guest, unless an earlier verdict stands.
    fn conclude(&mut self, verdict: &Verdict) {
        if self.verdict.is_none() {
            let frame = self.verdict.insert(wire::encode(verdict)).clone();
            self.closes_at = Instant::now() + AFTERMATH;
            // Rank 0 last: this is usually its process, and it may exit on bad news.
            let mut seats: Vec<_> = self
                .seats
                .iter()
                .map(|(token, rank)| (*rank, *token))
                .collect();
            seats.sort_unstable();
            for (_, token) in seats.into_iter().rev() {
                self.tell(token, frame.clone());
            }
        }
    }

    fn tell(&mut self, token: Token, verdict: Frame) {
        if let Some(link) = self.lobby.links.get_mut(&token) {
            link.send(verdict);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::simulation::mutate;

    #[test]
    fn no_bytes_make_a_meeting_panic_or_pass_on_a_false_list() {
        let (poll, ip) = (Poll::new().unwrap(), Ipv4Addr::LOCALHOST.into());
        let join = Request::Join {
            size: 2,
            host: Host::this_one(ip),
            port: 1,
        };
        let give_up = Request::GiveUp { limit: UNUSED };
        let frames = [&join, &join, &join, &give_up].map(wire::encode);
        let (mut met, mut spoilt) = (0, 0);
        for seed in 0..1000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let listener = TcpListener::bind((ip, 0).into()).unwrap();
            let mut meeting = Meeting::new(listener, Secret::PUBLIC, None, &poll).unwrap();
            for turn in 0..6 {
                let mut bytes = mutate(random.choice(&frames).unwrap(), &mut random);
                let mut requests = Vec::new();
                let _ = wire::decode(&mut bytes, &mut requests);
                for request in requests {
                    meeting.hear(Token(10 + turn), random.usize(..5) / 2, request);
                }
            }
            let Some(frame) = meeting.verdict else {
                continue;
            };
            let _ = wire::decode::<Verdict>(&mut mutate(&frame, &mut random), &mut Vec::new());
            let mut verdicts = Vec::new();
            wire::decode(&mut frame.to_vec(), &mut verdicts).unwrap();
            if let [Verdict::Met(directory)] = &verdicts[..] {
                assert_eq!(Some(directory.size()), meeting.size, "seed {seed}");
                assert!(
                    directory
                        .ranks
                        .iter()
                        .all(|seat| seat.0 < directory.hosts.len())
                );
                met += 1;
            } else {
                spoilt += 1;
            }
        }
        assert!(met > 50 && spoilt > 50, "{met} met, {spoilt} spoilt");
    }
}
