//! A comm's windows and devcomms, from their making until every rank has let go of them.
//!
//! NCCL gives each one the first free offset in an address space that must look the same on all
//! ranks, and a peer may use one that this rank has dropped. So each is reclaimed by all ranks in
//! one order, at the first collective step after the last of them has retired it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use nccl_host::{Channel, Options, Place};
use nccl_sys::{Library, ncclComm_t};
use parking_lot::{Mutex, MutexGuard};

use super::layout::{Layout, Made, Order};
use super::status_block::StatusBlock;
use super::{Capabilities, WindowHandle};
use crate::comm::{Core, gather, require_equal};
use crate::library::{Refusal, call};
use crate::memory::Tie;
use crate::quirks::Quirks;
use crate::{Comm, Error, Result};

pub(super) enum Object {
    Window {
        handle: WindowHandle,
        memory: std::ops::Range<u64>,
        allocation: u64,
    },
    DevComm(Box<(Order, Made)>),
}

struct Entry {
    object: Object,
    /// Set once this rank's program and GPU are done with it. The memory's tie has the other reference.
    retired: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct Objects {
    next_id: u32,
    entries: BTreeMap<u32, Entry>,
    /// Retired devcomms that wait for an equal order: see `recycle`.
    pub spare: Vec<(Order, Made)>,
    /// Once on, NCCL 2.28 keeps GIN on for all of a comm's devcomms.
    pub gin_is_on: bool,
    /// The signals and counters that have been taken from NCCL 2.28's pools.
    pub cells_taken: [u64; 2],
}

impl Objects {
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Object)> {
        self.entries.iter().map(|(&id, entry)| (id, &entry.object))
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    /// Held for the whole of a collective step.
    turn: Mutex<()>,
    pub(super) objects: Mutex<Objects>,
    pub(super) status: OnceLock<StatusBlock>,
    pub(super) capabilities: OnceLock<Capabilities>,
    /// The same ranks, meeting once more before they free their windows. It is a channel of its
    /// own so that ranks may come at any time, and so that one that never does is no failure.
    farewell: Mutex<Option<Channel>>,
}

impl Registry {
    /// Whether a peer's kernel could be using this rank's memory.
    pub fn is_used(&self) -> bool {
        self.objects.lock().next_id > 0
    }

    /// The first failure that a kernel has reported.
    #[inline]
    pub fn kernel_error(&self) -> Option<String> {
        self.status.get()?.host.error()
    }

    /// Ends the waits of the comm's kernels.
    pub fn stop_kernels(&self) {
        if let Some(status) = self.status.get() {
            status.host.abort();
        }
    }

    /// Returns once no peer's kernel can need this rank's windows or its proxy.
    pub fn await_peers(&self) {
        let farewell = self.farewell.lock().take();
        let _ = farewell.map(|channel| channel.all_gather("drop", &[]));
    }

    /// Tells the peers not to wait for this rank, whose comm has failed.
    pub fn desert_peers(&self) {
        let farewell = self.farewell.lock().take();
        farewell.map(|channel| channel.fail(nccl_host::Cause::Aborted));
    }

    /// Frees what NCCL would leak when it frees the comm.
    ///
    /// # Safety
    ///
    /// `comm` is the registry's, locked and not freed, and has no kernel left to run.
    pub unsafe fn free_all(&self, nccl: &'static Library, comm: ncclComm_t, healthy: bool) {
        let mut objects = self.objects.lock();
        // GIN's proxy thread may still hold puts of a failed comm, and so their registrations.
        if !healthy && objects.gin_is_on && Quirks::of(nccl.version()).frees_no_windows_itself() {
            for (_, object) in objects.iter() {
                // SAFETY: the caller's promise.
                let _ = unsafe { undo_local_registration(nccl, comm, object) };
            }
            return;
        }
        // Each entry stays, so that its memory does until NCCL has freed the comm.
        let (windows, dev_comms): (Vec<_>, Vec<_>) = objects
            .iter()
            .partition(|(_, object)| matches!(object, Object::Window { .. }));
        let spare: Vec<_> = objects
            .spare
            .iter()
            .map(|spare| Object::DevComm(Box::new(spare.clone())))
            .collect();
        // Devcomms last: see `recycle`.
        for object in windows
            .into_iter()
            .chain(dev_comms)
            .map(|(_, object)| object)
            .chain(&spare)
        {
            // SAFETY: the caller's promise.
            if let Err(refusal) = unsafe { free(nccl, comm, object) } {
                tracing::debug!("{}", refusal.explain(nccl, None));
            }
        }
        objects.spare.clear();
        if let Some(status) = self.status.get().filter(|_| healthy) {
            status.clone().pass_on();
        }
    }
}

/// # Safety
///
/// `comm` is locked and not freed, and made `object`, which no kernel of this rank uses or will use.
pub(super) unsafe fn free(
    nccl: &'static Library,
    comm: ncclComm_t,
    object: &Object,
) -> Result<(), Refusal> {
    // SAFETY: the caller's promise.
    unsafe {
        match object {
            Object::Window { handle, .. } => {
                call!(nccl, ncclCommWindowDeregister(comm, handle.raw as _))
            }
            Object::DevComm(dev) => {
                Layout::of("free", nccl).map_or(Ok(()), |layout| layout.destroy(comm, &dev.1.raw))
            }
        }
    }
}

/// Each window is also a plain registration, none of which may be left: see `Registrations`.
/// Registering the memory again gives that one's handle, with one more reference.
///
/// # Safety
///
/// As for `free`, and the comm is about to be freed.
unsafe fn undo_local_registration(
    nccl: &Library,
    comm: ncclComm_t,
    object: &Object,
) -> Result<(), Refusal> {
    let Object::Window { memory, .. } = object else {
        return Ok(());
    };
    let (bytes, mut token) = ((memory.end - memory.start) as usize, std::ptr::null_mut());
    // SAFETY: the caller's promise.
    unsafe {
        call!(
            nccl,
            ncclCommRegister(comm, memory.start as _, bytes, &mut token)
        )?;
        call!(nccl, ncclCommDeregister(comm, token))?;
        call!(nccl, ncclCommDeregister(comm, token))
    }
}

/// One collective step: making a window or a devcomm, asking for capabilities, or only reclaiming.
pub(super) struct Step<'a> {
    pub comm: &'a Comm,
    pub call: &'static str,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Step<'a> {
    /// Waits for the comm's work, compares `terms` across the ranks, and reclaims what all have retired.
    #[track_caller]
    pub fn begin(
        comm: &'a Comm,
        call: &'static str,
        terms: &[(&'static str, String)],
    ) -> Result<Self> {
        let registry = &comm.core.handle.symmetric;
        let step = Self {
            comm,
            call,
            _turn: registry.turn.lock(),
        };
        step.wait()?;
        let objects = registry.objects.lock();
        let retired: Vec<u32> = objects
            .entries
            .iter()
            .filter(|(_, entry)| entry.retired.load(Relaxed))
            .map(|(&id, _)| id)
            .collect();
        drop(objects);

        let values: Vec<_> = terms.iter().map(|(_, value)| value.clone()).collect();
        let all = comm
            .core
            .collecting(gather(&comm.core.channel, call, &(retired, values)))?;
        let everywhere = |id: &u32| {
            all.iter()
                .all(|(retired, _)| retired.binary_search(id).is_ok())
        };
        let mut farewell = registry.farewell.lock();
        if farewell.is_none() && comm.size() > 1 {
            let options = Options {
                timeout: nccl_host::Options::FOREVER,
                trace_dir: None,
                name: format!("{}/farewell", comm.name()),
            };
            *farewell = Some(comm.core.channel.sibling(&options)?);
        }
        drop(farewell);
        step.reclaim(all[0].0.iter().copied().filter(everywhere))?;
        for (index, (what, _)) in terms.iter().enumerate() {
            require_equal(
                call,
                what,
                all.iter()
                    .map(|(_, values)| values.get(index).map_or("nothing", String::as_str)),
            )?;
        }
        Ok(step)
    }

    pub fn registry(&self) -> &'a Registry {
        &self.comm.core.handle.symmetric
    }

    /// Waits for the comm's work and its stream.
    pub fn wait(&self) -> Result<()> {
        self.comm.check()?;
        self.comm.core.collecting(
            self.comm
                .core
                .drain(self.call, Some(self.comm.stream_ref())),
        )
    }

    fn reclaim(&self, ids: impl Iterator<Item = u32>) -> Result<()> {
        let core = &self.comm.core;
        crate::cuda::bind(core.context())?;
        for id in ids {
            let inside = core.enter()?;
            let mut objects = self.registry().objects.lock();
            let Some(entry) = objects.entries.remove(&id) else {
                continue;
            };
            match entry.object {
                Object::DevComm(dev) if core.quirks.must_keep_dev_comms() => {
                    objects.spare.push(*dev)
                }
                object => {
                    // SAFETY: the comm is live and locked, and every rank's GPU is done with the object.
                    if let Err(refusal) = unsafe { free(core.handle.nccl, inside.raw(), &object) } {
                        // NCCL may still refer to the memory.
                        std::mem::forget(entry.retired);
                        return Err(core.refused(refusal));
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives `mine` back if every rank's step has gone well so far, and else an error on all.
    #[track_caller]
    pub fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        let core = &self.comm.core;
        let complaint = mine.as_ref().err().map(Error::to_string);
        let all = core.collecting(gather(&core.channel, self.call, &complaint))?;
        let mine = mine?;
        match all
            .iter()
            .enumerate()
            .find_map(|(rank, complaint)| Some((rank, complaint.as_ref()?)))
        {
            Some((rank, complaint)) => Err(Error::unsupported(
                self.call,
                format!("on rank {rank}, {complaint}"),
            )),
            None => Ok(mine),
        }
    }

    /// Takes charge of an object that all ranks have made. It is retired with the memory that gets the tie.
    pub fn admit(&self, object: Object) -> SymmetricTie {
        let mut objects = self.registry().objects.lock();
        let id = objects.next_id;
        objects.next_id += 1;
        let window = match &object {
            Object::Window { handle, memory, .. } => Some((*handle, memory.start)),
            Object::DevComm(_) => None,
        };
        let retired = Arc::<AtomicBool>::default();
        objects.entries.insert(
            id,
            Entry {
                object,
                retired: retired.clone(),
            },
        );
        SymmetricTie {
            comm: self.comm.share(),
            id,
            window,
            retired,
        }
    }
}

pub(super) struct SymmetricTie {
    comm: Comm,
    id: u32,
    /// NCCL's handle and the address of the first byte.
    window: Option<(WindowHandle, u64)>,
    retired: Arc<AtomicBool>,
}

impl Tie for SymmetricTie {
    fn place(&self, core: &Core, address: u64) -> Option<Place> {
        self.window(core, address).map(|window| Place::Window {
            id: self.id,
            offset: window.offset,
        })
    }

    fn window(&self, core: &Core, address: u64) -> Option<WindowHandle> {
        let (handle, start) = self
            .window
            .filter(|_| std::ptr::eq(&*self.comm.core, core))?;
        Some(WindowHandle {
            offset: address - start,
            ..handle
        })
    }

    fn retire(self: Box<Self>, idle: bool) -> Box<dyn FnMut() -> bool + Send> {
        let Self { comm, retired, .. } = *self;
        // Keeps the entry, so that only reclaiming it can leave this the last reference.
        let handle = comm.core.handle.clone();
        retired.store(idle, Relaxed);
        Box::new(move || {
            retired.store(true, Relaxed);
            Arc::strong_count(&retired) == 1 || handle.clique.strong_count() == 0
        })
    }
}

impl Comm {
    /// Frees the windows and devcomms that all ranks have dropped. All ranks must call it.
    ///
    /// Making a window or a devcomm does this too, and dropping the comm frees the rest.
    #[track_caller]
    #[doc(alias = "ncclCommWindowDeregister", alias = "ncclDevCommDestroy")]
    pub fn reclaim(&self) -> Result<()> {
        Step::begin(self, "reclaim", &[]).map(drop)
    }
}
