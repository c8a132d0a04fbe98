//! Buffers that are registered with a comm.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Weak};

use nccl_host::Place;
use nccl_sys::{Library, ncclComm_t};
use parking_lot::Mutex;

use super::handle::Clique;
use super::{Comm, Core, Handle};
use crate::library::call;
use crate::memory::Tie;
use crate::{Result, cuda};

/// NCCL's handles of a comm's registrations.
///
/// NCCL undoes those that are left only after it has freed the proxy that it needs for that, and
/// crashes. So none may be left when a comm is destroyed or aborted.
#[derive(Default)]
pub(super) struct Registrations(Mutex<BTreeSet<usize>>);

impl Registrations {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// # Safety
    ///
    /// `comm` is theirs, not freed and used by no other thread, and has no kernel left to run.
    pub unsafe fn undo_all(&self, nccl: &Library, comm: ncclComm_t) {
        for token in std::mem::take(&mut *self.0.lock()) {
            // SAFETY: the caller's promise. NCCL forgets the registration even if a peer is gone.
            let _ = unsafe { call!(nccl, ncclCommDeregister(comm, token as *mut c_void)) };
        }
    }
}

struct Registration {
    comm: Comm,
    /// NCCL's handle. Null where NCCL chose not to register, which it takes back all the same.
    token: usize,
}

impl Comm {
    /// Gives `memory`, in the allocation at `base`, a second address: see [`guard`](crate::guard).
    pub(crate) fn twin(&self, base: u64, memory: Range<u64>) -> Result<Option<Box<dyn Tie>>> {
        let twins = self.core.enter()?.guard.twins.clone();
        twins.add(self.context(), base, memory)
    }

    /// Registers memory that stays allocated until the tie has let go.
    pub(crate) fn register_memory(&self, address: u64, bytes: usize) -> Result<Box<dyn Tie>> {
        let nccl = self.core.handle.nccl;
        let mut token = std::ptr::null_mut();
        if bytes > 0 {
            cuda::bind(self.context())?;
            let inside = self.core.enter()?;
            // SAFETY: the comm is live and locked, and NCCL writes the handle before it returns.
            let registered = unsafe {
                call!(
                    nccl,
                    ncclCommRegister(inside.raw(), address as _, bytes, &mut token)
                )
            };
            self.core
                .handle
                .registrations
                .0
                .lock()
                .insert(token as usize);
            drop(inside);
            registered.map_err(|refusal| self.core.refused(refusal))?;
        }
        Ok(Box::new(Registration {
            comm: self.share(),
            token: token as usize,
        }))
    }
}

impl Tie for Registration {
    fn place(&self, core: &Core, _address: u64) -> Option<Place> {
        std::ptr::eq(&*self.comm.core, core).then_some(Place::Registered)
    }

    fn retire(self: Box<Self>, _idle: bool) -> Box<dyn FnMut() -> bool + Send> {
        let (handle, token) = (self.comm.core.handle.clone(), self.token);
        let channel = Arc::downgrade(&self.comm.core.channel);
        Box::new(move || {
            // After a failure a peer in this process may still be writing, whatever our kernel did.
            let healthy = channel
                .upgrade()
                .is_some_and(|channel| channel.failure().is_none());
            match healthy.then(|| handle.try_enter_live()).flatten() {
                Some(inside) => {
                    handle.registrations.0.lock().remove(&token);
                    // SAFETY: the comm is live and locked, and the work on the memory has finished.
                    let _ = unsafe {
                        call!(
                            handle.nccl,
                            ncclCommDeregister(inside.raw(), token as *mut c_void)
                        )
                    };
                    true
                }
                None => handle.clique.strong_count() == 0,
            }
        })
    }
}

/// Holds memory that NCCL may have taken hold of before it failed.
struct UntilFreed(Weak<Clique>);

impl Handle {
    pub(crate) fn tie_until_freed(&self) -> Box<dyn Tie> {
        Box::new(UntilFreed(self.clique.clone()))
    }
}

impl Tie for UntilFreed {
    fn place(&self, _core: &Core, _address: u64) -> Option<Place> {
        None
    }

    fn retire(self: Box<Self>, _idle: bool) -> Box<dyn FnMut() -> bool + Send> {
        Box::new(move || self.0.strong_count() == 0)
    }
}
