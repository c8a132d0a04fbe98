//! A rank's connections to the other ranks of its job, made when they are first needed.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::Token;

use super::{End, Lobby};
use crate::{
    rendezvous::Directory,
    wire::{self, Frame, Message},
};

const REDIAL: Duration = Duration::from_millis(20);

pub(crate) enum Event {
    Connected(usize),
    Received(usize, Message),
    Lost(usize, Loss),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// An open connection closed with no goodbye.
    Broken,
    /// The host does not answer.
    Silent,
    /// The rank said goodbye, or its host says that it no longer listens. Only this is proof.
    Gone,
}

#[derive(Default)]
struct Route {
    /// Two ranks that dial each other at once get two links. Each writes only to its first.
    open: Vec<Token>,
    dialing: Option<Token>,
    queued: Vec<Frame>,
    gone: bool,
}

pub(crate) struct Mesh {
    lobby: Lobby,
    directory: Arc<Directory>,
    routes: HashMap<usize, Route>,
    dialed: HashMap<Token, usize>,
    redials: Vec<(Instant, usize)>,
    pub events: Vec<Event>,
}

impl Mesh {
    pub fn new(lobby: Lobby, directory: Arc<Directory>) -> Self {
        let (routes, dialed, redials, events) = Default::default();
        Self {
            lobby,
            directory,
            routes,
            dialed,
            redials,
            events,
        }
    }

    /// Whether anything was ever sent to `rank` or received from it.
    pub fn knows(&self, rank: usize) -> bool {
        self.routes.contains_key(&rank)
    }

    pub fn send(&mut self, rank: usize, frame: Frame) {
        let route = self.routes.entry(rank).or_default();
        if let Some(link) = route
            .open
            .first()
            .and_then(|token| self.lobby.links.get_mut(token))
        {
            link.send(frame);
        } else if !route.gone {
            route.queued.push(frame);
            self.dial(rank);
        }
    }

    fn dial(&mut self, rank: usize) {
        let route = self.routes.entry(rank).or_default();
        if route.gone || route.dialing.is_some() || !route.open.is_empty() {
            return;
        }
        match self.lobby.dial(self.directory.address(rank), rank) {
            Ok(token) => {
                route.dialing = Some(token);
                self.dialed.insert(token, rank);
            }
            Err(error) => {
                tracing::debug!(rank, %error, "cannot dial");
                self.dial_failed(rank, End::from(&error));
            }
        }
    }

    fn dial_failed(&mut self, rank: usize, end: End) {
        match end {
            End::Refused | End::Stranger => self.lose(rank, Loss::Gone),
            End::Unreachable => self.lose(rank, Loss::Silent),
            End::Closed => self.redials.push((Instant::now() + REDIAL, rank)),
        }
    }

    fn lose(&mut self, rank: usize, loss: Loss) {
        let route = self.routes.entry(rank).or_default();
        route.queued.clear();
        route.gone |= loss == Loss::Gone;
        self.events.push(Event::Lost(rank, loss));
        if loss == Loss::Broken {
            // A network can break a connection too. A refused dial proves that the rank is dead.
            self.dial(rank);
        }
    }

    /// Serves the sockets that are ready and the dials that are due.
    pub fn serve(&mut self, ready: &[Token]) {
        for &token in ready {
            self.pump(token);
        }
        self.lobby.admit(ready);
        let now = Instant::now();
        let due: Vec<_> = self.redials.extract_if(.., |(at, _)| *at <= now).collect();
        for (_, rank) in due {
            self.dial(rank);
        }
    }

    /// How soon [`serve`](Self::serve) has work even if no socket is ready.
    pub fn patience(&self) -> Duration {
        if self.redials.is_empty() {
            Duration::MAX
        } else {
            REDIAL
        }
    }

    fn pump(&mut self, token: Token) {
        let Some(link) = self.lobby.links.get_mut(&token) else {
            return;
        };
        let was_open = link.peer().is_some();
        let mut messages = Vec::new();
        let outcome = link.pump(&self.lobby.me, &mut messages);
        let Some(rank) = link.peer().filter(|&rank| rank < self.directory.size()) else {
            if outcome.is_err() || link.peer().is_some() {
                self.lobby.links.remove(&token);
                if let Some(rank) = self.finish_dial(token)
                    && self.routes[&rank].open.is_empty()
                {
                    self.dial_failed(rank, outcome.err().unwrap_or(End::Stranger));
                }
            }
            return;
        };
        let route = self.routes.entry(rank).or_default();
        if !was_open {
            route.open.push(token);
            route.queued.drain(..).for_each(|frame| link.send(frame));
            self.events.push(Event::Connected(rank));
            self.finish_dial(token);
        }
        let said_bye = messages.contains(&Message::Bye);
        self.events.extend(
            messages
                .into_iter()
                .map(|message| Event::Received(rank, message)),
        );
        if said_bye || outcome.is_err() {
            self.lobby.links.remove(&token);
            let route = self.routes.entry(rank).or_default();
            route.gone |= said_bye;
            route.open.retain(|&open| open != token);
            // The other link, if there is one, may hold messages that are not read yet.
            if route.open.is_empty() {
                let loss = match outcome {
                    _ if route.gone => Loss::Gone,
                    Err(End::Unreachable) => Loss::Silent,
                    _ => Loss::Broken,
                };
                self.lose(rank, loss);
            }
        }
    }

    fn finish_dial(&mut self, token: Token) -> Option<usize> {
        let rank = self.dialed.remove(&token)?;
        self.routes.entry(rank).or_default().dialing = None;
        Some(rank)
    }

    /// Whether every message has been handed to the kernel.
    pub fn is_flushed(&self) -> bool {
        self.routes.values().all(|route| route.queued.is_empty())
            && self.lobby.links.values().all(|link| link.is_flushed())
    }

    /// Stops listening and says goodbye on every connection. The peers then close them.
    pub fn say_bye(&mut self) {
        self.lobby.stop_listening();
        self.routes.values_mut().for_each(|route| route.gone = true);
        self.lobby.links.retain(|_, link| link.has_proved_itself());
        let bye = wire::encode(&Message::Bye);
        for link in self.lobby.links.values_mut() {
            link.send(bye.clone());
            if link.is_flushed() {
                link.stop_writing();
            }
        }
    }

    pub fn connections(&self) -> usize {
        self.lobby.links.len()
    }

    pub fn close(&mut self) {
        self.lobby.stop_listening();
        self.lobby.links.clear();
    }
}
