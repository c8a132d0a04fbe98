//! Messages between ranks, in this process or another on the same machine.

mod socket;

use crate::handles;
use crate::wait::{Watched, until};
use parking_lot::Mutex;
use socket::Receipt;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

static MAILBOXES: Mutex<BTreeMap<u64, Weak<Mailbox>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub process: u64,
    pub mailbox: u64,
}

/// What a message is for. Calls that do not match wait on different lanes, and so hang.
#[derive(Clone, Copy)]
pub enum Topic {
    Closed,
    Join,
    Barrier,
    Split,
    Shrink,
    Window,
    DevComm,
    Connect,
    ConnectSend,
    ConnectReceive,
    Collective,
    Data,
    DataTaken,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane(u64);

impl Topic {
    pub fn lane(self, sequence: u64) -> Lane {
        Lane(sequence << 8 | self as u64)
    }
}

/// A peer died, or freed its comm, before it sent what was waited for.
#[derive(Clone, Copy)]
pub struct Lost;

pub struct Mailbox {
    pub address: Address,
    inbox: Watched<Inbox>,
    contacts: Mutex<BTreeSet<Address>>,
}

#[derive(Default)]
struct Inbox {
    messages: BTreeMap<(Address, Lane), VecDeque<Vec<u8>>>,
    closed: BTreeSet<Address>,
}

impl Inbox {
    fn take(&mut self, key: (Address, Lane)) -> Option<Vec<u8>> {
        let mut queue = self.messages.remove(&key)?;
        let message = queue.pop_front();
        if !queue.is_empty() {
            self.messages.insert(key, queue);
        }
        message
    }
}

fn deliver(from: Address, to: u64, lane: Lane, message: Vec<u8>) {
    let Some(mailbox) = MAILBOXES.lock().get(&to).and_then(Weak::upgrade) else {
        return;
    };
    mailbox
        .inbox
        .update(|inbox| match lane == Topic::Closed.lane(0) {
            true => _ = inbox.closed.insert(from),
            false => inbox
                .messages
                .entry((from, lane))
                .or_default()
                .push_back(message),
        });
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        MAILBOXES.lock().remove(&self.address.mailbox);
    }
}

impl Mailbox {
    pub fn open() -> Arc<Self> {
        let address = Address {
            process: socket::this_process(),
            mailbox: handles::fresh() as u64,
        };
        let mailbox = Arc::new(Self {
            address,
            inbox: Watched::default(),
            contacts: Mutex::default(),
        });
        MAILBOXES
            .lock()
            .insert(address.mailbox, Arc::downgrade(&mailbox));
        mailbox
    }

    /// Tells everyone that this mailbox has written to that nothing more will come.
    pub fn close(&self) {
        MAILBOXES.lock().remove(&self.address.mailbox);
        let contacts = std::mem::take(&mut *self.contacts.lock());
        for contact in contacts {
            self.send(contact, Topic::Closed.lane(0), Vec::new());
        }
    }

    /// Never blocks.
    pub fn send(&self, to: Address, lane: Lane, message: Vec<u8>) -> Receipt {
        self.contacts.lock().insert(to);
        if to.process != self.address.process {
            return socket::send(self.address, to, lane, message);
        }
        deliver(self.address, to.mailbox, lane, message);
        Receipt::default()
    }

    /// The oldest message of some sender, on any lane.
    pub async fn receive_any(&self) -> (Address, Vec<u8>) {
        let take_first = |inbox: &mut Inbox| {
            let key = *inbox.messages.keys().next()?;
            Some((key.0, inbox.take(key)?))
        };
        until(|| self.inbox.watch(take_first)).await
    }

    pub async fn receive(&self, from: Address, lane: Lane) -> Result<Vec<u8>, Lost> {
        Ok(self.receive_from_each(&[from], lane).await?.remove(0))
    }

    async fn receive_from_each(
        &self,
        senders: &[Address],
        lane: Lane,
    ) -> Result<Vec<Vec<u8>>, Lost> {
        senders
            .iter()
            .for_each(|sender| socket::notice_death_of(sender.process));
        let mut messages = Vec::new();
        let mut check = |dead: &BTreeSet<u64>, inbox: &mut Inbox| {
            while let Some(message) = senders
                .get(messages.len())
                .and_then(|&from| inbox.take((from, lane)))
            {
                messages.push(message);
            }
            let missing = &senders[messages.len()..];
            let is_lost = |from: &Address| {
                (dead.contains(&from.process) || inbox.closed.contains(from))
                    && !inbox.messages.contains_key(&(*from, lane))
            };
            if missing.is_empty() {
                return Some(Ok(std::mem::take(&mut messages)));
            }
            let any_gone = !dead.is_empty() || !inbox.closed.is_empty();
            (any_gone && missing.iter().any(is_lost)).then_some(Err(Lost))
        };
        until(|| socket::DEAD.watch(|dead| self.inbox.watch(|inbox| check(dead, inbox)))).await
    }

    /// Sends `mine` to the first of `members`, which turns everyone's message into a reply for
    /// each. A star needs one connection a rank. If `answer` gives `None`, everyone hangs.
    pub async fn exchange(
        &self,
        members: &[Address],
        lane: Lane,
        mine: Vec<u8>,
        answer: impl FnOnce(Vec<Vec<u8>>) -> Option<Vec<Vec<u8>>>,
    ) -> Result<Vec<u8>, Lost> {
        // Replies have their own lane, since the hub also writes to itself.
        let reply_lane = Lane(lane.0 | 0x80);
        self.send(members[0], lane, mine);
        if self.address == members[0] {
            let gathered = self.receive_from_each(members, lane).await;
            let complete = gathered.is_ok();
            let Some(replies) =
                gathered.map_or_else(|Lost| Some(vec![Vec::new(); members.len()]), answer)
            else {
                return std::future::pending().await;
            };
            let reply = |(&to, body)| self.send(to, reply_lane, append(body, &[complete.into()]));
            for receipt in members.iter().zip(replies).map(reply).collect::<Vec<_>>() {
                receipt.flushed().await;
            }
        }
        let mut reply = self.receive(members[0], reply_lane).await?;
        if detach(&mut reply) == [1] {
            Ok(reply)
        } else {
            Err(Lost)
        }
    }

    /// Gives every member everyone's words.
    pub async fn all_gather<const N: usize>(
        &self,
        members: &[Address],
        lane: Lane,
        mine: [u64; N],
    ) -> Result<Vec<[u64; N]>, Lost> {
        let to_all = |each: Vec<Vec<u8>>| Some(vec![each.concat(); each.len()]);
        Ok(rows(
            &self
                .exchange(members, lane, append(Vec::new(), &mine), to_all)
                .await?,
        ))
    }

    pub async fn barrier(&self, members: &[Address], lane: Lane) -> Result<(), Lost> {
        self.exchange(members, lane, Vec::new(), Some)
            .await
            .map(drop)
    }
}

/// Puts words at the end of a message, where they cost no copy of its body.
pub fn append(mut message: Vec<u8>, words: &[u64]) -> Vec<u8> {
    words
        .iter()
        .for_each(|word| message.extend_from_slice(&word.to_ne_bytes()));
    message
}

/// Takes off the words that `append` put on.
pub fn detach<const N: usize>(message: &mut Vec<u8>) -> [u64; N] {
    rows(&message.split_off(message.len() - 8 * N))[0]
}

pub fn rows<const N: usize>(bytes: &[u8]) -> Vec<[u64; N]> {
    let row = |words: &[[u8; 8]]| std::array::from_fn(|index| u64::from_ne_bytes(words[index]));
    bytes.as_chunks().0.chunks_exact(N).map(row).collect()
}
