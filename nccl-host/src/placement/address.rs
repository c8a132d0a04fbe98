//! Where rank 0 of a job on several hosts is.

use std::net::IpAddr;

use super::{ADDR, Launcher};
use crate::{Error, vars::Vars};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    pub host: String,
    /// `None` lets the ranks work one out from the job's identity.
    pub port: Option<u16>,
}

pub(super) fn of_rank_0(launcher: Launcher, vars: &Vars) -> Result<Option<Address>, Error> {
    if let Some(text) = vars.get(ADDR) {
        let problem = || format!("is {text:?}, not HOST, HOST:PORT or [IPV6]:PORT");
        return parse(text)
            .map(Some)
            .ok_or_else(|| Error::environment(ADDR, problem()));
    }
    let host = match launcher {
        // MASTER_PORT is of no use: torchrun's own store listens there.
        Launcher::Torchrun => vars
            .get("MASTER_ADDR")
            .map(|host| unbracket(host).to_owned()),
        Launcher::Slurm => vars.get("SLURM_STEP_NODELIST").map(first_slurm_host),
        _ => None,
    };
    Ok(host.map(|host| Address { host, port: None }))
}

fn unbracket(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

fn parse(text: &str) -> Option<Address> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if unbracket(text).parse::<IpAddr>().is_err() => (
            host,
            Some(port.trim().parse().ok().filter(|&port| port != 0)?),
        ),
        _ => (text, None),
    };
    let host = unbracket(host.trim());
    (!host.is_empty()).then(|| Address {
        host: host.to_owned(),
        port,
    })
}

/// The first host of a list such as `rack[1-2]-gpu[08-11,15],login`.
fn first_slurm_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((before, inside)) = rest.split_once('[').filter(|(text, _)| !text.contains(','))
    {
        let (ranges, after) = inside.split_once(']').unwrap_or((inside, ""));
        host.push_str(before);
        host.extend(ranges.split([',', '-']).next());
        rest = after;
    }
    host.extend(rest.split(',').next());
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_every_usual_form() {
        for (text, host, port) in [
            ("node1", "node1", None),
            ("node1:29400", "node1", Some(29400)),
            ("192.0.2.1: 5", "192.0.2.1", Some(5)),
            ("2001:db8::1", "2001:db8::1", None),
            ("[2001:db8::1]", "2001:db8::1", None),
            ("[2001:db8::1]:7", "2001:db8::1", Some(7)),
        ] {
            assert_eq!(
                parse(text),
                Some(Address {
                    host: host.into(),
                    port
                })
            );
        }
        for bad in ["node1:", "node1:0", "node1:70000", ":5"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn slurm_lists_give_their_first_host() {
        for (list, first) in [
            ("gpu-1", "gpu-1"),
            ("a,b[1-2]", "a"),
            ("gpu[08-11,15],login", "gpu08"),
            ("rack[1-2]-gpu[3,5].ib,other[1-2]", "rack1-gpu3.ib"),
        ] {
            assert_eq!(first_slurm_host(list), first);
        }
    }
}
