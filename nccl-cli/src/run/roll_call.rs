//! The commands of a job on several hosts meet before any starts a rank, so that a slip in one
//! command line is reported at once and in the user's terms. They meet as a job of their own,
//! with one rank a host.

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nccl_cli::note;
use nccl_host::{Channel, Error, Options, Placement};
use sha2::{Digest, Sha256};

use super::hosts::{Share, random_secret};

pub struct RollCall {
    pub node: usize,
    pub nodes: usize,
    /// The ranks on this host.
    pub ranks: usize,
    pub address: String,
    /// The user's secret.
    pub secret: String,
    pub limit: Duration,
}

impl RollCall {
    /// Waits for all hosts, and checks that they describe the same job.
    pub fn attend(self) -> Result<Share> {
        let placement = self.placement().map_err(|error| self.explain(error))?;
        let _claim = (self.node == 0).then(|| self.claim_node_0()).transpose()?;
        note!(
            "node {} of {}: waiting for the others at {}",
            self.node,
            self.nodes,
            self.address
        );
        let options = Options {
            name: "nccl run".into(),
            timeout: self.limit,
            ..Options::default()
        };
        let channel =
            Channel::from_placement(&placement, &options).map_err(|error| self.explain(error))?;
        let gather = |what, mine: &[u8]| {
            let all = channel.all_gather(what, mine);
            all.map_err(|error| self.explain(error))
        };

        let counts = gather("-n", self.ranks.to_string().as_bytes())?;
        if let Some(odd) = counts.iter().position(|count| *count != counts[0]) {
            let [first, odd] = [0, odd].map(|node| {
                let count = String::from_utf8_lossy(&counts[node]);
                format!("node {node} ({}) has -n {count}", channel.host(node))
            });
            bail!("-n must be the same on every host, but {first} and {odd}");
        }

        // The salts keep apart the ranks of two jobs that were given one secret.
        let salts = gather("salt", &random_secret()?)?;
        let secret = Sha256::new_with_prefix(salts.concat()).chain_update(&self.secret);
        Ok(Share {
            ranks: self.node * self.ranks..(self.node + 1) * self.ranks,
            job_size: self.nodes * self.ranks,
            secret: secret.finalize().into(),
            address: Some(self.address),
        })
    }

    fn placement(&self) -> Result<Placement, Error> {
        let ours = [
            ("NCCL_RS_RANK", self.node.to_string()),
            ("NCCL_RS_SIZE", self.nodes.to_string()),
            ("NCCL_RS_LOCAL_RANK", "0".into()),
            ("NCCL_RS_LOCAL_SIZE", "1".into()),
            ("NCCL_RS_ADDR", self.address.clone()),
            ("NCCL_RS_SECRET", format!("hosts {}", self.secret)),
        ];
        // The user's choice of interface and ports holds here too.
        let inherited = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Placement::from_vars(inherited.chain(ours.map(|(name, value)| (name.into(), value))))
    }

    /// A second node 0 on this host would open a meeting point on the next port, and wait there alone.
    fn claim_node_0(&self) -> Result<UnixDatagram> {
        let job = Sha256::digest(format!("{} {}", self.address, self.secret));
        let name = format!("nccl-rs-node-0-{}", hex::encode(&job[..8]));
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?).context(
            "another `nccl run` on this host has --node-rank 0 with the same address and secret",
        )
    }

    /// The channel speaks of ranks, which here are nodes.
    fn explain(&self, error: Error) -> anyhow::Error {
        let advice = match &error {
            Error::Environment {
                variable: "NCCL_RS_ADDR",
                problem,
            } => return anyhow!("the address {problem}"),
            Error::Environment { .. } => return error.into(),
            Error::Io { .. } if self.node == 0 => "--addr must be this host's, since it is node 0",
            Error::Io { .. } => "--addr must be node 0's",
            _ => {
                "every host needs the same --nodes, --addr and NCCL_RS_SECRET, and a --node-rank of its own"
            }
        };
        let text = error.to_string();
        let words = text.split(' ').map(|word| match word {
            "rank" => "node",
            "ranks" => "nodes",
            "ranks," => "nodes,",
            _ => word,
        });
        anyhow!("{}; {advice}", words.collect::<Vec<_>>().join(" "))
    }
}
