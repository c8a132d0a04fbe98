//! Memory from NCCL's allocator, freed only once nothing can touch it.

use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use nccl_host::Place;
use nccl_sys::Library;
use parking_lot::Mutex;

use super::tracker::Use;
use crate::comm::Core;
use crate::library::{self, call};
use crate::poller::{Backoff, Poller};
use crate::symmetric::WindowHandle;
use crate::{Result, background, cuda, log};

/// `ncclMemFree` does not wait for the GPU, and its fallback waits without a bound, so a thread does it.
static RECLAIMER: Poller = Poller::new("nccl-reclaim");
/// How long a drop waits for idle memory to be freed, and a failed allocation for busy memory.
const RECLAIM_WAIT: Duration = Duration::from_secs(1);
/// Held once by each allocation that is waiting to be freed.
static RETIRED: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);

/// Something in NCCL that refers to an allocation: a registration or a window.
pub(crate) trait Tie: Send + Sync {
    /// What `core`'s comm sees at `address`, unless the tie is to another comm.
    fn place(&self, core: &Core, address: u64) -> Option<Place>;

    /// Where `address` lies in a window of `core`'s comm, if the tie is to one.
    fn window(&self, _core: &Core, _address: u64) -> Option<WindowHandle> {
        None
    }

    /// The program can use the memory no more; `idle` says whether the GPU is done with it too. Once
    /// it is, the result is polled until it says that NCCL and the peers have let go.
    fn retire(self: Box<Self>, idle: bool) -> Box<dyn FnMut() -> bool + Send>;
}

pub(crate) struct Allocation {
    pub address: u64,
    pub bytes: usize,
    pub context: Arc<CudaContext>,
    pub ties: Vec<Box<dyn Tie>>,
    /// Ties that came when it was shared, and that make no difference to its uses.
    late_ties: Mutex<Vec<Box<dyn Tie>>>,
    /// Frees the memory, or gives it back to its owner.
    free: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    /// The work of the parts that have been dropped.
    uses: Mutex<Vec<Use>>,
    /// Other GPUs that read it, on streams that are not known.
    readers: Mutex<Vec<Arc<CudaContext>>>,
}

impl Allocation {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        let nccl = library::load()?;
        cuda::require_primary("alloc", context)?;
        cuda::bind(context)?;
        let address = if bytes == 0 {
            0
        } else {
            allocate(nccl, bytes)?
        };
        background::guard_exit();
        Ok(Self::adopt(context, address, bytes, move || {
            if address != 0
                // SAFETY: the address came from `ncclMemAlloc`, and nothing uses it any more.
                && let Err(refusal) = unsafe { call!(nccl, ncclMemFree(address as _)) }
            {
                log::warn(refusal.explain(nccl, None));
            }
        }))
    }

    /// Takes charge of memory that `free` frees.
    pub fn adopt(
        context: &Arc<CudaContext>,
        address: u64,
        bytes: usize,
        free: impl FnOnce() + Send + 'static,
    ) -> Self {
        let free = Mutex::new(Some(Box::new(free) as _));
        Self {
            address,
            bytes,
            context: context.clone(),
            ties: Vec::new(),
            late_ties: Mutex::default(),
            free,
            uses: Mutex::default(),
            readers: Mutex::default(),
        }
    }

    pub fn place(&self, core: &Core, address: u64) -> Place {
        self.ties
            .iter()
            .find_map(|tie| tie.place(core, address))
            .unwrap_or(Place::Plain)
    }

    /// Never frees the memory, because its uses can no longer be known.
    pub fn leak(&self, why: impl std::fmt::Display) {
        if let Some(free) = self.free.lock().take() {
            std::mem::forget(free);
            log::warn(format_args!(
                "a buffer of {} bytes will never be freed: {why}",
                self.bytes
            ));
        }
    }

    pub(super) fn outlive_context(&self, context: Result<Arc<CudaContext>>) {
        let mut readers = self.readers.lock();
        match context {
            Ok(context) if readers.contains(&context) => {}
            Ok(context) => readers.push(context),
            Err(error) => self.leak(error),
        }
    }

    pub(super) fn outlive_tie(&self, tie: Box<dyn Tie>) {
        self.late_ties.lock().push(tie);
    }

    pub(super) fn outlive(&self, uses: impl Iterator<Item = Use>) {
        let mut all = self.uses.lock();
        all.extend(uses.filter_map(|mut work| (!has_finished(&mut work)).then_some(work)));
    }
}

/// An error here is one that ends the context, and all its work with it.
fn has_finished(work: &mut Use) -> bool {
    work.poll().unwrap_or(true)
}

fn allocate(nccl: &Library, bytes: usize) -> Result<u64> {
    let backoff = Backoff::start();
    loop {
        let retired = Arc::strong_count(&RETIRED);
        let mut address = std::ptr::null_mut();
        // SAFETY: NCCL writes the address before it returns.
        let Err(refusal) = (unsafe { call!(nccl, ncclMemAlloc(&mut address, bytes)) }) else {
            return Ok(address as u64);
        };
        while Arc::strong_count(&RETIRED) >= retired {
            if retired == 1 || backoff.elapsed() > RECLAIM_WAIT {
                return Err(refusal.explain(nccl, None).into());
            }
            backoff.pause();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut uses = std::mem::take(self.uses.get_mut());
        let drain = |reader: Arc<CudaContext>| {
            background::spawn("nccl-drain", background::BRIEFLY, move || {
                reader.synchronize()
            })
        };
        let mut readers: Vec<_> = self.readers.get_mut().drain(..).map(drain).collect();
        let idle = uses.is_empty() && readers.is_empty();
        self.ties.append(self.late_ties.get_mut());
        let soon_free = idle && self.ties.is_empty();
        let mut ties: Vec<_> = self.ties.drain(..).map(|tie| tie.retire(idle)).collect();
        let mut free = self.free.get_mut().take();
        let context = self.context.clone();
        let (working, finished) = mpsc::channel::<()>();
        let held = (working, RETIRED.clone());
        RECLAIMER.add(move || {
            let _until_freed = &held;
            let _polling = cuda::Polling::begin();
            let _ = cuda::bind(&context);
            uses.retain_mut(|work| !has_finished(work));
            readers.retain(|drained| drained.try_recv().is_err());
            if !uses.is_empty() || !readers.is_empty() {
                return false;
            }
            ties.retain_mut(|has_let_go| !has_let_go());
            if ties.is_empty()
                && let Some(free) = free.take()
            {
                free();
            }
            ties.is_empty()
        });
        if soon_free {
            let _ = finished.recv_timeout(RECLAIM_WAIT);
        }
    }
}
