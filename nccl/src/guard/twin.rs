//! A second address for registered memory.

use cudarc::driver::{CudaContext, DriverError, sys};

/// The memory of an allocation, mapped once more. NCCL knows registrations by their address, so it
/// takes this one for plain memory. Work on it is ordered against work on the first as any other is.
pub(crate) struct Twin {
    address: u64,
    bytes: usize,
}

impl Twin {
    /// `None` unless the driver's virtual memory calls made the allocation, which starts at `original`.
    /// `context` must be current.
    pub fn of(context: &CudaContext, original: u64) -> Result<Option<Self>, DriverError> {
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

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Unmaps it. Dropping it does not, since work may still use it.
    ///
    /// # Safety
    ///
    /// No work uses it any more, and its context is current.
    pub unsafe fn unmap(self) {
        // SAFETY: the caller's promise. The calls fail only where there is nothing to undo.
        unsafe {
            sys::cuMemUnmap(self.address, self.bytes);
            sys::cuMemAddressFree(self.address, self.bytes);
        }
    }
}
