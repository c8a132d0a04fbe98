//! What NCCL says of a comm.

use nccl_sys::Version;
use nccl_sys::device::v2_32::{self, ncclCommProperties, ncclGinType_t};

use super::Comm;
use crate::library::{self, call};
use crate::{Result, cuda};

/// Before this release the struct ended, in another layout, after `multimemSupport`.
const WHOLE_SINCE: Version = Version::new(2, 29, 7);

/// What NCCL says of a comm on this rank. The optional fields are `None` before NCCL 2.29.7.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ncclCommProperties_t")]
pub struct Properties {
    /// This rank's number.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The GPU's ordinal in CUDA.
    pub device: usize,
    /// The GPU's index in NVML, which `nvidia-smi` shows.
    pub nvml_device: usize,
    /// Whether NCCL offers windows and devcomms.
    pub device_api: bool,
    /// Whether it offers multimem.
    pub multimem: bool,
    /// The number of LSA teams.
    pub lsa_teams: Option<usize>,
    /// Whether it offers one-sided operations from the host.
    pub host_rma: Option<bool>,
    /// What serves GIN between all ranks.
    pub gin: Option<GinBackend>,
    /// What serves GIN within a rail.
    pub rail_gin: Option<GinBackend>,
}

/// What serves GPU-initiated networking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ncclGinType_t")]
pub enum GinBackend {
    /// Nothing does.
    Absent,
    /// A thread on the host.
    Proxy,
    /// The GPU drives the network card itself.
    Gdaki,
    /// Another, with NCCL's number for it.
    Other(u32),
}

impl GinBackend {
    fn of(raw: ncclGinType_t) -> Self {
        match raw {
            ncclGinType_t::NCCL_GIN_TYPE_NONE => Self::Absent,
            ncclGinType_t::NCCL_GIN_TYPE_PROXY => Self::Proxy,
            ncclGinType_t::NCCL_GIN_TYPE_GDAKI => Self::Gdaki,
            other => Self::Other(other.0),
        }
    }
}

impl Comm {
    /// What NCCL says of this comm. It involves no peer, and needs NCCL 2.29.2 or later.
    ///
    /// To learn what this crate's kernels can use, on any release, call
    /// [`capabilities`](Self::capabilities).
    #[doc(alias = "ncclCommQueryProperties")]
    pub fn properties(&self) -> Result<Properties> {
        let core = &self.core;
        let later = library::later("properties", core.handle.nccl)?;
        // NCCL refuses a version above its own. Older ones write a prefix of this struct.
        let version = (core.handle.nccl.version()).min(*v2_32::VERSIONS.end());
        let mut raw = ncclCommProperties {
            version: version.code() as _,
            ..ncclCommProperties::initializer()
        };
        cuda::bind(self.context())?;
        // SAFETY: the comm is live and locked, and NCCL writes the properties before it returns.
        let asked = unsafe {
            call!(
                later,
                ncclCommQueryProperties(core.enter()?.raw(), &mut raw)
            )
        };
        asked.map_err(|refusal| core.refused(refusal))?;
        let whole = (version >= WHOLE_SINCE).then_some(&raw);
        Ok(Properties {
            rank: raw.rank as usize,
            size: raw.nRanks as usize,
            device: raw.cudaDev as usize,
            nvml_device: raw.nvmlDev as usize,
            device_api: raw.deviceApiSupport,
            multimem: raw.multimemSupport,
            lsa_teams: whole.map(|raw| raw.nLsaTeams as usize),
            host_rma: whole.map(|raw| raw.hostRmaSupport),
            gin: whole.map(|raw| GinBackend::of(raw.ginType)),
            rail_gin: whole.map(|raw| GinBackend::of(raw.railedGinType)),
        })
    }
}
