//! The driver's side of a graph, which a failed comm must be able to destroy.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use parking_lot::Mutex;

use crate::{Result, cuda};

/// A stream that is being captured. Dropping it discards the graph.
pub(super) struct OpenStream<'a>(&'a CudaStream);

impl<'a> OpenStream<'a> {
    pub fn begin(stream: &'a CudaStream) -> Result<Self> {
        cuda::bind(stream.context())?;
        // Other modes make the allocations of this thread, or of all, spoil the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the borrow keeps the stream alive.
        unsafe { result::stream::begin_capture(stream.cu_stream(), mode) }?;
        Ok(Self(stream))
    }

    pub fn instantiate(self) -> Result<Arc<Executable>> {
        let (stream, mut raw) = (self.0, std::ptr::null_mut());
        // SAFETY: the graph is valid, and the driver writes the one handle.
        let made = self
            .end(|graph| unsafe { sys::cuGraphInstantiateWithFlags(&mut raw, graph, 0) }.result());
        std::mem::forget(self);
        made?;
        let executable = Executable {
            raw: Mutex::new(Some(raw as usize)),
            context: stream.context().clone(),
        };
        // SAFETY: both are valid. Otherwise the first launch would allocate, while peers wait for it.
        unsafe { result::graph::upload(raw, stream.cu_stream()) }?;
        Ok(Arc::new(executable))
    }

    fn end(
        &self,
        visit: impl FnOnce(sys::CUgraph) -> Result<(), DriverError>,
    ) -> Result<(), DriverError> {
        cuda::bind(self.0.context())?;
        // SAFETY: the borrow keeps the stream alive.
        let graph = unsafe { result::stream::end_capture(self.0.cu_stream()) }?;
        // SAFETY: nothing else has the graph, and an executable does not need it.
        visit(graph).and(unsafe { result::graph::destroy(graph) })
    }
}

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        // An error says that the capture was spoilt, which leaves no graph.
        let _ = self.end(|_| Ok(()));
    }
}

pub(super) struct Executable {
    raw: Mutex<Option<usize>>,
    context: Arc<CudaContext>,
}

impl Executable {
    /// Does nothing once it has been destroyed, which only a failed comm does.
    ///
    /// # Safety
    ///
    /// Its context is current, and what it uses outlives the launch.
    pub unsafe fn launch(&self, stream: &CudaStream) -> Result<()> {
        if let Some(raw) = *self.raw.lock() {
            // SAFETY: the caller's promise, and the lock keeps the executable.
            unsafe { result::graph::launch(raw as _, stream.cu_stream()) }?;
        }
        Ok(())
    }

    fn destroy(&self) {
        if let Some(raw) = self.raw.lock().take() {
            let _ = cuda::bind(&self.context);
            // SAFETY: it was taken under the lock. The driver frees it once its launches have finished.
            let _ = unsafe { result::graph::exec_destroy(raw as _) };
        }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// A comm's graphs. NCCL's abort waits until all have been destroyed.
#[derive(Default)]
pub(crate) struct Graphs {
    has_had_any: AtomicBool,
    count: AtomicU64,
    live: Mutex<Vec<Weak<Executable>>>,
}

impl Graphs {
    /// Call before finding the comm healthy.
    pub(super) fn expect_one(&self) {
        self.has_had_any.store(true, SeqCst);
    }

    pub fn has_had_any(&self) -> bool {
        self.has_had_any.load(SeqCst)
    }

    pub(super) fn next_number(&self) -> u64 {
        self.count.fetch_add(1, SeqCst)
    }

    pub(super) fn add(&self, executable: &Arc<Executable>) {
        let mut live = self.live.lock();
        live.retain(|known| known.strong_count() > 0);
        live.push(Arc::downgrade(executable));
    }

    /// For a comm that has failed, and that no thread is inside.
    pub fn destroy_all(&self) {
        let live = std::mem::take(&mut *self.live.lock());
        live.iter()
            .filter_map(Weak::upgrade)
            .for_each(|executable| executable.destroy());
    }
}
