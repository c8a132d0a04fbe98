//! Second addresses for registered buffers and windows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, sys};
use nccl_host::Place;
use parking_lot::Mutex;

use crate::comm::Core;
use crate::memory::Tie;
use crate::{Result, cuda};

/// One comm's twins: where each starts, by the start and with the end of the memory that it stands for.
#[derive(Clone, Default)]
pub(crate) struct Twins(Arc<Mutex<BTreeMap<u64, (u64, u64)>>>);

impl Twins {
    /// Gives `memory` a twin until the tie lets go. `None` unless the driver's virtual memory calls
    /// made its allocation, which starts at `base`.
    pub fn add(
        &self,
        context: &CudaContext,
        base: u64,
        memory: Range<u64>,
    ) -> Result<Option<Box<dyn Tie>>> {
        cuda::bind(context)?;
        Ok(Twin::of(context, base)?.map(|twin| {
            let (twins, start) = (self.clone(), memory.start);
            self.0
                .lock()
                .insert(start, (memory.end, twin.address + (start - base)));
            Box::new(Entry { twins, start, twin }) as _
        }))
    }

    /// The twin of `address`, or else that address.
    pub fn of(&self, address: u64) -> u64 {
        match self.0.lock().range(..=address).next_back() {
            Some((start, &(end, twin))) if address < end => twin + (address - start),
            _ => address,
        }
    }
}

struct Entry {
    twins: Twins,
    start: u64,
    twin: Twin,
}

impl Tie for Entry {
    fn place(&self, _core: &Core, _address: u64) -> Option<Place> {
        None
    }

    fn retire(self: Box<Self>, _idle: bool) -> Box<dyn FnMut() -> bool + Send> {
        self.twins.0.lock().remove(&self.start);
        let mut twin = Some(self.twin);
        Box::new(move || {
            if let Some(twin) = twin.take() {
                // SAFETY: ties are polled in the memory's context, once its work has finished.
                unsafe { twin.unmap() };
            }
            true
        })
    }
}

/// The memory of an allocation, mapped once more. NCCL knows registrations by their address, so it
/// takes this one for plain memory. Work on it is ordered against work on the first as any other is.
struct Twin {
    address: u64,
    bytes: usize,
}

impl Twin {
    /// `context` must be current.
    fn of(context: &CudaContext, original: u64) -> Result<Option<Self>, DriverError> {
        let mut handle = 0;
        // SAFETY: it writes the one handle.
        match unsafe { sys::cuMemRetainAllocationHandle(&mut handle, original as _) } {
            sys::CUresult::CUDA_ERROR_INVALID_VALUE | sys::CUresult::CUDA_ERROR_NOT_SUPPORTED => {
                return Ok(None);
            }
            code => code.result()?,
        }
        let twin = Self::map(context, original, handle);
        // SAFETY: it was retained above, and a mapping holds the memory by itself.
        unsafe { sys::cuMemRelease(handle) }.result()?;
        twin.map(Some)
    }

    fn map(context: &CudaContext, original: u64, handle: u64) -> Result<Self, DriverError> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: each call writes only through its pointers, and maps only the range just reserved.
        // A location is two C integers, which CUDA's versions name differently.
        unsafe {
            sys::cuMemGetAddressRange_v2(&mut address, &mut bytes, original).result()?;
            sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0).result()?;
            let twin = Self { address, bytes };
            let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
            let access = sys::CUmemAccessDesc {
                location: std::mem::transmute::<[i32; 2], sys::CUmemLocation>([
                    device,
                    context.ordinal() as i32,
                ]),
                flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            };
            let mapped = sys::cuMemMap(address, bytes, 0, handle, 0).result();
            match mapped.and_then(|()| sys::cuMemSetAccess(address, bytes, &access, 1).result()) {
                Ok(()) => Ok(twin),
                Err(error) => {
                    twin.unmap();
                    Err(error)
                }
            }
        }
    }

    /// Unmaps it. Dropping it does not, since work may still use it.
    ///
    /// # Safety
    ///
    /// No work uses it any more, and its context is current.
    unsafe fn unmap(self) {
        // SAFETY: the caller's promise. The calls fail only where there is nothing to undo.
        unsafe {
            sys::cuMemUnmap(self.address, self.bytes);
            sys::cuMemAddressFree(self.address, self.bytes);
        }
    }
}
