//! The mapped host memory that holds a comm's [`Status`].

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use parking_lot::Mutex;

use crate::kernel::status::Status;
use crate::{Result, cuda};

/// Freeing pinned memory waits for the whole GPU, so blocks are kept for the next comm instead.
static SPARE: Mutex<Vec<StatusBlock>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(crate) struct StatusBlock {
    pub host: &'static Status,
    pub device_address: u64,
    /// A word of GPU memory that kernels set with any report, and read before they signal a peer.
    pub failed_address: u64,
    /// The memory lasts as long as this does.
    context: Arc<CudaContext>,
}

impl StatusBlock {
    /// It is ready for work that is ordered after `stream`.
    pub(super) fn new(stream: &CudaStream) -> Result<Self> {
        let context = stream.context();
        let mut spare = SPARE.lock();
        if let Some(at) = spare
            .iter()
            .position(|block| block.context.cu_ctx() == context.cu_ctx())
        {
            return Ok(spare.swap_remove(at));
        }
        cuda::bind(context)?;
        let mut device_address = 0;
        // SAFETY: the memory is large and aligned enough, is filled before use, and is never freed.
        let host = unsafe {
            let memory = result::malloc_host(size_of::<Status>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            sys::cuMemHostGetDevicePointer_v2(&mut device_address, memory, 0).result()?;
            memory.cast::<Status>().write(Status::default());
            &*memory.cast::<Status>()
        };
        // SAFETY: the memset covers just this allocation, which is never freed.
        let failed_address = unsafe {
            let word = result::malloc_sync(size_of::<u32>())?;
            result::memset_d8_async(word, 0, size_of::<u32>(), stream.cu_stream())?;
            word
        };
        std::mem::forget(context.clone());
        Ok(Self {
            host,
            device_address,
            failed_address,
            context: context.clone(),
        })
    }

    /// Offers the block to another comm. It must still be all zeros, and no kernel may have it.
    pub(super) fn pass_on(self) {
        SPARE.lock().push(self);
    }
}
