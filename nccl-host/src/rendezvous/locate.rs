//! From what a launcher says to a meeting point, which rank 0 opens.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Deadline, Invitation,
    door::{Door, knock},
    open,
};
use crate::{
    Error, Placement, UniqueId,
    net::{Network, Secret, listen_on_first_free},
    placement::Address,
};

/// Below Linux's ephemeral ports, NCCL's RAS port and torchrun's defaults.
const DEFAULT_PORTS: RangeInclusive<u16> = 20000..=27999;
/// How many ports rank 0 may find taken.
const CANDIDATES: usize = 16;

/// One of the meetings of a launcher's job.
#[derive(Clone)]
pub(crate) struct Occasion {
    pub placement: Placement,
    pub secret: Secret,
}

impl Occasion {
    /// Tells apart the meetings of a job that makes several comms.
    pub fn next(placement: &Placement) -> Self {
        /// A job, a rank, and which of its starts this is.
        type Process = ([u8; 32], usize, usize);
        static MEETINGS: Mutex<BTreeMap<Process, u64>> = Mutex::new(BTreeMap::new());
        let mut meetings = MEETINGS.lock();
        let count = meetings
            .entry((placement.job.0, placement.rank, placement.restarts))
            .or_default();
        *count += 1;
        Self {
            placement: placement.clone(),
            secret: placement.job.derive(&[&count.to_le_bytes()]),
        }
    }

    pub fn locate(&self, deadline: Deadline) -> Result<Invitation, Error> {
        let Placement { rank, network, .. } = &self.placement;
        if self.placement.size == 1 {
            return Ok((&UniqueId::open(network, network.loopback())?).into());
        }
        match &self.placement.address {
            None => on_this_host(self.secret, *rank, network, deadline),
            Some(address) => across_hosts(self.secret, *rank, address, network),
        }
    }

    fn secret_of_return(&self, job_rank: usize) -> Secret {
        let job_rank = (job_rank as u64).to_le_bytes();
        self.secret.derive(&[b"return", &job_rank])
    }

    /// Opens a meeting point for this restarted rank and one of the job's ranks. It is on this
    /// rank's own host, whose address the others have, since any of theirs may be gone.
    pub fn announce_return(&self, deadline: Deadline) -> Result<Invitation, Error> {
        let Placement { rank, network, .. } = &self.placement;
        let secret = self.secret_of_return(*rank);
        let Some(first) = &self.placement.address else {
            return on_this_host(secret, 0, network, deadline);
        };
        let prefer_ipv6 = resolve(first).is_ok_and(|ips| ips.first().is_some_and(IpAddr::is_ipv6));
        let own = Address {
            host: network.public_address(prefer_ipv6)?.to_string(),
            port: None,
        };
        across_hosts(secret, 0, &own, network)
    }

    /// Where `job_rank`, which was last at `ip`, may have announced its return.
    pub fn places_of_return(
        &self,
        job_rank: usize,
        ip: IpAddr,
        limit: Duration,
    ) -> Vec<Invitation> {
        let secret = self.secret_of_return(job_rank);
        let at = |port| {
            Invitation::from(&UniqueId {
                address: SocketAddr::new(ip, port),
                secret,
            })
        };
        if self.placement.address.is_some() {
            let ports = candidate_ports(secret, &self.placement.network);
            return ports.into_iter().map(at).collect();
        }
        let id = knock(secret.label("door"), limit).ok().flatten();
        Vec::from_iter(id.map(|id| Invitation {
            already_open: true,
            ..invite(secret, &id)
        }))
    }
}

/// The door's id alone admits nobody: it takes the launcher's secret as well.
fn invite(job: Secret, id: &UniqueId) -> Invitation {
    Invitation {
        secret: job.derive(&[&id.secret.0]),
        already_open: false,
        ..id.into()
    }
}

fn resolve(address: &Address) -> Result<Vec<IpAddr>, Error> {
    let resolved = (address.host.as_str(), 0).to_socket_addrs();
    let resolved = resolved.map_err(Error::io(format_args!("resolve {:?}", address.host)))?;
    Ok(resolved.map(|found| found.ip()).collect())
}

fn on_this_host(
    job: Secret,
    rank: usize,
    network: &Network,
    deadline: Deadline,
) -> Result<Invitation, Error> {
    let name = job.label("door");
    if rank == 0 {
        let (listener, address) = network.listen(network.loopback())?;
        let id = UniqueId {
            address,
            secret: Secret::random(),
        };
        let invitation = invite(job, &id);
        let door = Door::open(name, id).map_err(Error::io(
            "open the job's socket, which only its one rank 0 may do",
        ))?;
        open(listener, invitation.secret, Some(door))?;
        return Ok(invitation);
    }
    while let Some(left) = deadline.left() {
        match knock(name, left).map_err(Error::io("ask rank 0 for the meeting point"))? {
            Some(id) => return Ok(invite(job, &id)),
            None => thread::sleep(deadline.pause()),
        }
    }
    Err(deadline.missed_by(vec![0]))
}

fn across_hosts(
    job: Secret,
    rank: usize,
    address: &Address,
    network: &Network,
) -> Result<Invitation, Error> {
    let ips = resolve(address)?;
    let mut ports = address
        .port
        .map_or_else(|| candidate_ports(job, network), |port| vec![port]);
    if rank == 0 {
        // A name may mean another of this host's addresses to the other hosts than it does here.
        let ip = address
            .host
            .parse()
            .unwrap_or(match ips.iter().any(IpAddr::is_ipv6) {
                true => Ipv6Addr::UNSPECIFIED.into(),
                false => Ipv4Addr::UNSPECIFIED.into(),
            });
        let (listener, bound) = listen_on_first_free(ip, ports)?;
        open(listener, job, None)?;
        ports = vec![bound.port()];
    }
    let on_port = |port| ips.iter().map(move |&ip| SocketAddr::new(ip, port));
    let addresses = ports.into_iter().flat_map(on_port).collect();
    Ok(Invitation {
        addresses,
        secret: job,
        already_open: false,
        local: false,
    })
}

/// The ports that every rank of a job works out alike.
fn candidate_ports(job: Secret, network: &Network) -> Vec<u16> {
    let ports = network.ports.clone().unwrap_or(DEFAULT_PORTS);
    let count = ports.len();
    let start = (job.label("port") % count as u64) as usize;
    ports
        .cycle()
        .skip(start)
        .take(CANDIDATES.min(count))
        .collect()
}
