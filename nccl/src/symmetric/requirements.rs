//! What a device communicator must provide.

use super::Team;
use crate::{Error, Result};

/// NCCL's default pool of GIN signals, and of counters, and far more barriers than a grid has blocks.
pub(super) const MOST_OF_EACH: u32 = 1 << 16;
/// NCCL numbers resource buffers by a 32-bit count of 128-byte lines, and sizes some in an `int`.
const MOST_RESOURCE_BYTES: usize = i32::MAX as usize;
/// The granularity of the memory that holds resource buffers.
const MOST_ALIGNMENT: usize = 2 << 20;

/// What a [`DevComm`](super::DevComm) must provide. All ranks pass the same. Each requirement is
/// met, or [`Comm::dev_comm`](crate::Comm::dev_comm) says why it cannot be.
///
/// GIN is on if any `gin_` requirement is made, or if rail or world barriers must cross nodes.
#[derive(Clone, Debug, Default, PartialEq)]
#[doc(alias = "ncclDevCommRequirements")]
#[must_use]
pub struct Requirements {
    pub(crate) lsa_barriers: u32,
    pub(crate) rail_barriers: u32,
    pub(crate) world_barriers: u32,
    pub(crate) gin: bool,
    pub(crate) gin_signals: u32,
    pub(crate) gin_counters: u32,
    pub(crate) gin_contexts: u32,
    pub(crate) multimem: bool,
    pub(super) multimem_teams: Vec<Team>,
    pub(super) low_latency: Vec<LowLatencyNeed>,
    pub(super) buffers: Vec<BufferNeed>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LowLatencyNeed {
    pub blocks: u32,
    pub elements: u32,
    pub element_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BufferNeed {
    pub bytes: usize,
    pub alignment: usize,
}

impl Requirements {
    /// Requires nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// `count` barriers for each of the three teams. A kernel usually takes one for each block.
    #[doc(alias = "barrierCount")]
    pub fn barriers(self, count: u32) -> Self {
        self.lsa_barriers(count)
            .rail_barriers(count)
            .world_barriers(count)
    }

    /// At least `count` barriers among the LSA team.
    #[doc(alias = "lsaBarrierCount")]
    pub fn lsa_barriers(self, count: u32) -> Self {
        Self {
            lsa_barriers: self.lsa_barriers.max(count),
            ..self
        }
    }

    /// At least `count` barriers along the rail.
    #[doc(alias = "railGinBarrierCount")]
    pub fn rail_barriers(self, count: u32) -> Self {
        Self {
            rail_barriers: self.rail_barriers.max(count),
            ..self
        }
    }

    /// At least `count` barriers among all ranks.
    pub fn world_barriers(self, count: u32) -> Self {
        Self {
            world_barriers: self.world_barriers.max(count),
            ..self
        }
    }

    /// GIN between all ranks, even on one node and with no signals or counters.
    #[doc(alias = "ginForceEnable")]
    pub fn gin(self) -> Self {
        Self { gin: true, ..self }
    }

    /// `count` GIN signals on each context, numbered from 0. They start at zero.
    #[doc(alias = "ginSignalCount")]
    pub fn gin_signals(self, count: u32) -> Self {
        Self {
            gin_signals: count,
            ..self
        }
    }

    /// `count` GIN counters on each context, numbered from 0. They start at zero.
    #[doc(alias = "ginCounterCount")]
    pub fn gin_counters(self, count: u32) -> Self {
        Self {
            gin_counters: count,
            ..self
        }
    }

    /// At least `count` GIN contexts, each of which has queues of its own.
    #[doc(alias = "ginContextCount")]
    pub fn gin_contexts(self, count: u32) -> Self {
        Self {
            gin_contexts: count,
            ..self
        }
    }

    /// Multimem addresses for the LSA team.
    #[doc(alias = "lsaMultimem")]
    pub fn multimem(self) -> Self {
        Self {
            multimem: true,
            ..self
        }
    }

    /// Multimem addresses for a part of the LSA team: see [`DevComm::multimem`](super::DevComm::multimem).
    #[doc(alias = "ncclTeamRequirements")]
    pub fn multimem_for(mut self, team: Team) -> Self {
        self.multimem_teams.push(team);
        self
    }

    /// Room for a low-latency all-to-all in which each of `blocks` blocks receives up to `elements`
    /// values of `element_bytes` a round: see [`DevComm::low_latency`](super::DevComm::low_latency).
    #[doc(alias = "ncclLLA2ACreateRequirement", alias = "ncclLLA2ACalcSlots")]
    pub fn low_latency(mut self, blocks: u32, elements: u32, element_bytes: u32) -> Self {
        self.low_latency.push(LowLatencyNeed {
            blocks,
            elements,
            element_bytes,
        });
        self
    }

    /// A zeroed, symmetric buffer: see [`DevComm::resource`](super::DevComm::resource).
    #[doc(alias = "ncclDevResourceRequirements")]
    pub fn resource_buffer(mut self, bytes: usize, alignment: usize) -> Self {
        self.buffers.push(BufferNeed { bytes, alignment });
        self
    }

    pub(super) fn names_gin(&self) -> bool {
        self.gin || self.gin_signals > 0 || self.gin_counters > 0 || self.gin_contexts > 0
    }

    /// Each requirement by name, in a form that is equal on ranks that agree.
    pub(super) fn summary(&self) -> Vec<(&'static str, String)> {
        let teams: Vec<_> = self
            .multimem_teams
            .iter()
            .map(|team| (team.size(), team.stride()))
            .collect();
        let low_latency: Vec<_> = self
            .low_latency
            .iter()
            .map(|need| (need.blocks, need.elements, need.element_bytes))
            .collect();
        let buffers: Vec<_> = self
            .buffers
            .iter()
            .map(|need| (need.bytes, need.alignment))
            .collect();
        let counts = self.counts().map(|(name, count)| (name, count.to_string()));
        let others = [
            ("`gin`", self.gin.to_string()),
            ("`multimem`", self.multimem.to_string()),
            (
                "the sizes and strides of `multimem_for`",
                format!("{teams:?}"),
            ),
            ("`low_latency`", format!("{low_latency:?}")),
            ("`resource_buffer`", format!("{buffers:?}")),
        ];
        counts.into_iter().chain(others).collect()
    }

    fn counts(&self) -> [(&'static str, u32); 6] {
        [
            ("`lsa_barriers`", self.lsa_barriers),
            ("`rail_barriers`", self.rail_barriers),
            ("`world_barriers`", self.world_barriers),
            ("`gin_signals`", self.gin_signals),
            ("`gin_counters`", self.gin_counters),
            ("`gin_contexts`", self.gin_contexts),
        ]
    }

    /// Refuses what NCCL would overflow on, since it checks nothing.
    pub(super) fn validate(&self, call: &'static str) -> Result<()> {
        let refuse = |reason: String| Err(Error::invalid(call, reason));
        if let Some((name, count)) = self
            .counts()
            .into_iter()
            .find(|&(_, count)| count > MOST_OF_EACH)
        {
            return refuse(format!(
                "{name} must be at most {MOST_OF_EACH}, but is {count}"
            ));
        }
        let mut bytes = 0_u128;
        for need in &self.buffers {
            if !need.alignment.is_power_of_two() || need.alignment > MOST_ALIGNMENT {
                let actual = need.alignment;
                return refuse(format!(
                    "a resource buffer's alignment must be a power of two up to {MOST_ALIGNMENT}, but is {actual}"
                ));
            }
            bytes += need.bytes as u128;
        }
        for need in &self.low_latency {
            if [need.blocks, need.elements, need.element_bytes]
                .iter()
                .any(|number| !(1..=1 << 30).contains(number))
            {
                return refuse(format!(
                    "each number of `low_latency` must be from 1 to 2^30, but they are {need:?}"
                ));
            }
            let slots = u128::from(need.elements) * u128::from(need.element_bytes.div_ceil(8));
            bytes += u128::from(need.blocks) * (1 + 2 * slots) * 16;
        }
        if bytes > MOST_RESOURCE_BYTES as u128 {
            return refuse(format!(
                "resources must take at most {MOST_RESOURCE_BYTES} bytes, but take {bytes}; use a window"
            ));
        }
        Ok(())
    }
}
