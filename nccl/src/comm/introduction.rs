//! What ranks tell each other before NCCL starts, and the faults that this shows.

use cudarc::driver::CudaContext;
use nccl_host::Channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Config, Error, Result, environment, library, log};

/// A number that no other call, here or in another process, is likely to give.
pub(super) fn random_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}

/// Gives every rank each rank's `mine`.
#[track_caller]
pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    channel: &Channel,
    call: &'static str,
    mine: &T,
) -> Result<Vec<T>> {
    Ok(channel.gather(call, mine)?)
}

/// Gives the same error on every rank unless all ranks' values are equal.
pub(crate) fn require_equal<T: PartialEq + std::fmt::Display>(
    call: &'static str,
    what: &'static str,
    values: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some((_, first)) = values.next() else {
        return Ok(());
    };
    match values.find(|(_, other)| *other != first) {
        None => Ok(()),
        Some((rank, other)) => Err(Error::Unequal {
            call,
            what,
            difference: format!("rank 0 has {first} and rank {rank} has {other}"),
        }),
    }
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    nccl_version: String,
    process: u64,
    gpu: [u8; 16],
    visible_gpus: usize,
    compute_major: i32,
    nonce: u64,
    grows: bool,
    lends_connections: bool,
}

/// What all the ranks' introductions add up to.
#[derive(Clone, Copy)]
pub(crate) struct Acquaintance {
    pub(super) comm_id: u64,
    /// The lowest major compute capability among the ranks' GPUs.
    pub oldest_gpu: i32,
    /// Processes share a GPU, so NCCL takes each for a host of its own.
    pub(super) take_turns: bool,
    /// The ranks of this process, this one included, whose kernels share its GPU at once.
    pub ranks_on_gpu: u32,
    /// Some rank's connections also serve other comms or CollNet, whose calls the guard does not see.
    pub lends_connections: bool,
}

impl Acquaintance {
    /// All that can be known of a comm whose ranks cannot be asked.
    pub(super) fn with_nobody(context: &CudaContext) -> Result<Self> {
        Ok(Self {
            comm_id: random_id(),
            oldest_gpu: context.compute_capability()?.0,
            take_turns: false,
            ranks_on_gpu: 1,
            lends_connections: true,
        })
    }
}

/// Also says whether any rank `grows` a comm that it has.
#[track_caller]
pub(super) fn introduce(
    channel: &Channel,
    context: &CudaContext,
    config: &Config,
    grows: bool,
) -> Result<(Acquaintance, bool)> {
    let mine = Introduction {
        nccl_version: library::version()?.to_string(),
        process: nccl_host::process_token(),
        gpu: context.uuid()?.bytes.map(|byte| byte.to_ne_bytes()[0]),
        visible_gpus: library::device_count()?,
        compute_major: context.compute_capability()?.0,
        nonce: random_id(),
        grows,
        lends_connections: config.lends_connections(),
    };
    let all = gather(channel, "init", &mine)?;
    require_equal(
        "init",
        "the version of NCCL",
        all.iter().map(|rank| &rank.nccl_version),
    )?;
    share_gpu_if_need_be(channel, &all)?;
    let oldest_gpu = all
        .iter()
        .map(|rank| rank.compute_major)
        .min()
        .unwrap_or(mine.compute_major);
    let mut users = std::collections::HashMap::new();
    let take_turns = all
        .iter()
        .any(|rank| *users.entry(rank.gpu).or_insert(rank.process) != rank.process)
        && environment::switch("NCCL_MULTI_RANK_GPU_ENABLE") != Some(true);
    let acquaintance = Acquaintance {
        comm_id: all[0].nonce,
        oldest_gpu,
        take_turns,
        ranks_on_gpu: all
            .iter()
            .filter(|rank| (rank.process, rank.gpu) == (mine.process, mine.gpu))
            .count() as u32,
        lends_connections: all.iter().any(|rank| rank.lends_connections),
    };
    Ok((acquaintance, all.iter().any(|rank| rank.grows)))
}

/// NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
fn share_gpu_if_need_be(channel: &Channel, all: &[Introduction]) -> Result<()> {
    let (rank, mine) = (channel.rank(), &all[channel.rank()]);
    let Some(twin) = (0..all.len()).find(|&other| other != rank && all[other].gpu == mine.gpu)
    else {
        return Ok(());
    };
    let same_process = all[twin].process == mine.process;
    if environment::switch("NCCL_MULTI_RANK_GPU_ENABLE") == Some(true)
        || (!same_process && environment::get("NCCL_HOSTID").is_some())
    {
        return Ok(());
    }
    let neighbours = (0..all.len())
        .filter(|&other| channel.host(other) == channel.host(rank))
        .count();
    if same_process || neighbours <= mine.visible_gpus {
        let remedy = if same_process {
            "ranks of one process can share a GPU only with NCCL 2.30 or later and NCCL_MULTI_RANK_GPU_ENABLE=1"
        } else {
            "give each rank a context on a GPU of its own"
        };
        return Err(Error::invalid(
            "init",
            format!(
                "ranks {} and {} chose the same GPU; {remedy}",
                rank.min(twin),
                rank.max(twin)
            ),
        ));
    }
    if rank < twin {
        log::warn(format_args!(
            "{neighbours} ranks on {} see {} GPU(s), so they take turns: results are right, timings are not",
            channel.host(rank),
            mine.visible_gpus,
        ));
    }
    environment::set("NCCL_HOSTID", &format!("nccl-rs-{:016x}", mine.process));
    Ok(())
}
