//! The objects that NCCL holds handles to.
//!
//! A handle is a number that is never reused, so a stale one is an error. Each object belongs to
//! an instance of the plugin, because NCCL never closes a connection whose set-up was aborted.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::abi::{Handle, Status};
use crate::error::{Error, Result};

/// Hands a number to NCCL.
pub fn handle(number: usize) -> Handle {
    ptr::without_provenance_mut(number)
}

/// A handle that is not null and equals no other.
pub fn unique_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    handle(NEXT.fetch_add(1, Ordering::Relaxed))
}

struct Entry<T> {
    instance: usize,
    object: Arc<Mutex<T>>,
}

pub struct Registry<T>(Mutex<BTreeMap<usize, Entry<T>>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, instance: Handle, object: T) -> Handle {
        let key = unique_handle();
        let entry = Entry {
            instance: instance.addr(),
            object: Arc::new(Mutex::new(object)),
        };
        self.entries().insert(key.addr(), entry);
        key
    }

    /// Runs `body` with only this object locked.
    pub fn with<R>(&self, key: Handle, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let object = self.find(key, |entry| Arc::clone(&entry.object))?;
        let mut object = object
            .lock()
            .map_err(|_| Error::new(Status::InternalError, "an earlier call panicked"))?;
        body(&mut object)
    }

    pub fn instance_of(&self, key: Handle) -> Result<Handle> {
        self.find(key, |entry| handle(entry.instance))
    }

    pub fn remove(&self, key: Handle) -> Result {
        // Dropped after the table is unlocked, since dropping may wait for the GPU.
        let entry = self.entries().remove(&key.addr());
        entry.map(drop).ok_or_else(not_open)
    }

    pub fn remove_all_of(&self, instance: Handle) {
        let mut removed = Vec::new();
        self.entries().retain(|_, entry| {
            let stays = entry.instance != instance.addr();
            if !stays {
                removed.push(Arc::clone(&entry.object));
            }
            stays
        });
        drop(removed);
    }

    fn find<R>(&self, key: Handle, read: impl FnOnce(&Entry<T>) -> R) -> Result<R> {
        self.entries()
            .get(&key.addr())
            .map(read)
            .ok_or_else(not_open)
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<usize, Entry<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn not_open() -> Error {
    Error::invalid("the handle is not open")
}
