//! Buffers that are registered with a comm.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use nccl_host::Place;
use nccl_sys::{Library, ncclComm_t};
use parking_lot::Mutex;

use super::handle::Clique;
use super::{Comm, Core, Handle};
use crate::guard::Twin;
use crate::library::call;
use crate::memory::Tie;
use crate::{Result, cuda};

/// A comm's registrations, by their addresses.
///
/// NCCL undoes those that are left only after it has freed the proxy that it needs for that, and
/// crashes. So none may be left when a comm is destroyed or aborted.
#[derive(Default)]
pub(super) struct Registrations(Mutex<BTreeMap<u64, Entry>>);

struct Entry {
    bytes: u64,
    twin: u64,
    /// NCCL's handle. Null where NCCL chose not to register, which it takes back all the same.
    token: usize,
}

impl Registrations {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// # Safety
    ///
    /// `comm` is theirs, not freed and used by no other thread, and has no kernel left to run.
    pub unsafe fn undo_all(&self, nccl: &Library, comm: ncclComm_t) {
        for Entry { token, .. } in std::mem::take(&mut *self.0.lock()).into_values() {
            // SAFETY: the caller's promise. NCCL forgets the registration even if a peer is gone.
            let _ = unsafe { call!(nccl, ncclCommDeregister(comm, token as *mut c_void)) };
        }
    }
}

struct Registration {
    comm: Comm,
    address: u64,
    /// An empty buffer has none, and NCCL is not told of it.
    twin: Option<Twin>,
}

impl Comm {
    /// Registers an allocation that stays until the tie has let go, unless it can have no twin.
    pub(crate) fn register_memory(
        &self,
        address: u64,
        bytes: usize,
    ) -> Result<Option<Box<dyn Tie>>> {
        let nccl = self.core.handle.nccl;
        let mut twin = None;
        if bytes > 0 {
            cuda::bind(self.context())?;
            let inside = self.core.enter()?;
            let Some(made) = Twin::of(self.context(), address)? else {
                return Ok(None);
            };
            let mut token = std::ptr::null_mut();
            // SAFETY: the comm is live and locked, and NCCL writes the handle before it returns.
            let registered = unsafe {
                call!(
                    nccl,
                    ncclCommRegister(inside.raw(), address as _, bytes, &mut token)
                )
            };
            let entry = Entry {
                bytes: bytes as u64,
                twin: made.address(),
                token: token as usize,
            };
            self.core
                .handle
                .registrations
                .0
                .lock()
                .insert(address, entry);
            drop(inside);
            if let Err(refusal) = registered {
                // SAFETY: the context is bound, and no work has been given the twin.
                unsafe { made.unmap() };
                return Err(self.core.refused(refusal));
            }
            twin = Some(made);
        }
        Ok(Some(Box::new(Registration {
            comm: self.share(),
            address,
            twin,
        })))
    }
}

impl Tie for Registration {
    fn place(&self, core: &Core, _address: u64) -> Option<Place> {
        std::ptr::eq(&*self.comm.core, core).then_some(Place::Registered)
    }

    fn retire(self: Box<Self>, _idle: bool) -> Box<dyn FnMut() -> bool + Send> {
        let (handle, address, mut twin) = (self.comm.core.handle.clone(), self.address, self.twin);
        let channel = Arc::downgrade(&self.comm.core.channel);
        Box::new(move || {
            // After a failure a peer in this process may still be writing, whatever our kernel did.
            let healthy = channel
                .upgrade()
                .is_some_and(|channel| channel.failure().is_none());
            match healthy.then(|| handle.try_enter_live()).flatten() {
                Some(inside) => {
                    let entry = handle.registrations.0.lock().remove(&address);
                    let token = entry.map_or(0, |entry| entry.token) as *mut c_void;
                    // SAFETY: the comm is live and locked, and the work on the memory has finished.
                    let _ = unsafe { call!(handle.nccl, ncclCommDeregister(inside.raw(), token)) };
                }
                None if handle.clique.strong_count() == 0 => {}
                None => return false,
            }
            if let Some(twin) = twin.take() {
                // SAFETY: ties are polled in the memory's context, once its work has finished.
                unsafe { twin.unmap() };
            }
            true
        })
    }
}

/// Holds memory that NCCL may have taken hold of before it failed.
struct UntilFreed(Weak<Clique>);

impl Handle {
    /// The twin of an address in registered memory. Any other comes back as it is.
    pub(crate) fn unregistered(&self, address: u64) -> u64 {
        match self.registrations.0.lock().range(..=address).next_back() {
            Some((start, entry)) if address - start < entry.bytes => entry.twin + (address - start),
            _ => address,
        }
    }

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
