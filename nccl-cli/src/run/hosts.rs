//! The options of a job on several hosts, and this host's share of such a job.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use nccl_host::{MAX_RANKS, Options};

use super::roll_call::RollCall;
use crate::variable;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Several hosts")]
pub struct Hosts {
    /// How many hosts run this command, each with the same -n and NCCL_RS_SECRET
    #[arg(long, visible_alias = "nnodes", value_name = "COUNT")]
    #[arg(allow_negative_numbers = true, value_parser = parse_count)]
    nodes: Option<usize>,
    /// Which of the hosts this is, from 0
    #[arg(long, alias = "node_rank", value_name = "INDEX", requires = "nodes")]
    #[arg(allow_negative_numbers = true, value_parser = parse_index)]
    node_rank: Option<usize>,
    /// Where node 0 is: HOST, HOST:PORT or [IPV6]:PORT. The default is NCCL_RS_ADDR
    #[arg(long, visible_alias = "master-addr", alias = "master_addr")]
    #[arg(value_name = "ADDRESS", requires = "nodes")]
    addr: Option<String>,
}

/// The part of a job that runs on this host.
pub struct Share {
    /// This host's ranks, numbered over the whole job.
    pub ranks: Range<usize>,
    pub job_size: usize,
    /// The same on all hosts, and new for each job.
    pub secret: [u8; 32],
    /// Rank 0's host, if the job has several.
    pub address: Option<String>,
}

impl Share {
    pub fn whole_job(ranks: usize) -> Result<Self> {
        Ok(Self {
            ranks: 0..ranks,
            job_size: ranks,
            secret: random_secret()?,
            address: None,
        })
    }
}

pub fn random_secret() -> Result<[u8; 32]> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)
        .map_err(|error| anyhow!("cannot make the job's secret: {error}"))?;
    Ok(secret)
}

impl Hosts {
    /// How to meet the other hosts, each with `ranks` ranks, or `None` if there are no others.
    pub fn roll_call(&self, ranks: usize) -> Result<Option<RollCall>> {
        let nodes = self.nodes.unwrap_or(1);
        if let Some(node) = self.node_rank {
            ensure!(
                node < nodes,
                "--node-rank is {node}, but must be below --nodes, which is {nodes}"
            );
        }
        if nodes == 1 {
            return Ok(None);
        }
        ensure!(
            nodes * ranks <= MAX_RANKS,
            "{nodes} nodes of {ranks} ranks are too many: a job has at most {MAX_RANKS} ranks"
        );
        let node = self.node_rank.with_context(|| {
            format!("--nodes {nodes} needs --node-rank: 0 on one host, 1 on the next, and so on")
        })?;
        let address = (self.addr.as_deref().map(str::trim))
            .filter(|address| !address.is_empty())
            .map(str::to_owned)
            .or_else(|| variable("NCCL_RS_ADDR"))
            .with_context(|| format!("--nodes {nodes} needs --addr: the address of node 0"))?;
        let secret = variable("NCCL_RS_SECRET").context(
            "a job on several hosts needs NCCL_RS_SECRET, which keeps strangers out of it. \
             Run `openssl rand -hex 16` once, and on every host `export NCCL_RS_SECRET=` that text",
        )?;
        Ok(Some(RollCall {
            node,
            nodes,
            ranks,
            address,
            secret,
            // Hosts wait for each other as long as ranks do.
            limit: Options::timeout_from(variable("NCCL_RS_TIMEOUT").as_deref())
                .map_err(anyhow::Error::msg)?,
        }))
    }
}

fn parse_count(text: &str) -> Result<usize> {
    let count = text.trim().parse().ok();
    count
        .filter(|count| (1..=MAX_RANKS).contains(count))
        .with_context(|| format!("expected one number, from 1 to {MAX_RANKS}"))
}

fn parse_index(text: &str) -> Result<usize> {
    let index = text.trim().parse().ok();
    index.context("expected a number from 0, below --nodes")
}
