//! What a comm's kernels can use, and why not.

use nccl_sys::device::v2_28;
use nccl_sys::{Library, ncclResult_t};
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::registry::Step;
use super::window::NO_SYMMETRIC_MEMORY;
use crate::comm::gather;
use crate::library::call;
use crate::poller::Backoff;
use crate::{Comm, Error, GinBackend, Result, environment};

/// The device attribute, which cudarc does not have with CUDA 12.0.
const MULTICAST_SUPPORTED: u32 = 132;
const NO_GIN: &str = "NCCL has no network with GIN, which takes InfiniBand or RoCE, or a GIN plugin; \
    `nccl run` provides one to ranks that share a GPU on NCCL 2.28";
const SHARED_GIN: &str = "comms that share resources (`split_share`, `shrink_share`) cannot use GIN: \
    NCCL gives them one set of connections, and frees it with the first of them";
const NO_MULTIMEM: &str =
    "multimem takes at least two GPUs with NVLink SHARP, and NCCL_NVLS_ENABLE not 0";

/// Whether a comm has one feature of the device API.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Support {
    /// All its ranks have it.
    Available,
    /// Why some rank lacks it.
    Missing(String),
}

impl Support {
    /// Whether all ranks have the feature.
    pub fn is_available(&self) -> bool {
        *self == Self::Available
    }

    fn when(available: bool, otherwise: &str) -> Self {
        if available {
            Self::Available
        } else {
            Self::Missing(otherwise.to_owned())
        }
    }

    pub(super) fn require(&self, call: &'static str, feature: &str) -> Result<()> {
        match self {
            Self::Available => Ok(()),
            Self::Missing(why) => Err(Error::unsupported(
                call,
                format!("{feature} is not available: {why}"),
            )),
        }
    }
}

/// What a comm's kernels can use. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Devcomms, and loads and stores within the LSA team, which may have one member.
    pub lsa: Support,
    /// Loads and stores that reach a whole team at once.
    pub multimem: Support,
    /// GPU-initiated networking: puts, signals and counters.
    pub gin: Support,
}

impl Comm {
    /// What this comm's kernels can use, and why not. All ranks must call it.
    #[track_caller]
    #[doc(alias = "ncclCommQueryProperties")]
    pub fn capabilities(&self) -> Result<Capabilities> {
        Step::begin(self, "capabilities", &[])?
            .capabilities()
            .cloned()
    }
}

impl<'a> Step<'a> {
    #[track_caller]
    pub(super) fn capabilities(&self) -> Result<&'a Capabilities> {
        if let Some(known) = self.registry().capabilities.get() {
            return Ok(known);
        }
        let core = &self.comm.core;
        let mine = match Layout::of(self.call, core.handle.nccl) {
            Ok(Layout::V2_28(nccl)) => self.probe(nccl),
            Ok(Layout::V2_32(_)) => self.query(),
            Err(Error::Unsupported { reason, .. }) => {
                Ok(std::array::from_fn(|_| Support::Missing(reason.clone())))
            }
            Err(error) => Err(error),
        };
        let mine = mine.map(|[lsa, multimem, gin]| match core.handle.shared {
            Some(_) => [lsa, multimem, Support::Missing(SHARED_GIN.to_owned())],
            None => [lsa, multimem, gin],
        });
        let all = core.collecting(gather(&core.channel, self.call, &self.agree(mine)?))?;
        let [lsa, multimem, gin] = std::array::from_fn(|feature| {
            // Without the first feature there is no other.
            let mut ranks = [0, feature]
                .into_iter()
                .flat_map(|feature| all.iter().map(move |rank| &rank[feature]));
            ranks
                .find(|support| !support.is_available())
                .cloned()
                .unwrap_or(Support::Available)
        });
        Ok(self
            .registry()
            .capabilities
            .get_or_init(|| Capabilities { lsa, multimem, gin }))
    }

    fn has_multicast(&self) -> Result<bool> {
        let device = self.comm.context().cu_device();
        Ok(nccl_sys::probe_driver()?.attribute(device, MULTICAST_SUPPORTED) == Some(1))
    }

    /// Tells the guard if NCCL will never fall back from a symmetric kernel. That takes one LSA team
    /// whose GPUs all have NVLink to each other, which is known only of one GPU and of an NVSwitch.
    #[track_caller]
    pub(super) fn foresee_symmetric_kernels(&self) -> Result<()> {
        let core = &self.comm.core;
        if !core.uses_symmetric_kernels() || core.enter()?.guard.is_always_symmetric.is_some() {
            return Ok(());
        }
        let is_sure = || {
            let is_linked =
                core.acquaintance.ranks_on_gpu as usize == core.size || self.has_multicast()?;
            let is_one_team = self.comm.lsa_team()?.size() == core.size;
            Ok(is_linked && is_one_team && environment::get("NCCL_SYM_KERNEL").is_none())
        };
        let all: Vec<bool> =
            core.collecting(gather(&core.channel, self.call, &self.agree(is_sure())?))?;
        core.enter()?.guard.is_always_symmetric = Some(!all.contains(&false));
        Ok(())
    }

    fn query(&self) -> Result<[Support; 3]> {
        let properties = self.comm.properties()?;
        let has_gin = properties.gin.is_some_and(|gin| gin != GinBackend::Absent);
        Ok([
            Support::when(properties.device_api, NO_SYMMETRIC_MEMORY),
            Support::when(properties.multimem, NO_MULTIMEM),
            Support::when(has_gin, NO_GIN),
        ])
    }

    /// NCCL 2.28 answers no questions, and asking it for what is missing spoils the comm.
    #[track_caller]
    fn probe(&self, nccl: &'static Library) -> Result<[Support; 3]> {
        if !self.registry().is_used() {
            match self.new_window::<u8, crate::Symmetric>(1) {
                Err(Error::Unsupported { reason, .. }) => {
                    return Ok(std::array::from_fn(|_| Support::Missing(reason.clone())));
                }
                made => drop(made?),
            }
        }
        // The same test as NCCL's.
        let multimem = self.has_multicast()?
            && environment::switch("NCCL_NVLS_ENABLE") != Some(false)
            && self.comm.lsa_team()?.size() > 1;
        Ok([
            Support::Available,
            Support::when(multimem, NO_MULTIMEM),
            self.probe_gin(nccl)?,
        ])
    }

    /// Asks for GIN on a comm of one rank that is then thrown away.
    fn probe_gin(&self, nccl: &'static Library) -> Result<Support> {
        if environment::switch("NCCL_GIN_ENABLE") == Some(false) {
            return Ok(Support::Missing("NCCL_GIN_ENABLE is 0".to_owned()));
        }
        let probe = self.comm.alone()?;
        let answer = probe.core.set_up("the probe for GIN", move |inside| {
            let requirements = v2_28::ncclDevCommRequirements {
                ginForceEnable: true,
                ..Default::default()
            };
            let mut dev = Default::default();
            // SAFETY: the comm is live and locked, and has no window for the destroy to disturb.
            let made = unsafe {
                call!(
                    nccl,
                    ncclDevCommCreate(inside.raw(), &requirements, &mut dev)
                )
                .and_then(|()| call!(nccl, ncclDevCommDestroy(inside.raw(), &dev)))
            };
            Ok(made.map_err(|refusal| refusal.explain(nccl, None)))
        })?;
        // Its teardown waits for the whole GPU, so it must be over before a kernel waits for a peer.
        let (until_freed, waited) = (probe.core.handle.clique.clone(), Backoff::start());
        drop(probe);
        while until_freed.strong_count() > 0 && waited.elapsed() < self.comm.timeout() {
            waited.pause();
        }
        Ok(match answer {
            Ok(()) => Support::Available,
            Err(error) if error.code == ncclResult_t::ncclInvalidUsage => {
                Support::Missing(NO_GIN.to_owned())
            }
            Err(error) => Support::Missing(error.to_string()),
        })
    }
}
