//! Seeded tests of the engine on a simulated network, and the fuzzing of what it is sent.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::Ipv4Addr,
    panic::Location,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use rtrb::{Producer, RingBuffer};

use crate::{
    Call, CallKind, Cause, Memory, Options,
    engine::{Engine, Kin, LaneKey, Plan, Roster, Step},
    net::{Event, Loss, Secret},
    rendezvous::{Directory, Host},
    wire::{self, Body, Frame, Id, Malformed, Message},
};

const COMM: Id = 7;
const LIMIT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(10);

struct Rank {
    engine: Engine,
    ring: Producer<Call>,
}

struct Network {
    /// `None` for a rank that was killed.
    ranks: Vec<Option<Rank>>,
    /// What is on its way, by sender and recipient.
    wires: BTreeMap<(usize, usize), VecDeque<Event>>,
    /// Ranks whose messages to and from the others are held up.
    cut_off: BTreeSet<usize>,
    /// Every message sent, with its sender.
    log: Vec<(usize, Frame)>,
    received: Vec<usize>,
    random: Rng,
}

impl Network {
    fn new(size: usize, seed: u64) -> Self {
        let hosts = vec![Host::this_one(Ipv4Addr::LOCALHOST.into())];
        let ranks = vec![(0, 0); size];
        let directory = Arc::new(Directory {
            salt: Secret::PUBLIC,
            hosts,
            ranks,
        });
        let start = |rank| {
            let roster = Roster::new("world", rank, (0..size).collect(), directory.clone());
            let options = Options {
                timeout: LIMIT,
                ..Options::default()
            };
            let (mut engine, (ring, reader)) = (Engine::default(), RingBuffer::new(64));
            engine.open(
                Plan {
                    id: COMM,
                    kin: Kin::First,
                    roster,
                    options,
                },
                reader,
            );
            Some(Rank { engine, ring })
        };
        let (wires, cut_off, log) = Default::default();
        let (ranks, received) = ((0..size).map(start).collect(), vec![0; size]);
        let mut network = Self {
            ranks,
            wires,
            cut_off,
            log,
            received,
            random: Rng::with_seed(seed),
        };
        network.run(10);
        network
    }

    fn with(&mut self, rank: usize, action: impl FnOnce(&mut Rank)) {
        if let Some(rank) = &mut self.ranks[rank] {
            action(rank);
        }
    }

    fn record(&mut self, rank: usize, kind: CallKind, count: u64, peer: usize) {
        let (memory, site) = (Memory::default(), Location::caller());
        let call = Call {
            kind,
            count,
            dtype: 7,
            op: 0,
            peer: peer as u32,
            memory,
            site,
        };
        self.with(rank, |rank| rank.ring.push(call).unwrap());
    }

    fn recover(&mut self, rank: usize) {
        self.with(rank, |rank| drop(rank.engine.start_recovery(COMM, LIMIT)));
    }

    fn kill(&mut self, victim: usize) {
        self.ranks[victim] = None;
        for (_, wire) in self.wires.range_mut((victim, 0)..(victim + 1, 0)) {
            // What it had yet to send is lost.
            wire.truncate(self.random.usize(..=wire.len()));
            wire.extend([Loss::Broken, Loss::Gone].map(|loss| Event::Lost(victim, loss)));
        }
    }

    /// Each tick delivers a random share of what is on each wire.
    fn run(&mut self, ticks: usize) {
        for _ in 0..ticks {
            for (&(from, to), wire) in &mut self.wires {
                let open = self.cut_off.contains(&from) == self.cut_off.contains(&to);
                while open && self.random.u8(..4) > 0 {
                    let (Some(event), Some(rank)) = (wire.pop_front(), &mut self.ranks[to]) else {
                        break;
                    };
                    self.received[to] += 1;
                    rank.engine.handle(event);
                }
            }
            (0..self.ranks.len()).for_each(|rank| self.advance(rank));
        }
    }

    fn advance(&mut self, from: usize) {
        let Some(Rank { engine, .. }) = &mut self.ranks[from] else {
            return;
        };
        engine.cx.now += TICK;
        engine.advance();
        for letter in std::mem::take(&mut engine.cx.outbox) {
            self.log.push((from, wire::encode(&letter.message)));
            for to in letter.to {
                let (ends, event) = match self.ranks[to] {
                    Some(_) => ((from, to), Event::Received(from, letter.message.clone())),
                    None => ((to, from), Event::Lost(to, Loss::Gone)),
                };
                self.wires.entry(ends).or_default().push_back(event);
            }
        }
    }

    fn outcomes(&self) -> impl Iterator<Item = (usize, Option<Option<Vec<usize>>>)> {
        let live = self
            .ranks
            .iter()
            .enumerate()
            .filter_map(|(i, rank)| Some((i, rank.as_ref()?)));
        live.map(|(i, rank)| (i, rank.engine.recovery_outcome(COMM).map(Result::ok)))
    }

    /// Runs until every live rank has an outcome, and gives the lists that are held by all their
    /// live members: the comms that could form.
    fn finish_recovery(&mut self) -> BTreeSet<Vec<usize>> {
        for _ in 0..300 {
            if self.outcomes().all(|(_, outcome)| outcome.is_some()) {
                let lists: BTreeMap<_, _> =
                    self.outcomes().map(|(i, o)| (i, o.flatten())).collect();
                let holds =
                    |rank, list| lists.get(rank).is_none_or(|own| own.as_ref() == Some(list));
                let held = lists.values().flatten();
                return held
                    .filter(|list| list.iter().all(|r| holds(r, *list)))
                    .cloned()
                    .collect();
            }
            self.run(5);
        }
        panic!("recovery never ended");
    }
}

#[test]
fn deaths_during_recovery_leave_one_comm_of_all_the_living() {
    for seed in 0..300 {
        let size = [2, 3, 4, 5, 8, 24][seed as usize % 6];
        let mut network = Network::new(size, seed);
        let mut random = Rng::with_seed(seed);
        for _ in 0..random.usize(1..size) {
            network.kill(random.usize(..size));
            (0..size)
                .filter(|_| random.bool())
                .for_each(|rank| network.recover(rank));
            network.run(random.usize(..3));
        }
        (0..size).for_each(|rank| network.recover(rank));
        let comms = network.finish_recovery();
        let holds_all =
            |list: &Vec<usize>| network.outcomes().all(|(rank, _)| list.contains(&rank));
        assert!(
            comms.len() == 1 && comms.iter().all(holds_all),
            "seed {seed}: {comms:?}"
        );
    }
}

#[test]
fn a_split_network_never_leaves_two_halves() {
    let mut went_on = 0;
    for seed in 0..300 {
        let size = [2, 3, 4, 5, 6, 7, 8, 9, 10, 20][seed as usize % 10];
        let mut network = Network::new(size, seed);
        let mut random = Rng::with_seed(seed);
        (0..size).for_each(|rank| network.recover(rank));
        for ticks in [0..3, 90..110, 0..3] {
            network.run(random.usize(ticks));
            network.cut_off = (0..size).filter(|_| random.u8(..3) == 0).collect();
        }
        let comms = network.finish_recovery();
        assert!(comms.len() <= 1, "seed {seed}: {comms:?}");
        went_on += comms.len();
    }
    assert!(went_on > 100, "only {went_on} jobs went on");
}

#[test]
fn the_busiest_rank_of_a_large_job_gets_few_messages() {
    let size = 512;
    let mut network = Network::new(size, 0);
    let busiest = |network: &mut Network, ticks| {
        network.received.fill(0);
        network.run(ticks);
        network.received.iter().copied().max().unwrap()
    };
    assert_eq!(busiest(&mut network, 10), 0, "an idle job is silent");
    (0..size).for_each(|rank| network.record(rank, CallKind::AllReduce, 1, 0));
    (0..size).for_each(|rank| network.with(rank, |rank| rank.engine.hurry(COMM, 1)));
    assert!(busiest(&mut network, 15) <= 17 * 8);
    network.kill(0);
    assert!(busiest(&mut network, 28) <= 17 * 8);
    assert!(
        network
            .ranks
            .iter()
            .flatten()
            .all(|rank| rank.engine.failure_is_known(COMM))
    );
}

#[test]
fn all_ranks_of_a_lane_hold_one_of_their_proposals() {
    for (size, seed) in [2, 5, 40]
        .into_iter()
        .flat_map(|size| (0..10).map(move |seed| (size, seed)))
    {
        let mut network = Network::new(size, seed);
        let proposers = [(); 3].map(|()| network.random.usize(..size));
        for rank in proposers {
            network.with(rank, |it| {
                it.engine.propose(COMM, LaneKey::Collectives, rank as u64)
            });
        }
        // The sender of this pair proposes nothing, and that of the other is first.
        network.with(1, |it| it.engine.propose(COMM, LaneKey::From(0), 7));
        network.with(1, |it| it.engine.propose(COMM, LaneKey::To(0), 8));
        network.with(0, |it| it.engine.propose(COMM, LaneKey::From(1), 9));
        network.run(40);
        let chosen = |rank: usize, lane| network.ranks[rank].as_ref()?.engine.chosen(COMM, lane);
        let first = chosen(0, LaneKey::Collectives).unwrap();
        assert!(proposers.contains(&(first as usize)));
        assert!((0..size).all(|rank| chosen(rank, LaneKey::Collectives) == Some(first)));
        let pair = |from, to| {
            [
                chosen(from, LaneKey::To(to)),
                chosen(to, LaneKey::From(from)),
            ]
        };
        assert_eq!([pair(0, 1), pair(1, 0)], [[Some(7); 2], [Some(8); 2]]);
    }
}

/// Real traffic with every kind of message in it.
fn corpus(size: usize) -> Vec<(usize, Frame)> {
    let mut network = Network::new(size, 0);
    let step = Step::Exchange {
        what: "split",
        site: Location::caller(),
    };
    for rank in 0..size {
        network.with(rank, |rank| {
            _ = rank.engine.start_gather(COMM, step, b"part")
        });
        network.with(rank, |rank| {
            rank.engine.propose(COMM, LaneKey::Collectives, 1)
        });
        network.record(rank, CallKind::AllReduce, 1, 0);
        network.record(rank, CallKind::Send, 1, (rank + 1) % size);
    }
    network.run(20);
    network.with(1, |rank| rank.engine.leave(COMM));
    network.with(2, |rank| rank.engine.time_out(COMM, "wait"));
    network.run(60);
    (0..size).for_each(|rank| network.recover(rank));
    network.run(20);
    network.log
}

pub(crate) fn mutate(frame: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = frame.to_vec();
    for _ in 0..random.usize(..4) {
        let at = random.usize(4..=bytes.len());
        let end = (at + 1).min(bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.u8(..)),
            // The largest number that fits.
            2 | 3 => drop(bytes.splice(at..end, [0xff; 9].into_iter().chain([1]))),
            _ => drop(bytes.splice(at..end, [random.u8(..) >> random.u8(..8)])),
        }
    }
    let length = if random.u8(..50) == 0 {
        random.u32(..)
    } else {
        bytes.len() as u32 - 4
    };
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

#[test]
fn no_bytes_make_the_decoder_or_the_engine_panic() {
    let (mut accepted, mut refused) = (0, 0);
    for size in [3, 18] {
        // Kinds are drawn alike, however rare their messages are.
        let mut kinds = BTreeMap::<String, Vec<_>>::new();
        for (sender, frame) in corpus(size) {
            let mut messages = Vec::<Message>::new();
            wire::decode(&mut frame.to_vec(), &mut messages).unwrap();
            assert_eq!(wire::encode(&messages[0]), frame);
            let kind = match &messages[0] {
                Message::To(_, body) => format!("{:?}", std::mem::discriminant::<Body>(body)),
                other => format!("{other:?}"),
            };
            kinds.entry(kind).or_default().push((sender, frame));
        }
        assert!(kinds.len() >= 14, "{:?}", kinds.keys());
        for seed in 0..100 {
            let (mut network, mut random) = (Network::new(size, seed), Rng::with_seed(seed));
            let victim = random.usize(..3);
            for round in 0..100 {
                let frames = random.choice(kinds.values()).unwrap();
                let (sender, frame) = random.choice(frames).unwrap();
                let mut messages = Vec::new();
                match wire::decode(&mut mutate(frame, &mut random), &mut messages) {
                    Ok(()) => accepted += messages.len(),
                    Err(_) => refused += 1,
                }
                for message in messages {
                    let event = Event::Received(*sender, message);
                    network.with(victim, |rank| rank.engine.handle(event));
                }
                let kind = [CallKind::AllReduce, CallKind::Send, CallKind::Recv][round % 3];
                network.record(victim, kind, 1, *sender);
                network.with(victim, |rank| rank.engine.hurry(COMM, u64::MAX));
                network.advance(victim);
                if random.u8(..40) == 0 {
                    network = Network::new(size, seed);
                }
            }
            network.with(victim, |rank| rank.engine.fail(COMM, Cause::Aborted));
            network.recover(victim);
            network.run(3);
        }
    }
    assert!(
        accepted > 2000 && refused > 2000,
        "{accepted} accepted, {refused} refused"
    );
}

#[test]
fn frames_arrive_in_pieces_and_bad_ones_are_refused() {
    let decode = |bytes: &[u8]| wire::decode::<Message>(&mut bytes.to_vec(), &mut Vec::new());
    assert_eq!(
        decode(&[0xff; 4]),
        Err(Malformed::Oversized(u32::MAX as usize))
    );
    assert_eq!(decode(&[2, 0, 0, 0, 1, 0]), Err(Malformed::Trailing));
    assert!(matches!(
        decode(&[1, 0, 0, 0, 99]),
        Err(Malformed::Undecodable(_))
    ));

    let sent = [Message::To(COMM, Body::Knows { radius: 300 }), Message::Bye];
    let (mut input, mut received) = (Vec::new(), Vec::<Message>::new());
    for byte in sent
        .iter()
        .flat_map(|message| wire::encode(message).to_vec())
    {
        input.push(byte);
        wire::decode(&mut input, &mut received).unwrap();
    }
    assert_eq!(received, sent);
}
