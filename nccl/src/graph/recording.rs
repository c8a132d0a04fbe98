//! What the calls of this thread's open capture have used.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::comm::Core;
use crate::memory::Kept;
use crate::{Comm, Error, Result};

pub(super) struct Member {
    pub comm: Comm,
    /// Which of the comm's graphs this is.
    pub number: u64,
}

pub(super) struct Recording {
    /// In their `lock_order`.
    pub members: Vec<Member>,
    pub buffers: Vec<Kept>,
    pub site: &'static Location<'static>,
    /// The stream of a safe capture. Without one the program vouches for any stream and memory.
    pub own_stream: Option<Arc<CudaStream>>,
}

thread_local! {
    static OPEN: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

impl Recording {
    pub fn is_open() -> bool {
        OPEN.with_borrow(Option::is_some)
    }

    pub fn open(self) {
        OPEN.set(Some(self));
    }

    /// `None` only while the thread ends.
    pub fn close() -> Option<Self> {
        OPEN.try_with(RefCell::take).ok().flatten()
    }

    fn with<T>(visit: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let visited = OPEN.try_with(|open| open.borrow_mut().as_mut().map(visit));
        visited.ok().flatten()
    }
}

/// Refuses a call on a capturing stream, unless it belongs in this thread's recording.
#[cold]
pub(crate) fn admit(call: &'static str, core: &Core, stream: &Arc<CudaStream>) -> Result<()> {
    let admitted = Recording::with(|open| {
        if open
            .own_stream
            .as_ref()
            .is_some_and(|own| !Arc::ptr_eq(own, stream))
        {
            return Err(Error::Capturing { call });
        }
        let stranger = || Error::invalid(call, "the capture was not begun with this comm");
        let is_its = |member: &Member| std::ptr::eq(&*member.comm.core, core);
        open.members
            .iter()
            .any(is_its)
            .then_some(())
            .ok_or_else(stranger)
    });
    admitted.unwrap_or(Err(Error::Capturing { call }))
}

/// Refuses memory that a graph cannot keep alive, unless the program has vouched for it.
#[cold]
pub(crate) fn admit_borrowed(call: &'static str, argument: &'static str) -> Result<()> {
    if Recording::with(|open| open.own_stream.is_none()) == Some(true) {
        return Ok(());
    }
    let reason = format!("a graph cannot keep `{argument}` alive; use a `Buffer` or a `Window`");
    Err(Error::invalid(call, reason))
}

pub(crate) fn keep(buffer: Kept) {
    Recording::with(|open| open.buffers.push(buffer));
}
