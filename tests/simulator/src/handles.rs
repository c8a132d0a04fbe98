//! Handles that are never reused, and the count of live objects.

use crate::ffi::In;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static LIVE: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
const KINDS: [&str; 11] = [
    "allocation",
    "stream",
    "event",
    "module",
    "graph",
    "comm",
    "redop",
    "registration",
    "window",
    "devcomm",
    "empty group",
];

/// Counts as one live object of its kind until it is dropped.
pub struct Live(&'static str);

impl Live {
    pub fn new(kind: &'static str) -> Self {
        *LIVE.lock().entry(kind).or_default() += 1;
        Self(kind)
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        *LIVE.lock().entry(self.0).or_default() -= 1;
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclSimLiveObjects(kind: In<c_char>) -> usize {
    let live = LIVE.lock();
    let count = |kind: &str| live.get(kind).copied().unwrap_or(0);
    match kind.text() {
        None => KINDS.into_iter().map(count).sum(),
        Some(kind) if KINDS.contains(&&*kind) => count(&kind),
        Some(kind) => misuse!("ncclSimLiveObjects: {kind:?} is not one of {KINDS:?}"),
    }
}

/// A value that looks like a pointer and that no other object has had.
pub fn fresh() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5100_0000);
    NEXT.fetch_add(16, SeqCst)
}

/// The live objects of one kind.
pub struct Handles<T> {
    kind: &'static str,
    table: Mutex<BTreeMap<usize, (Arc<T>, Live)>>,
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self {
            kind,
            table: Mutex::new(BTreeMap::new()),
        }
    }

    pub fn add(&self, object: Arc<T>) -> usize {
        let handle = fresh();
        self.insert(handle, object);
        handle
    }

    pub fn insert(&self, handle: usize, object: Arc<T>) {
        self.table
            .lock()
            .insert(handle, (object, Live::new(self.kind)));
    }

    pub fn contains(&self, handle: usize) -> bool {
        self.table.lock().contains_key(&handle)
    }

    pub fn get(&self, handle: usize) -> Arc<T> {
        self.table
            .lock()
            .get(&handle)
            .unwrap_or_else(|| self.unknown(handle))
            .0
            .clone()
    }

    pub fn remove(&self, handle: usize) -> Arc<T> {
        self.table
            .lock()
            .remove(&handle)
            .unwrap_or_else(|| self.unknown(handle))
            .0
    }

    fn unknown(&self, handle: usize) -> ! {
        misuse!(
            "use of {} {handle:#x}, which was destroyed or never made",
            self.kind
        )
    }
}
