//! Which address and port to listen on.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

use mio::net::TcpListener;
use socket2::{Domain, Socket, Type};

use super::Secret;
use crate::{Error, vars::Vars};

const IFNAME: &str = "NCCL_SOCKET_IFNAME";
const FAMILY: &str = "NCCL_SOCKET_FAMILY";
const PORT_RANGE: &str = "NCCL_RS_PORT_RANGE";
/// NCCL's own order of preference.
const DEFAULT_FILTERS: [&str; 5] = ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"];

/// The user's choice of interface, address family and ports.
#[derive(Clone, Debug)]
pub(crate) struct Network {
    filter: Option<String>,
    ipv6: Option<bool>,
    pub ports: Option<RangeInclusive<u16>>,
}

impl Network {
    pub fn new(vars: &Vars) -> Result<Self, Error> {
        let ipv6 = match vars.get(FAMILY) {
            Some("AF_INET") => Some(false),
            Some("AF_INET6") => Some(true),
            // As in NCCL, anything else leaves the choice open.
            _ => None,
        };
        let ports = vars.get(PORT_RANGE).map(parse_ports).transpose()?;
        Ok(Self {
            filter: vars.get(IFNAME).map(str::to_owned),
            ipv6,
            ports,
        })
    }

    pub fn loopback(&self) -> IpAddr {
        match self.ipv6 {
            Some(true) => Ipv6Addr::LOCALHOST.into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        }
    }

    /// The address at which other hosts reach this one.
    pub fn public_address(&self, prefer_ipv6: bool) -> Result<IpAddr, Error> {
        let all = if_addrs::get_if_addrs().map_err(Error::io("list the network interfaces"))?;
        let usable = all.iter().filter(|found| {
            // A link-local IPv6 address means nothing without this host's own interface number.
            (found.is_oper_up() || found.is_loopback())
                && !(found.ip().is_ipv6() && found.is_link_local())
        });
        let usable: Vec<_> = usable
            .map(|found| (found.name.as_str(), found.ip()))
            .collect();
        self.choose(&usable, prefer_ipv6)
    }

    fn choose(&self, usable: &[(&str, IpAddr)], prefer_ipv6: bool) -> Result<IpAddr, Error> {
        let best = |filter: &str| {
            let allowed = usable.iter().filter(|(name, ip)| {
                matches(filter, name) && self.ipv6.is_none_or(|ipv6| ipv6 == ip.is_ipv6())
            });
            allowed
                .map(|(_, ip)| *ip)
                .min_by_key(|ip| ip.is_ipv6() != prefer_ipv6)
        };
        let chosen = match &self.filter {
            Some(filter) => best(filter),
            None => DEFAULT_FILTERS.into_iter().find_map(best),
        };
        chosen.ok_or_else(|| {
            let found: Vec<_> = usable
                .iter()
                .map(|(name, ip)| format!("{name} {ip}"))
                .collect();
            let variable = if self.filter.is_some() {
                IFNAME
            } else {
                FAMILY
            };
            let problem = format!(
                "matches none of this host's interfaces: {}",
                found.join(", ")
            );
            Error::environment(variable, problem)
        })
    }

    /// Listens on any allowed port of `ip`.
    pub fn listen(&self, ip: IpAddr) -> Result<(TcpListener, SocketAddr), Error> {
        match &self.ports {
            None => listen_on_first_free(ip, [0]),
            Some(ports) => {
                let start = Secret::random().label("port") as usize % ports.len();
                listen_on_first_free(ip, ports.clone().cycle().skip(start).take(ports.len()))
            }
        }
    }
}

/// The address that this process's environment picks for other hosts to reach it at.
pub fn public_address() -> Result<IpAddr, Error> {
    Network::new(&Vars::of_this_process())?.public_address(false)
}

pub(crate) fn listen_on_first_free(
    ip: IpAddr,
    ports: impl IntoIterator<Item = u16>,
) -> Result<(TcpListener, SocketAddr), Error> {
    let mut tried = 0;
    for port in ports {
        let address = SocketAddr::new(ip, port);
        match listen(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => tried += 1,
            outcome => return outcome.map_err(Error::io(format_args!("listen on {address}"))),
        }
    }
    let action = format!("listen on {ip}: {tried} ports tried, see {PORT_RANGE}");
    Err(Error::io(action)(ErrorKind::AddrInUse.into()))
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // On Windows the same option would let two listeners share a port.
    socket.set_reuse_address(cfg!(unix))?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    let listener = TcpListener::from_std(socket.into());
    let bound = listener.local_addr()?;
    Ok((listener, bound))
}

/// NCCL's syntax: a list of prefixes; a leading `^` negates it, and then `=` asks for whole names.
fn matches(filter: &str, name: &str) -> bool {
    let (negated, filter) = filter
        .strip_prefix('^')
        .map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter
        .strip_prefix('=')
        .map_or((false, filter), |rest| (true, rest));
    let mut entries = filter
        .split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty());
    negated
        != entries.any(|entry| {
            if exact {
                name == entry
            } else {
                name.starts_with(entry)
            }
        })
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, Error> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if 0 < low && low <= high => Ok(low..=high),
        _ => Err(Error::environment(
            PORT_RANGE,
            format!("is {text:?}, not a range of ports such as 20000-20999"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(vars: &[(&str, &str)]) -> Result<String, Error> {
        let host = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth10", "2001:db8::1"),
            ("eth10", "192.0.2.10"),
            ("eth1", "192.0.2.1"),
        ];
        let host = host.map(|(name, ip)| (name, ip.parse().unwrap()));
        Ok(Network::new(&Vars::new(vars.iter().copied()))?
            .choose(&host, false)?
            .to_string())
    }

    #[test]
    fn interfaces_are_chosen_as_nccl_does() {
        assert_eq!(choose(&[]).unwrap(), "192.0.2.10");
        assert_eq!(choose(&[(IFNAME, " ")]).unwrap(), "192.0.2.10");
        assert_eq!(choose(&[(IFNAME, "eth1")]).unwrap(), "192.0.2.10");
        assert_eq!(choose(&[(IFNAME, "=eth1")]).unwrap(), "192.0.2.1");
        assert_eq!(choose(&[(IFNAME, "^lo, eth")]).unwrap(), "172.17.0.1");
        assert_eq!(
            choose(&[(IFNAME, "^=lo,docker0,eth10")]).unwrap(),
            "192.0.2.1"
        );
        assert_eq!(choose(&[(FAMILY, "AF_INET6")]).unwrap(), "2001:db8::1");
        let error = choose(&[(IFNAME, "wlan")]).unwrap_err().to_string();
        assert!(
            error.contains(IFNAME) && error.contains("eth1 192.0.2.1"),
            "{error}"
        );
    }

    #[test]
    fn port_ranges_are_checked() {
        assert_eq!(parse_ports("100 - 200").unwrap(), 100..=200);
        assert_eq!(parse_ports("100").unwrap(), 100..=100);
        for bad in ["200-100", "0-5", "1-70000", "many"] {
            assert!(parse_ports(bad).is_err(), "{bad}");
        }
    }
}
