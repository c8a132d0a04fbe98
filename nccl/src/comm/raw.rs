//! NCCL's own handles: borrowing someone else's comm, and lending ours out.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::CudaStream;
use nccl_host::Channel;
use nccl_sys::{ncclComm_t, ncclWindow_t};

use super::Comm;
use super::introduction::Acquaintance;
use super::start::{Lineage, assemble, place_of};
use crate::memory::Usage;
use crate::symmetric::RawDevComm;
use crate::{Config, DevComm, Error, Result, WindowSource, cuda, library};

impl Comm {
    /// Wraps a comm that other code in this process owns, such as PyTorch. It involves no peer.
    /// Calls go on `stream`; cudarc's `wrap_borrowed_stream` makes one of a raw handle.
    ///
    /// Nothing here aborts, revokes, finalizes or destroys `raw`, or ends the process. The peers
    /// may make their calls by any means, so calls are not compared and no rank is named: a wait
    /// ends at the deadline, and the work stays queued until the owner stops it. What needs the
    /// host channel is refused: splitting, shrinking, growing, recovery, `exchange`, registration,
    /// windows, devcomms and graphs. Of `config`, NCCL's own settings and the context are ignored.
    ///
    /// # Safety
    ///
    /// - `raw` is a blocking comm that has finished its init, of the first `libnccl.so.2` that the
    ///   process loaded.
    /// - It stays alive, and no other thread calls NCCL on it, during each call on the result. No
    ///   such call is made inside a group that the owner has opened.
    /// - Every rank matches this one's calls, or makes none.
    #[track_caller]
    pub unsafe fn borrow_raw(
        raw: ncclComm_t,
        stream: &Arc<CudaStream>,
        config: &Config,
    ) -> Result<Self> {
        const CALL: &str = "borrow_raw";
        if raw.is_null() {
            let reason = "`raw` is null; its owner may make it only at the first collective";
            return Err(Error::invalid(CALL, reason));
        }
        let config = config.clone().exit_on_uncollected_failure(false);
        let settings = config.resolve(CALL, "borrowed")?;
        let nccl = nccl_sys::load_resident()?;
        library::load()?;
        let context = stream.context();
        cuda::require_primary(CALL, context)?;
        cuda::prepare(CALL, stream)?;
        // SAFETY: the caller's promise.
        let place = unsafe { place_of(nccl, raw) };
        let [rank, size, device] = place.map_err(|refusal| refusal.explain(nccl, None))?;
        if device != context.ordinal() {
            return Err(Error::Device {
                call: CALL,
                argument: "stream",
                expected: device,
                actual: context.ordinal(),
            });
        }
        let channel = Arc::new(Channel::borrowed(rank, size, &settings.options)?);
        let acquaintance = Acquaintance::with_nobody(context)?;
        let comm = assemble(
            channel,
            settings,
            stream.clone(),
            acquaintance,
            Lineage::default(),
        )?;
        comm.core.handle.slot.store(raw, Ordering::Release);
        Ok(comm)
    }

    /// Whether it came from [`borrow_raw`](Self::borrow_raw).
    pub fn is_borrowed(&self) -> bool {
        self.core.channel.is_borrowed()
    }

    /// Lends NCCL's handle to `call`, under the comm's lock and with its GPU current.
    ///
    /// The handle is good only there, since a failure frees the comm from another thread. A `call`
    /// that is blocked in NCCL is freed as any is, and the failure takes the place of its result.
    /// Waits cover what it queues on the comm's stream, but it is not compared with the peers' calls.
    ///
    /// # Safety
    ///
    /// - `call` does not keep the handle, use this `Comm`, or abort, revoke, finalize or destroy it.
    /// - It closes each group that it opens, and keeps NCCL's contract for what it calls.
    /// - What it makes with the handle does not share the comm's resources, and what it registers
    ///   is deregistered before the comm ends, which after a failure is at once.
    pub unsafe fn with_raw<T>(&self, call: impl FnOnce(ncclComm_t) -> T) -> Result<T> {
        const CALL: &str = "with_raw";
        let (core, stream) = (&self.core, self.stream_ref());
        Usage::new(CALL, core, stream)?.eager()?;
        let attendance = core.attend();
        let lent = core.handle.set_up(|inside| {
            let value = call(inside.raw());
            inside.launched_on(stream).map(|()| value)
        });
        let ended = || Error::invalid(CALL, "the comm ended before NCCL could be called");
        // The comm's failure says more than that it has ended.
        attendance.end(Ok(lent))?.unwrap_or_else(|| Err(ended()))
    }

    /// NCCL's handle of one of this comm's windows, and where `window` starts in it, in bytes.
    ///
    /// It is good while the window lives and the comm has not failed. Nothing tracks its use: queue
    /// that work on the comm's stream, [`wait`](Self::wait) for it before the window is used on
    /// another stream or dropped, and never deregister it.
    pub fn raw_window(&self, window: &impl WindowSource) -> Result<(ncclWindow_t, usize)> {
        const CALL: &str = "raw_window";
        let handle = window.nccl_window(Usage::new(CALL, &self.core, self.stream_ref())?);
        let handle = handle.ok_or_else(|| Error::invalid(CALL, "`window` is another comm's"))?;
        Ok((handle.raw as ncclWindow_t, handle.offset as usize))
    }
}

impl DevComm {
    /// NCCL's `ncclDevComm`, in host memory and in the layout of the loaded release, which
    /// [`sys::device`](crate::sys::device) has. Kernels take it by value.
    ///
    /// It is good while this lives and the comm has not failed. Nothing tracks its use: run such
    /// kernels one after another with those of launchers, wait for them before this is dropped,
    /// and never destroy it. Make them inside [`Comm::with_raw`], on the comm's stream, so that a
    /// failure frees nothing under them.
    pub fn as_raw(&self) -> *const c_void {
        match &self.parts().made.raw {
            RawDevComm::V2_28(raw) => ptr::from_ref(raw).cast(),
            RawDevComm::V2_32(raw) => ptr::from_ref(raw).cast(),
        }
    }
}
