//! Making and destroying NCCL's `ncclDevComm`, whose structs differ between releases.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::device::{v2_28, v2_32};
use nccl_sys::{Library, ncclComm_t};

use super::Requirements;
use crate::library::{Refusal, call};
use crate::{Error, Result};

/// The device API of the loaded library.
pub(super) enum Layout {
    V2_28(&'static Library),
    V2_32(v2_32::Functions),
}

/// Requirements that have been checked, with what is reserved for the kernel helpers.
#[derive(Clone, PartialEq)]
pub(super) struct Order {
    pub requirements: Requirements,
    pub gin: bool,
    pub signals: u32,
    pub reserved_bytes: usize,
}

/// NCCL's struct.
#[derive(Clone, Copy)]
pub(crate) enum RawDevComm {
    V2_28(v2_28::ncclDevComm),
    V2_32(v2_32::ncclDevComm),
}

/// All that `ncclDevCommCreate` writes.
#[derive(Clone)]
pub(crate) struct Made {
    pub raw: RawDevComm,
    pub gin_contexts: u32,
    /// The buffer that is reserved for the kernel helpers.
    pub reserved: u32,
    pub(super) buffers: Vec<u32>,
    /// Each one's buffer and number of slots.
    pub(super) low_latency: Vec<(u32, u32)>,
    pub(super) lsa_multimem: u64,
    pub(super) team_multimems: Vec<u64>,
}

// SAFETY: its pointers are device addresses, which the host never follows.
unsafe impl Send for Made {}
// SAFETY: as for `Send`.
unsafe impl Sync for Made {}

/// The part of making a devcomm that all layouts spell alike. `$adjust` sets the rest.
macro_rules! create {
    ($version:ident, $variant:ident, $nccl:expr, $comm:expr, $order:expr, $adjust:expr) => {{
        let Order {
            requirements,
            signals,
            reserved_bytes,
            ..
        } = $order;
        // NCCL keeps pointers into these until it returns, so none may grow once it is linked.
        let mut buffers = vec![0; requirements.buffers.len()];
        let mut low_latency =
            vec![$version::ncclLLA2AHandle::default(); requirements.low_latency.len()];
        let mut multimems =
            vec![$version::ncclMultimemHandle::default(); requirements.multimem_teams.len()];
        let mut reserved = 0;

        let buffer = |bytes, alignment, handle: *mut u32| $version::ncclDevResourceRequirements {
            bufferSize: bytes,
            bufferAlign: alignment,
            outBufferHandle: handle,
            ..Default::default()
        };
        let mut resources = Vec::new();
        for (need, handle) in requirements.buffers.iter().zip(&mut buffers) {
            resources.push(buffer(need.bytes, need.alignment, handle));
        }
        for (need, handle) in requirements.low_latency.iter().zip(&mut low_latency) {
            let slots = nccl_sys::load()
                .expect("the comm was made with it")
                .ncclLLA2ACalcSlots(need.elements as c_int, need.element_bytes as c_int);
            let mut resource = Default::default();
            call!(
                $nccl,
                ncclLLA2ACreateRequirement(need.blocks as c_int, slots, handle, &mut resource)
            )?;
            resources.push(resource);
        }
        resources.push(buffer(*reserved_bytes, 128, &mut reserved));
        let mut teams = Vec::new();
        for (team, handle) in requirements.multimem_teams.iter().zip(&mut multimems) {
            let team = team.raw();
            let team = $version::ncclTeam {
                nRanks: team.nRanks,
                rank: team.rank,
                stride: team.stride,
            };
            teams.push($version::ncclTeamRequirements {
                next: null_mut(),
                team,
                multimem: true,
                outMultimemHandle: handle,
            });
        }

        let mut raw = $version::ncclDevCommRequirements::initializer();
        for resource in resources.iter_mut().rev() {
            resource.next =
                std::mem::replace(&mut raw.resourceRequirementsList, &raw mut *resource);
        }
        for team in teams.iter_mut().rev() {
            team.next = std::mem::replace(&mut raw.teamRequirementsList, &raw mut *team);
        }
        raw.lsaMultimem = requirements.multimem;
        raw.lsaBarrierCount = requirements.lsa_barriers as c_int;
        raw.railGinBarrierCount = requirements.rail_barriers as c_int;
        raw.barrierCount = requirements.world_barriers as c_int;
        raw.ginSignalCount = *signals as c_int;
        raw.ginCounterCount = requirements.gin_counters as c_int;
        $adjust(&mut raw);

        let mut made = $version::ncclDevComm::default();
        call!($nccl, ncclDevCommCreate($comm, &raw, &mut made))?;
        Ok(Made {
            raw: RawDevComm::$variant(made),
            gin_contexts: made.ginContextCount as u32,
            reserved,
            buffers,
            low_latency: low_latency
                .iter()
                .map(|handle| (handle.bufHandle, handle.nSlots))
                .collect(),
            lsa_multimem: made.lsaMultimem.mcBasePtr as u64,
            team_multimems: multimems
                .iter()
                .map(|handle| handle.mcBasePtr as u64)
                .collect(),
        })
    }};
}

impl Layout {
    pub fn of(call: &'static str, nccl: &'static Library) -> Result<Self> {
        let (version, older, newer) = (nccl.version(), v2_28::VERSIONS, v2_32::VERSIONS);
        if older.contains(&version) {
            return Ok(Self::V2_28(nccl));
        }
        if newer.contains(&version) {
            return Ok(Self::V2_32(v2_32::Functions::new(nccl)?));
        }
        let known = format!("{} to {} and {}", older.start(), older.end(), newer.start());
        Err(Error::unsupported(
            call,
            format!("the device API is supported for NCCL {known}, but {version} is loaded"),
        ))
    }

    /// # Safety
    ///
    /// `comm` is live and locked, and all its ranks pass orders that agree.
    pub unsafe fn create(&self, comm: ncclComm_t, order: &Order) -> Result<Made, Refusal> {
        let adjust_2_32 = |raw: &mut v2_32::ncclDevCommRequirements| {
            if order.gin {
                raw.ginConnectionType = v2_32::ncclGinConnectionType_t::NCCL_GIN_CONNECTION_FULL;
                raw.ginContextCount = raw
                    .ginContextCount
                    .max(order.requirements.gin_contexts as c_int);
                raw.worldGinBarrierCount = raw.barrierCount;
            } else {
                // This release has them only with GIN. The helpers' barriers need neither.
                (raw.barrierCount, raw.railGinBarrierCount) = (0, 0);
            }
        };
        let adjust_2_28 = |raw: &mut v2_28::ncclDevCommRequirements| raw.ginForceEnable = order.gin;
        // SAFETY: the caller's promise. The comm blocks, so NCCL is done with every pointer on return.
        unsafe {
            match self {
                Self::V2_28(nccl) => create!(v2_28, V2_28, nccl, comm, order, adjust_2_28),
                Self::V2_32(nccl) => create!(v2_32, V2_32, nccl, comm.cast(), order, adjust_2_32),
            }
        }
    }

    /// # Safety
    ///
    /// `comm` is locked and not freed, and made `raw`, which no kernel uses or will use.
    pub unsafe fn destroy(&self, comm: ncclComm_t, raw: &RawDevComm) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, raw) {
                (Self::V2_28(nccl), RawDevComm::V2_28(raw)) => {
                    call!(nccl, ncclDevCommDestroy(comm, raw))
                }
                (Self::V2_32(nccl), RawDevComm::V2_32(raw)) => {
                    call!(nccl, ncclDevCommDestroy(comm.cast(), raw))
                }
                _ => unreachable!("a process loads one NCCL"),
            }
        }
    }
}
