//! The host's network and its limits on memory.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statvfs::statvfs;

use super::child::{doing, found};
use super::report::{Finding, size};

const SHARED_MEMORY: &str = "/dev/shm";
const ENOUGH_SHARED_MEMORY: u64 = 512 << 20;

pub fn check_network() -> Result<()> {
    doing("listing the network interfaces");
    let interfaces = if_addrs::get_if_addrs()?;
    for interface in &interfaces {
        let up = interface.is_oper_up() || interface.is_loopback();
        let state = if up { "" } else { " (down)" };
        let (name, ip) = (&interface.name, interface.ip());
        found(Finding::note(format!("{name}: {ip}{state}")));
    }
    found(match nccl_host::public_address() {
        Ok(ip) if ip.is_loopback() => Finding::note(format!(
            "ranks listen on {ip}, which no other host can reach"
        ))
        .remedy("for a job on several hosts, name an interface in NCCL_SOCKET_IFNAME"),
        Ok(ip) => Finding::ok(format!("other hosts are told to reach this one at {ip}")),
        Err(error) => Finding::problem(error, "correct or unset that variable"),
    });

    doing("listing the InfiniBand ports");
    let ports = rdma_ports();
    if ports.is_empty() {
        found(Finding::note(
            "no InfiniBand or RoCE device, so hosts talk over TCP unless a plugin has a network",
        ));
    }
    for port in ports {
        let [layer, state, rate] = ["link_layer", "state", "rate"]
            .map(|name| fs::read_to_string(port.join(name)).unwrap_or_default());
        let text = [layer.trim(), state.trim(), rate.trim()].join(", ");
        found(Finding::note(format!("{}: {text}", port.display())));
    }
    Ok(())
}

fn rdma_ports() -> Vec<PathBuf> {
    let children = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    };
    let mut ports: Vec<_> = children("/sys/class/infiniband".into())
        .flat_map(|device| children(device.join("ports")))
        .collect();
    ports.sort();
    ports
}

pub fn check_limits() -> Result<()> {
    doing("reading the limits");
    let free = tempfile::tempfile_in(SHARED_MEMORY).and_then(|_| {
        let space = statvfs(SHARED_MEMORY)?;
        Ok(space
            .blocks_available()
            .saturating_mul(space.fragment_size()))
    });
    found(match free {
        Ok(free) => shared_memory(free),
        Err(error) => Finding::warning(
            format!("cannot write to {SHARED_MEMORY}: {error}"),
            format!("mount a tmpfs of mode 1777 on {SHARED_MEMORY}"),
        ),
    });
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    found(locked_memory(limit, !rdma_ports().is_empty()));
    Ok(())
}

fn shared_memory(free: u64) -> Finding {
    let text = format!("shared memory: {} free in {SHARED_MEMORY}", size(free));
    if free >= ENOUGH_SHARED_MEMORY {
        return Finding::ok(text);
    }
    Finding::warning(
        format!("{text}, which several ranks may use up"),
        "clear or enlarge it; for a container, `docker run --shm-size=1g`",
    )
}

fn locked_memory(limit: u64, has_rdma: bool) -> Finding {
    let text = format!("locked memory: at most {}", size(limit));
    match (limit, has_rdma) {
        (RLIM_INFINITY, _) => Finding::ok("locked memory: unlimited"),
        (_, false) => Finding::note(format!("{text}, which matters with InfiniBand or RoCE")),
        (_, true) => Finding::warning(
            format!("{text}, so registering memory with InfiniBand or RoCE may fail"),
            "`ulimit -l unlimited`, after raising memlock in /etc/security/limits.conf; for a \
             container, `docker run --ulimit memlock=-1`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(finding: Finding) -> serde_json::Value {
        serde_json::to_value(finding).unwrap()["level"].take()
    }

    #[test]
    fn a_containers_default_limits_are_warned_of() {
        assert_eq!(level(shared_memory(64 << 20)), "warning");
        assert_eq!(level(shared_memory(1 << 30)), "ok");
        assert_eq!(level(locked_memory(8 << 20, true)), "warning");
        assert_eq!(level(locked_memory(8 << 20, false)), "note");
        assert_eq!(level(locked_memory(RLIM_INFINITY, true)), "ok");
    }
}
