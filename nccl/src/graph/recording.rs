//! What the calls of this thread's open capture have used.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::comm::Core;
use crate::guard::Exposure;
use crate::memory::Kept;
use crate::{Comm, Error, Result, quirks};

pub(super) struct Member {
    pub comm: Comm,
    /// Which of the comm's graphs this is.
    pub number: u64,
    pub exposure: Exposure,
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

    pub fn with<T>(visit: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let visited = OPEN.try_with(|open| open.borrow_mut().as_mut().map(visit));
        visited.ok().flatten()
    }

    fn member(&mut self, core: &Core) -> Option<&mut Member> {
        let mut members = self.members.iter_mut();
        members.find(|member| std::ptr::eq(&*member.comm.core, core))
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
        open.member(core).map(drop).ok_or_else(stranger)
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

/// Notes one of NCCL's operations on a comm that has peers.
pub(crate) fn expose(core: &Core, mut exposure: Exposure) {
    if quirks::registers_in_graphs() {
        (exposure.has_registered, exposure.could_overrun) = (true, true);
    }
    if exposure.is_exposed() {
        Recording::with(|open| {
            let member = open.member(core)?;
            member.exposure = member.exposure.and(exposure);
            Some(())
        });
    }
}
