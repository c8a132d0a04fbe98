//! The first channel of a job.

use std::sync::Arc;

use super::{BRIEFLY, Channel};
use crate::{
    Error, Options, Placement, UniqueId,
    engine::{Kin, Roster},
    net::{Identity, Network, Secret, allow_connections},
    node::Node,
    rendezvous::{self, Admission, Deadline, Directory, Host, Invitation, Occasion, check_rank},
    vars::Vars,
};

impl Channel {
    /// Meets the other ranks at `id`'s meeting point. Every rank of the job must call it.
    #[track_caller]
    pub fn join(id: &UniqueId, rank: usize, size: usize, o: &Options) -> Result<Self, Error> {
        check_rank(rank, size)?;
        let network = Network::new(&Vars::of_this_process())?;
        let (invitation, deadline) = (Invitation::from(id), Deadline::after(o.timeout));
        Self::enter(
            rendezvous::attend(&invitation, &network, rank, size, deadline)?,
            o,
        )
    }

    /// Meets the other ranks that the launcher started. A job may do so several times, in the
    /// same order on all ranks.
    #[track_caller]
    pub fn from_placement(p: &Placement, o: &Options) -> Result<Self, Error> {
        check_rank(p.rank, p.size)?;
        let deadline = Deadline::after(o.timeout);
        let occasion = Occasion::next(p);
        let invitation = occasion.locate(deadline)?;
        let admission = rendezvous::attend(&invitation, &p.network, p.rank, p.size, deadline)?;
        let mut channel = Self::enter(admission, o)?;
        channel.origin = Some(occasion);
        Ok(channel)
    }

    /// The channels of a job whose ranks are all in this process, in rank order.
    pub fn in_process(size: usize, o: &Options) -> Result<Vec<Self>, Error> {
        check_rank(0, size)?;
        let network = Network::new(&Vars::of_this_process())?;
        let ip = network.loopback();
        allow_connections(size.saturating_mul(2 * size));
        let listeners = (0..size)
            .map(|_| network.listen(ip))
            .collect::<Result<Vec<_>, _>>()?;
        let ranks = listeners
            .iter()
            .map(|(_, address)| (0, address.port()))
            .collect();
        let secret = Secret::random();
        let directory = Directory {
            salt: secret,
            hosts: vec![Host::this_one(ip)],
            ranks,
        };
        let start = |(rank, (listener, _))| {
            let (me, directory) = (Identity { secret, rank }, directory.clone());
            Self::start(
                Admission {
                    me,
                    listener,
                    directory,
                },
                |directory| Roster::new(&o.name, rank, (0..size).collect(), directory),
                o,
            )
        };
        let channels = listeners
            .into_iter()
            .enumerate()
            .map(start)
            .collect::<Result<Vec<_>, _>>()?;
        channels.iter().for_each(Self::await_connections);
        Ok(channels)
    }

    /// The channel of a comm whose other ranks have none. It keeps this rank's calls, deadlines
    /// and failure, and talks to nobody: what needs a peer gives [`Error::Borrowed`].
    pub fn borrowed(rank: usize, size: usize, o: &Options) -> Result<Self, Error> {
        check_rank(rank, size)?;
        let network = Network::new(&Vars::of_this_process())?;
        let (listener, address) = network.listen(network.loopback())?;
        let secret = Secret::random();
        let admission = Admission {
            me: Identity { secret, rank },
            listener,
            directory: Directory {
                salt: secret,
                hosts: vec![Host::this_one(address.ip())],
                ranks: vec![(0, address.port()); size],
            },
        };
        Self::start(
            admission,
            |directory| Roster::borrowed(&o.name, rank, directory),
            o,
        )
    }

    #[track_caller]
    pub(super) fn enter(admission: Admission, o: &Options) -> Result<Self, Error> {
        let (rank, all) = (admission.me.rank, 0..admission.directory.size());
        let roster = |directory| Roster::new(&o.name, rank, all.collect(), directory);
        let channel = Self::start(admission, roster, o)?;
        // Nobody, least of all the meeting point's owner, may leave before all have their verdict.
        channel.all_gather("join", &[])?;
        channel.await_connections();
        Ok(channel)
    }

    pub(super) fn start(
        Admission {
            me,
            listener,
            directory,
        }: Admission,
        roster: impl FnOnce(Arc<Directory>) -> Arc<Roster>,
        o: &Options,
    ) -> Result<Self, Error> {
        let directory = Arc::new(directory);
        let roster = roster(directory.clone());
        if !roster.is_borrowed {
            // A rank may send to any other.
            allow_connections(directory.size());
        }
        let id = me.secret.label("comm");
        Node::start(me, listener, directory, |node| {
            Self::open(node, id, Kin::First, roster, o)
        })
    }

    pub(super) fn await_connections(&self) {
        self.node
            .wait_at_most(BRIEFLY, |engine| engine.is_connected(self.id));
    }
}
