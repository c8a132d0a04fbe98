//! Device communicators.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::layout::Made;
use super::status_block::StatusBlock;
use super::{Requirements, Team};
use crate::{Buffer, Comm, Error, Result};

/// A comm as kernels see it, with the barriers, signals and buffers that they need.
///
/// Kernels that are launched on it run one after another, whatever their streams, since they share
/// that state. Dropping it only retires it: see [`Comm::reclaim`].
#[doc(alias = "ncclDevComm")]
pub struct DevComm(Arc<Parts>);

pub(crate) struct Parts {
    pub made: Made,
    pub requirements: Requirements,
    pub status: StatusBlock,
    pub lsa: Team,
    /// Empty; what matters is that it is tracked across streams and tied to the devcomm.
    order: Mutex<Buffer<u8>>,
    pub comm: Comm,
}

/// A resource buffer of a [`DevComm`], as a kernel argument.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ncclDevResourceHandle")]
pub struct Resource<'a> {
    pub(crate) dev: &'a DevComm,
    pub(crate) handle: u32,
    pub(crate) bytes: usize,
}

/// The room for a low-latency all-to-all in a [`DevComm`], as a kernel argument.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ncclLLA2AHandle")]
pub struct LowLatency<'a> {
    pub(crate) dev: &'a DevComm,
    pub(crate) handle: u32,
    pub(crate) slots: u32,
    pub(crate) blocks: u32,
}

/// A team's multimem addresses in a [`DevComm`], as a kernel argument.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ncclMultimemHandle")]
pub struct Multimem<'a> {
    pub(crate) dev: &'a DevComm,
    pub(crate) base: u64,
}

impl DevComm {
    pub(super) fn new(
        comm: &Comm,
        made: Made,
        requirements: Requirements,
        status: StatusBlock,
        lsa: Team,
        order: Buffer<u8>,
    ) -> Self {
        Self(Arc::new(Parts {
            made,
            requirements,
            status,
            lsa,
            order: Mutex::new(order),
            comm: comm.share(),
        }))
    }

    /// The comm that it was made from.
    pub fn comm(&self) -> &Comm {
        &self.0.comm
    }

    /// What it was made to provide.
    pub fn requirements(&self) -> &Requirements {
        &self.0.requirements
    }

    /// The number of GIN contexts, which is 0 if GIN is off.
    pub fn gin_contexts(&self) -> u32 {
        self.0.made.gin_contexts
    }

    /// The buffer of the `index`th call of [`Requirements::resource_buffer`].
    pub fn resource(&self, index: usize) -> Result<Resource<'_>> {
        let handle = *nth("resource", &self.0.made.buffers, index)?;
        Ok(Resource {
            dev: self,
            handle,
            bytes: self.0.requirements.buffers[index].bytes,
        })
    }

    /// The room of the `index`th call of [`Requirements::low_latency`].
    pub fn low_latency(&self, index: usize) -> Result<LowLatency<'_>> {
        let (handle, slots) = *nth("low_latency", &self.0.made.low_latency, index)?;
        Ok(LowLatency {
            dev: self,
            handle,
            slots,
            blocks: self.0.requirements.low_latency[index].blocks,
        })
    }

    /// The multimem addresses of a team that the requirements named.
    pub fn multimem(&self, team: Team) -> Result<Multimem<'_>> {
        let Parts {
            made,
            requirements,
            lsa,
            ..
        } = &*self.0;
        let named = requirements.multimem_teams.iter().zip(&made.team_multimems);
        let mut known = named.chain(requirements.multimem.then_some((lsa, &made.lsa_multimem)));
        match known.find(|(known, _)| **known == team) {
            Some((_, &base)) => Ok(Multimem { dev: self, base }),
            None => Err(Error::invalid(
                "multimem",
                format!("the requirements did not ask for multimem for {team:?}"),
            )),
        }
    }

    #[inline]
    pub(crate) fn parts(&self) -> &Parts {
        &self.0
    }

    /// A launch holds this, and a write lease of it, while it queues its kernel.
    #[inline]
    pub(crate) fn order(&self) -> MutexGuard<'_, Buffer<u8>> {
        self.0.order.lock()
    }

    /// Another reference to the same devcomm.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }
}

fn nth<'a, T>(call: &'static str, all: &'a [T], index: usize) -> Result<&'a T> {
    let reason = || {
        format!(
            "`index` must be below {}, the number that the requirements asked for, but is {index}",
            all.len()
        )
    };
    all.get(index).ok_or_else(|| Error::invalid(call, reason()))
}

impl fmt::Debug for DevComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DevComm")
            .field("comm", self.comm())
            .field("requirements", self.requirements())
            .finish()
    }
}
