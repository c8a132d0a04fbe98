//! The variables that each rank is given.

use std::env;
use std::process::Command;

use anyhow::{Result, anyhow};
use nccl_cli::{Placement, note};

use super::Args;
use super::loopback::Plugin;

/// Keeps the traffic of ranks that pose as separate hosts on this one.
const LOOPBACK_ONLY: [(&str, &str); 2] = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];

pub struct Environment {
    placement: Placement,
    secret: String,
    plugin: Option<Plugin>,
}

impl Environment {
    /// Looks at the GPUs, and tells the user if ranks will share them.
    pub fn new(args: &Args) -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)
            .map_err(|error| anyhow!("cannot make the job's secret: {error}"))?;
        let placement = Placement::detect(args.ranks);
        let mut plugin = None;
        if placement.is_shared() {
            note!(
                "{placement}: each poses as a host of its own, so results are right but timings mean nothing"
            );
            if !args.no_loopback && !is_set("NCCL_NET_PLUGIN") && !is_set("NCCL_NET") {
                plugin = Plugin::if_it_fits()?;
            }
        }
        Ok(Self {
            placement,
            secret: hex::encode(secret),
            plugin,
        })
    }

    pub fn apply(&self, rank: usize, command: &mut Command) {
        let (rank, size) = (rank.to_string(), self.placement.ranks.to_string());
        command.envs([
            ("NCCL_RS_RANK", &rank),
            ("NCCL_RS_SIZE", &size),
            ("NCCL_RS_LOCAL_RANK", &rank),
            ("NCCL_RS_LOCAL_SIZE", &size),
            ("NCCL_RS_SECRET", &self.secret),
        ]);
        if self.placement.is_shared() {
            // NCCL refuses two ranks on one GPU only if it takes them to be on one host.
            command.env("NCCL_HOSTID", format!("nccl-rs-rank-{rank}"));
            command.envs(LOOPBACK_ONLY.into_iter().filter(|(name, _)| !is_set(name)));
        }
        if let Some(plugin) = &self.plugin {
            plugin.apply(command);
        }
    }
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}
