//! Copies between pinned memory and the GPU that run beside the application's kernels.
//!
//! They run in a CUDA context of their own. In the application's, they would stall behind
//! `cudaMemcpy`, `cudaFree`, a kernel's first launch or a shared hardware queue, all of which wait
//! for the kernel that is waiting for them. NCCL's windows and signals are mapped for the whole
//! device, so every context reaches them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::driver::{self, Object, RowCopy, Rows};
use crate::error::Result;

const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_MODE_RELAXED: c_int = 2;

/// The driver gives an upload below this size to the compute engine, where it waits over 2 ms for
/// the application's time slice to end. One of two separate rows takes a copy engine, and 8 µs.
const SMALL_UPLOAD_BYTES: usize = 32 << 10;
/// The length of each of the two rows in which small uploads are laid out.
const ROW_BYTES: usize = 128 << 10;

struct CudaContext(Object);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for CudaContext {}
// SAFETY: as above.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    /// A context is costly, so the copiers on a device share one.
    fn for_current_device() -> Result<Arc<Self>> {
        static SHARED: Mutex<BTreeMap<c_int, Weak<CudaContext>>> = Mutex::new(BTreeMap::new());
        let mut device = 0;
        // SAFETY: the result has a place.
        unsafe { driver::current_device(&mut device) }?;
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = shared.get(&device).and_then(Weak::upgrade) {
            return Ok(context);
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the result has a place. Creating a context pushes it, which the pop undoes.
        unsafe {
            driver::create_context(&mut raw, 0, device)?;
            driver::pop_context(&mut raw)?;
        }
        let context = Arc::new(Self(raw));
        shared.insert(device, Arc::downgrade(&context));
        Ok(context)
    }

    /// Runs driver calls in this context, and in relaxed capture mode, without which they could
    /// spoil a graph that another thread is capturing.
    fn run(&self, calls: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the context is alive, and both changes to the thread are undone here.
        unsafe {
            driver::push_context(self.0)?;
            let result = driver::swap_capture_mode(&mut mode).and_then(|_| {
                let result = calls();
                driver::swap_capture_mode(&mut mode).and(result)
            });
            driver::pop_context(&mut ptr::null_mut()).and(result)
        }
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and its last copier has gone.
        if let Err(error) = unsafe { driver::destroy_context(self.0) } {
            error.log();
        }
    }
}

/// A stream, and the pinned memory that its copies use.
pub struct Copier {
    context: Arc<CudaContext>,
    stream: Object,
    /// The two rows, then the owner's memory.
    pinned: *mut u8,
    row_used: usize,
    busy: bool,
}

// SAFETY: a stream may be used from any thread on which its context is current.
unsafe impl Send for Copier {}

impl Copier {
    /// Binds to the calling thread's device.
    pub fn new(pinned_bytes: usize) -> Result<Self> {
        let mut copier = Self {
            context: CudaContext::for_current_device()?,
            stream: ptr::null_mut(),
            pinned: ptr::null_mut(),
            row_used: 0,
            busy: false,
        };
        // SAFETY: both results have a place.
        copier.context.run(|| unsafe {
            driver::create_stream(&mut copier.stream, STREAM_NON_BLOCKING)?;
            driver::allocate_pinned(&mut copier.pinned, 2 * ROW_BYTES + pinned_bytes, 0)
        })?;
        Ok(copier)
    }

    pub fn pinned(&self) -> *mut u8 {
        self.pinned.wrapping_add(2 * ROW_BYTES)
    }

    /// # Safety
    /// Both ranges stay valid, and `from` unchanged, until the copier is idle.
    pub unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: usize) -> Result {
        if !(2..SMALL_UPLOAD_BYTES).contains(&bytes)
            || self.row_used + bytes.div_ceil(2) > ROW_BYTES
        {
            // SAFETY: the caller's promise.
            return self.start(|stream| unsafe { driver::upload(to, from, bytes, stream) });
        }
        // SAFETY: both parts are within the caller's ranges, and the rows have room for them.
        unsafe {
            self.upload_as_rows(to, from, bytes / 2)?;
            if bytes % 2 == 1 {
                self.upload_as_rows(to + bytes as u64 - 2, from.add(bytes - 2), 1)?;
            }
        }
        Ok(())
    }

    /// Writes a word in one piece, so that a kernel never sees half of it.
    ///
    /// # Safety
    /// The word is aligned, and stays valid until the copier is idle.
    pub unsafe fn write_word(&mut self, to: u64, value: u64) -> Result {
        // SAFETY: the caller's promise.
        self.start(|stream| unsafe { driver::write_word(stream, to, value, 0) })
    }

    /// # Safety
    /// Both ranges stay valid, and `to` unused, until the copier is idle.
    pub unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: usize) -> Result {
        // SAFETY: the caller's promise.
        self.start(|stream| unsafe { driver::download(to, from, bytes, stream) })
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let query = || unsafe { driver::query_stream(self.stream) };
        self.busy = self.busy && !self.context.run(query)?;
        if !self.busy {
            self.row_used = 0;
        }
        Ok(!self.busy)
    }

    /// Waits for this stream's copies, and for nothing else on the GPU.
    pub fn wait(&mut self) -> Result {
        if std::mem::take(&mut self.busy) {
            // SAFETY: the stream is alive.
            let wait = || unsafe { driver::wait_for_stream(self.stream) };
            self.context.run(wait)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::upload`] of twice `row_bytes`, and the rows have that much room.
    unsafe fn upload_as_rows(&mut self, to: u64, from: *const u8, row_bytes: usize) -> Result {
        let first = self.pinned.wrapping_add(self.row_used);
        self.row_used += row_bytes;
        let copy = RowCopy {
            from: Rows::on_host(first, ROW_BYTES),
            to: Rows::on_device(to, row_bytes),
            row_bytes,
            rows: 2,
        };
        // SAFETY: the caller's promise. This part of the rows is unused until the copier is idle.
        unsafe {
            first.copy_from(from, row_bytes);
            first
                .add(ROW_BYTES)
                .copy_from(from.add(row_bytes), row_bytes);
            self.start(|stream| driver::upload_rows(&copy, stream))
        }
    }

    fn start(&mut self, copy: impl FnOnce(Object) -> Result<bool>) -> Result {
        self.busy = true;
        self.context.run(|| copy(self.stream)).map(drop)
    }
}

impl Drop for Copier {
    // Freeing pinned memory may wait for the whole GPU. NCCL frees its own in the same call.
    fn drop(&mut self) {
        let waited = self.wait();
        // SAFETY: both objects are ours, and no copy is running.
        let freed = self.context.run(|| unsafe {
            if !self.stream.is_null() {
                driver::destroy_stream(self.stream)?;
            }
            Ok(self.pinned.is_null() || driver::free_pinned(self.pinned)?)
        });
        if let Err(error) = waited.and(freed) {
            error.log();
        }
    }
}
