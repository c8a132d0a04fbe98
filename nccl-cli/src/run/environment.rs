//! The variables that each rank is given.

use std::process::Command;

use anyhow::Result;
use nccl_cli::{Placement, note};

use super::Args;
use super::hosts::Share;
use super::loopback::Plugin;
use crate::variable;

/// Keeps the traffic of ranks that pose as separate hosts on this one.
const LOOPBACK_ONLY: [(&str, &str); 2] = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];

pub struct Environment {
    placement: Placement,
    share: Share,
    plugin: Option<Plugin>,
}

impl Environment {
    /// Looks at the GPUs, and tells the user if ranks will share them.
    pub fn new(args: &Args, share: Share) -> Result<Self> {
        let placement = Placement::detect(args.ranks);
        let mut plugin = None;
        if placement.is_shared() {
            note!(
                "{placement}: each poses as a host of its own, so results are right but timings mean nothing"
            );
            // The plugin cannot reach another host.
            let wanted = !args.no_loopback && share.address.is_none();
            if wanted && !is_set("NCCL_NET_PLUGIN") && !is_set("NCCL_NET") {
                plugin = Plugin::if_it_fits()?;
            }
        }
        Ok(Self {
            placement,
            share,
            plugin,
        })
    }

    /// Whether the job has ranks on no other host.
    pub fn is_whole_job(&self) -> bool {
        self.share.address.is_none()
    }

    /// Whether `rank` has been restarted and has yet to be admitted.
    pub fn is_waiting_to_rejoin(&self, rank: usize) -> bool {
        let address = (self.share.address.iter()).map(|address| ("NCCL_RS_ADDR", address.clone()));
        nccl_host::Placement::from_vars(self.place(rank).into_iter().chain(address))
            .is_ok_and(|placement| placement.is_waiting_to_rejoin())
    }

    fn place(&self, rank: usize) -> [(&'static str, String); 5] {
        let share = &self.share;
        [
            ("NCCL_RS_RANK", rank.to_string()),
            ("NCCL_RS_SIZE", share.job_size.to_string()),
            ("NCCL_RS_LOCAL_RANK", (rank - share.ranks.start).to_string()),
            ("NCCL_RS_LOCAL_SIZE", share.ranks.len().to_string()),
            ("NCCL_RS_SECRET", hex::encode(share.secret)),
        ]
    }

    /// `rank` is the rank in the whole job, and `restarts` how often it has been started before.
    pub fn apply(&self, rank: usize, restarts: u32, command: &mut Command) {
        command.envs(self.place(rank));
        command.env("NCCL_RS_RESTARTS", restarts.to_string());
        if self.placement.is_shared() {
            // NCCL refuses two ranks on one GPU only if it takes them to be on one host.
            command.env("NCCL_HOSTID", format!("nccl-rs-rank-{rank}"));
        }
        if let Some(address) = &self.share.address {
            command.env("NCCL_RS_ADDR", address);
        } else if self.placement.is_shared() {
            command.envs(LOOPBACK_ONLY.into_iter().filter(|(name, _)| !is_set(name)));
        }
        if let Some(plugin) = &self.plugin {
            plugin.apply(command);
        }
    }
}

fn is_set(name: &str) -> bool {
    variable(name).is_some()
}
