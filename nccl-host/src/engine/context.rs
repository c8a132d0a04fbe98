//! The engine's view of the world: the time, its peers' fates, and what it wants done.

use std::{collections::HashMap, sync::Arc, time::Duration};

use crate::{net::Loss, wire::Message};

/// Time since the node started, less any time for which this process was stopped.
pub(crate) type Time = Duration;
/// Work that must run with no lock held.
pub(crate) type Chore = Box<dyn FnOnce() + Send>;

pub(crate) struct Letter {
    /// Job ranks, which may include this one.
    pub to: Vec<usize>,
    pub message: Message,
    /// False if the message is not worth a new connection.
    pub dial: bool,
}

#[derive(Default)]
pub(super) struct Peer {
    /// When a ping was sent that nothing has followed.
    pub asked: Option<Time>,
    /// How it was first lost, unless it has been reached since.
    pub loss: Option<Loss>,
    /// It is proven to have ended.
    pub gone: bool,
}

#[derive(Default)]
pub(crate) struct Context {
    pub now: Time,
    pub outbox: Vec<Letter>,
    pub chores: Vec<Chore>,
    /// Each thread that is writing a flight record holds a clone.
    pub writers: Arc<()>,
    /// By job rank.
    pub(super) peers: HashMap<usize, Peer>,
}

impl Context {
    pub(super) fn send(&mut self, to: impl IntoIterator<Item = usize>, message: Message) {
        let to: Vec<usize> = to.into_iter().collect();
        if !to.is_empty() {
            self.outbox.push(Letter {
                to,
                message,
                dial: true,
            });
        }
    }

    /// Pings those that have no ping outstanding.
    pub(super) fn ping(&mut self, job_ranks: impl IntoIterator<Item = usize>) {
        let mut to = Vec::new();
        for job_rank in job_ranks {
            let peer = self.peers.entry(job_rank).or_default();
            if peer.asked.is_none() && !peer.gone {
                peer.asked = Some(self.now);
                to.push(job_rank);
            }
        }
        self.send(to, Message::Ping);
    }

    /// Since when a ping has gone unanswered.
    pub(super) fn asked(&self, job_rank: usize) -> Option<Time> {
        self.peers.get(&job_rank)?.asked
    }

    pub(super) fn is_gone(&self, job_rank: usize) -> bool {
        self.peers.get(&job_rank).is_some_and(|peer| peer.gone)
    }

    pub(super) fn loss(&self, job_rank: usize) -> Option<Loss> {
        self.peers.get(&job_rank)?.loss
    }

    pub(super) fn since(&self, time: Time) -> Duration {
        self.now.saturating_sub(time)
    }
}
