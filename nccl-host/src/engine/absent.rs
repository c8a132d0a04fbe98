//! Comms that this rank has closed or has yet to make, to which other ranks still write.

use super::{Circle, Engine, members_of, notices};
use crate::wire::{Body, Id, Message};

/// How many closed comms and families are still answered for.
const TOMBSTONES: usize = 1024;
/// How many messages are kept for comms that this rank has yet to make.
const EARLY: usize = 1 << 14;

impl Engine {
    pub(super) fn close(&mut self, id: Id) {
        let Some(comm) = self.comms.remove(&id) else {
            return;
        };
        let notices = notices(&comm.circle, &self.families[&comm.family].circle);
        // First, or a rank that has yet to hear the decision would strike this one off.
        let decided = comm.recovery.and_then(|recovery| recovery.decided);
        let decided = decided.map(|ballot| Body::Decided(Box::new(ballot)));
        let closed = Body::Closed {
            went_on: comm.went_on,
        };
        self.bury(&comm.circle, notices, decided.into_iter().chain([closed]));
        // A callback may own a channel, whose `Drop` takes the lock.
        self.cx.chores.push(Box::new(move || drop(comm.callbacks)));

        if members_of(&self.comms, comm.family).is_empty()
            && let Some(family) = self.families.remove(&comm.family)
        {
            self.bury(
                &family.circle,
                Vec::new(),
                [Body::Closed { went_on: false }],
            );
        }
    }

    /// Says the `last_words`, and keeps them with the `replies` for ranks that write later.
    fn bury(
        &mut self,
        circle: &Circle,
        mut replies: Vec<Message>,
        last_words: impl IntoIterator<Item = Body>,
    ) {
        let id = circle.id;
        for message in last_words.into_iter().map(|body| Message::To(id, body)) {
            circle.tell_acquaintances(&mut self.cx, message.clone());
            replies.push(message);
        }
        if self.tombstones.len() == TOMBSTONES {
            self.tombstones.pop_front();
        }
        self.tombstones.push_back((id, replies));
    }

    pub(super) fn deliver_to_absent(&mut self, id: Id, job_rank: usize, body: Body) {
        match self.tombstones.iter().find(|(closed, _)| *closed == id) {
            // Answering these could go back and forth between two tombstones.
            Some(_) if matches!(body, Body::Closed { .. } | Body::Decided(_)) => {}
            Some((_, replies)) => {
                let is_alarm = matches!(body, Body::Failed(_));
                let skipped = if is_alarm { replies.len() - 1 } else { 0 };
                for reply in &replies[skipped..] {
                    self.cx.send([job_rank], reply.clone());
                }
            }
            None => {
                if self.early.len() == EARLY {
                    self.early.pop_front();
                }
                self.early.push_back((id, job_rank, body));
            }
        }
    }
}
