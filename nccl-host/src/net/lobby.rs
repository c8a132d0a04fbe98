//! A listener and its connections, of which only so many may be unproven at once.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, ErrorKind},
    net::SocketAddr,
};

use mio::{Interest, Registry, Token, net::TcpListener};

use super::{Identity, Link};

/// Beyond this many unproven connections the oldest is closed. A member that is hit dials again.
const UNPROVEN: usize = 128;

pub(crate) struct Lobby {
    pub me: Identity,
    pub links: HashMap<Token, Link>,
    listener: Option<TcpListener>,
    registry: Registry,
    unproven: BTreeSet<Token>,
    next_token: usize,
    /// Accepting failed, perhaps for lack of descriptors, and is tried again on the next pass.
    stalled: bool,
}

impl Lobby {
    const LISTENER: Token = Token(0);
    /// Tokens that the owner may use for other things.
    pub const SPARE: [Token; 2] = [Token(1), Token(2)];

    pub fn new(me: Identity, mut listener: TcpListener, registry: &Registry) -> io::Result<Self> {
        registry.register(&mut listener, Self::LISTENER, Interest::READABLE)?;
        Ok(Self {
            me,
            links: HashMap::new(),
            listener: Some(listener),
            registry: registry.try_clone()?,
            unproven: BTreeSet::new(),
            next_token: 1 + Self::SPARE.len(),
            stalled: false,
        })
    }

    fn token(&mut self) -> Token {
        self.next_token += 1;
        Token(self.next_token)
    }

    pub fn dial(&mut self, address: SocketAddr, rank: usize) -> io::Result<Token> {
        let token = self.token();
        self.links
            .insert(token, Link::dial(address, rank, &self.registry, token)?);
        Ok(token)
    }

    /// Accepts a batch of connections if `ready` names the listener. Call it after the links in
    /// `ready` were read, so that none is closed while its proof is waiting.
    pub fn admit(&mut self, ready: &[Token]) {
        if !std::mem::take(&mut self.stalled) && !ready.contains(&Self::LISTENER) {
            return;
        }
        let links = &self.links;
        self.unproven
            .retain(|token| links.get(token).is_some_and(|link| link.peer().is_none()));
        for _ in 0..UNPROVEN / 4 {
            let token = self.token();
            let Some(listener) = &self.listener else {
                return;
            };
            let accepted = listener.accept();
            match accepted.and_then(|(stream, _)| Link::accept(stream, &self.registry, token)) {
                Ok(link) => {
                    self.links.insert(token, link);
                    self.unproven.insert(token);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.stalled = true;
                    return tracing::warn!(%error, "cannot accept a connection");
                }
            }
            if self.unproven.len() > UNPROVEN
                && let Some(oldest) = self.unproven.pop_first()
            {
                self.links.remove(&oldest);
            }
        }
        // More may be waiting: registering again makes the next poll say so.
        if let Some(listener) = &mut self.listener {
            let _ = self
                .registry
                .reregister(listener, Self::LISTENER, Interest::READABLE);
        }
    }

    pub fn stop_listening(&mut self) {
        self.listener = None;
    }
}
