//! A kernel that has been loaded for one devcomm, and the grids that it can run with.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use nccl_sys::ncclNetDeviceType;

use super::Grid;
use super::abi::{Patience, RawExtras};
use super::signature::{Frame, Signature};
use crate::symmetric::RawDevComm;
use crate::{DevComm, Error, Result, cuda};

/// A kernel that has been loaded for one devcomm, which it keeps alive.
pub struct Kernel {
    pub(super) dev: DevComm,
    pub(super) name: &'static str,
    pub(super) frame: &'static Frame,
    pub(super) extras: RawExtras,
    function: usize,
    /// The last shape of block that was checked, in the high half, and how many such a grid may have.
    checked: AtomicU64,
}

impl Kernel {
    /// Loads the image that fits the NCCL of `dev`.
    ///
    /// # Safety
    ///
    /// `signature` is as `nccl-device` generated it.
    pub unsafe fn load(dev: &DevComm, signature: &'static Signature) -> Result<Self> {
        let Signature {
            name,
            module,
            frames,
        } = *signature;
        let (comm, parts) = (dev.comm(), dev.parts());
        comm.check()?;
        let index = module.fitting(name, comm.core.handle.nccl.version())?;
        let frame = &frames[index];
        let is_2_32 = matches!(parts.made.raw, RawDevComm::V2_32(_));
        let needs_gin = frame.needs.gin || (frame.needs.bare_world_barriers && is_2_32);
        if needs_gin && dev.gin_contexts() == 0 {
            return Err(Error::invalid(
                name,
                "the kernel uses GIN, which the devcomm's requirements did not turn on",
            ));
        }
        if !module.gdaki && uses_gdaki(&parts.made.raw) {
            let reason = format!(
                "the devcomm uses GIN's GDAKI backend, but {} was built without it",
                module.file
            );
            return Err(Error::unsupported(name, reason));
        }
        // SAFETY: the caller's promise. Modules are never unloaded.
        let function = unsafe {
            let module = module.load(name, &module.images[index], comm.context())?;
            result::module::get_function(module, frame.symbol.to_owned())?
        };

        let requirements = &parts.requirements;
        let extras = RawExtras {
            patience: Patience::new(dev, name),
            signals: requirements.gin_signals,
            counters: requirements.gin_counters,
            rail_barriers: requirements.rail_barriers,
            world_barriers: requirements.world_barriers,
            world_barrier_state: parts.made.reserved,
        };
        let kernel = Self {
            dev: dev.share(),
            name,
            frame,
            extras,
            function: function as usize,
            checked: AtomicU64::new(0),
        };
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded. Without this, a block gets at most 48 KiB.
        unsafe {
            result::function::set_function_attribute(
                function,
                attribute,
                kernel.most_shared_bytes()? as i32,
            )
        }?;
        Ok(kernel)
    }

    /// The driver's handle, which stays valid until the process ends.
    #[inline]
    pub fn function(&self) -> sys::CUfunction {
        self.function as _
    }

    /// The most blocks of this shape that the GPU can hold at once for this rank.
    pub fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let comm = self.dev.comm();
        cuda::bind(comm.context())?;
        let most_threads =
            self.attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        if !(1..=most_threads).contains(&threads) {
            return Err(self.refuse(format!(
                "a block must have from 1 to {most_threads} threads, but has {threads}"
            )));
        }
        let most_bytes = self.most_shared_bytes()?;
        if shared_bytes > most_bytes {
            return Err(self.refuse(format!("a block can have {most_bytes} bytes of dynamic shared memory, but asks for {shared_bytes}")));
        }
        // SAFETY: the function is loaded.
        let on_each = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(
                self.function(),
                threads as i32,
                shared_bytes as usize,
            )
        }?;
        let multiprocessors = comm
            .context()
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok((on_each * multiprocessors) as u32 / comm.core.acquaintance.ranks_on_gpu)
    }

    #[inline]
    pub(super) fn check(&self, grid: &Grid<'_>) -> Result<()> {
        let checked = self.checked.load(Relaxed);
        if shape(grid) == Some((checked >> 32) as u32)
            && (1..=checked as u32).contains(&grid.blocks())
            && grid.has_flat_blocks()
        {
            return Ok(());
        }
        self.check_new(grid)
    }

    #[cold]
    fn check_new(&self, grid: &Grid<'_>) -> Result<()> {
        let (blocks, needs, reserved) = (grid.blocks(), &self.frame.needs, self.dev.requirements());
        let resident = self.resident_blocks(grid.threads(), grid.config.shared_mem_bytes)?;
        if !(1..=i32::MAX as u32).contains(&blocks) {
            return Err(self.refuse(format!(
                "a grid must have from 1 to {} blocks, but has {blocks}",
                i32::MAX
            )));
        }
        if needs.flat_blocks && !grid.has_flat_blocks() {
            return Err(self.refuse(format!(
                "NCCL's groups of threads need blocks of one dimension, but a block is {:?}",
                grid.config.block_dim
            )));
        }
        let limits = [
            (
                needs.lsa_barriers,
                reserved.lsa_barriers,
                "each block takes an LSA barrier, and the devcomm's `lsa_barriers` is",
            ),
            (
                needs.rail_barriers,
                reserved.rail_barriers,
                "each block takes a rail barrier, and the devcomm's `rail_barriers` is",
            ),
            (
                needs.world_barriers,
                reserved.world_barriers,
                "each block takes a world barrier, and the devcomm's `world_barriers` is",
            ),
            (
                needs.residency,
                resident,
                "its blocks wait for others, and the most that can be resident at once is",
            ),
        ];
        let mut most = i32::MAX as u32;
        for (_, limit, why) in limits.into_iter().filter(|(applies, ..)| *applies) {
            if blocks > limit {
                return Err(self.refuse(format!(
                    "a grid of {blocks} blocks is too large: {why} {limit}"
                )));
            }
            most = most.min(limit);
        }
        if let Some(shape) = shape(grid) {
            self.checked
                .store(u64::from(shape) << 32 | u64::from(most), Relaxed);
        }
        Ok(())
    }

    fn most_shared_bytes(&self) -> Result<u32> {
        let all =
            self.dev.comm().context().attribute(
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?;
        Ok((all as u32).saturating_sub(
            self.attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
        ))
    }

    fn attribute(&self, attribute: CUfunction_attribute) -> Result<u32> {
        // SAFETY: the function is loaded.
        Ok(unsafe { result::function::get_function_attribute(self.function(), attribute) }? as u32)
    }

    pub(super) fn refuse(&self, reason: String) -> Error {
        Error::invalid(self.name, reason)
    }
}

/// A block's threads and shared memory in one number, if they are small enough to be valid.
#[inline]
fn shape(grid: &Grid<'_>) -> Option<u32> {
    const THREAD_BITS: u32 = 11;
    let (threads, bytes) = (grid.threads(), grid.config.shared_mem_bytes);
    (threads >> THREAD_BITS == 0 && bytes.leading_zeros() >= THREAD_BITS)
        .then_some(bytes << THREAD_BITS | threads)
}

fn uses_gdaki(raw: &RawDevComm) -> bool {
    let backends = match raw {
        RawDevComm::V2_28(raw) => raw.ginTypes,
        RawDevComm::V2_32(raw) => raw.ginNetDeviceTypes,
    };
    backends.contains(&(ncclNetDeviceType::NCCL_NET_DEVICE_GIN_GDAKI.0 as u8))
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name)
            .field("comm", self.dev.comm())
            .finish_non_exhaustive()
    }
}
