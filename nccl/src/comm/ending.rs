//! The ways of ending NCCL's comm.
//!
//! `ncclCommAbort` both raises the flag that frees a blocked thread and frees the comm under that
//! thread. Inside a group it raises the flag at once but leaves the rest to `ncclGroupEnd`. So an
//! abort here opens a group, aborts, takes the lock once the blocked thread has let go of it, and
//! only then ends the group. `ncclCommRevoke` works the same way.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::handle::{Handle, Stage};
use crate::background::{self, BRIEFLY};
use crate::library::call;
use crate::poller::Backoff;
use crate::{Result, cuda};

impl Handle {
    /// Starts to revoke or abort the comm, after `first`. No call may find the comm healthy any more.
    pub(super) fn interrupt(
        self: &Arc<Self>,
        mut goal: Stage,
        first: impl FnOnce() + Send + 'static,
    ) {
        if self.is_borrowed {
            return self.give_back();
        }
        let mut plan = self.plan.lock();
        if plan.goal >= goal {
            return;
        }
        // A revoke ends by lowering the flag, which the comms that share it must go on seeing.
        // After one, NCCL would free the comm without waiting for its graphs.
        if plan.setting_up > 0
            || self.graphs.has_had_any()
            || self.shared.is_some()
            || self.slot.load(Ordering::Acquire).is_null()
        {
            goal = Stage::Freed;
        }
        plan.goal = goal;
        let handle = self.clone();
        background::spawn("nccl-abort", BRIEFLY, move || {
            first();
            // Before any call to the driver, which may be held up by a free that waits for a kernel.
            handle.symmetric.stop_kernels();
            handle.symmetric.desert_peers();
            if let Err(error) = handle.interrupt_now(goal) {
                tracing::warn!("{error}");
            }
        });
    }

    fn interrupt_now(&self, goal: Stage) -> Result<()> {
        let mut stage = self.stage.lock();
        if *stage >= goal {
            return Ok(());
        }
        // Init writes the slot soon after it starts, unless it fails first.
        while self.slot.load(Ordering::Acquire).is_null() && self.plan.lock().setting_up > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        // The flag must go up even in a context that has failed.
        let _ = cuda::bind(&self.context);
        let (nccl, raw) = (self.nccl, self.slot.load(Ordering::Acquire));
        // SAFETY: the stage lock keeps `raw` from being freed twice, and NCCL accepts null. The
        // group defers all but raising the flag until no thread is inside, and none enters later.
        let outcome = unsafe {
            call!(nccl, ncclGroupStart()).and_then(|()| {
                let raised = match goal {
                    Stage::Revoked => call!(nccl, ncclCommRevoke(raw, 0)),
                    _ => call!(nccl, ncclCommAbort(raw)),
                };
                drop(self.enter());
                self.graphs.destroy_all();
                if goal == Stage::Freed && self.has_exposed_memory() {
                    self.await_kernels();
                    self.registrations.undo_all(nccl, raw);
                    self.symmetric.free_all(nccl, raw, false);
                }
                raised.and(call!(nccl, ncclGroupEnd()))
            })
        };
        *stage = goal;
        if goal == Stage::Freed {
            self.forget();
        }
        outcome.map_err(|refusal| refusal.explain(nccl, Some(self.rank)).into())
    }

    /// NCCL waits for its own kernels before it frees what they use, but not for users'. Nobody
    /// waits for this thread, so a kernel that never ends leaks its comm.
    fn await_kernels(&self) {
        let waited = Backoff::start();
        let events = loop {
            match self.try_tail("abort") {
                Some(events) => break events,
                None => waited.pause(),
            }
        };
        while !cuda::have_ended(&events) {
            waited.pause();
        }
    }

    /// Starts to destroy a comm that nothing can use any more. NCCL waits for the ranks on this
    /// host to do the same, and so does the process's exit, for up to `patience`.
    pub(super) fn destroy(self: &Arc<Self>, patience: Duration) -> Receiver<Result<()>> {
        if self.is_borrowed {
            self.give_back();
            return mpsc::channel().1;
        }
        self.plan.lock().goal = Stage::Freed;
        let handle = self.clone();
        background::spawn("nccl-destroy", patience, move || {
            handle.await_kernels();
            handle.symmetric.await_peers();
            handle.destroy_now()
        })
    }

    fn destroy_now(&self) -> Result<()> {
        let mut stage = self.stage.lock();
        if *stage == Stage::Freed {
            return Ok(());
        }
        let inside = self.enter();
        cuda::bind(&self.context)?;
        // SAFETY: both locks are held, and the stage says that the comm has not been freed.
        let outcome = unsafe {
            self.registrations.undo_all(self.nccl, inside.raw());
            self.symmetric.free_all(self.nccl, inside.raw(), true);
            match call!(self.nccl, ncclCommFinalize(inside.raw())) {
                Ok(()) => call!(self.nccl, ncclCommDestroy(inside.raw())),
                // NCCL destroys no comm that has an error.
                Err(refusal) => call!(self.nccl, ncclCommAbort(inside.raw())).and(Err(refusal)),
            }
        };
        *stage = Stage::Freed;
        self.forget();
        outcome.map_err(|refusal| refusal.explain(self.nccl, Some(self.rank)).into())
    }

    /// Ends a borrow. NCCL's comm and its work are left as they are.
    fn give_back(&self) {
        self.plan.lock().goal = Stage::Freed;
        *self.stage.lock() = Stage::Freed;
        self.forget();
    }

    /// Lets go of what had to outlive NCCL's comm.
    fn forget(&self) {
        let children = std::mem::take(&mut self.plan.lock().children);
        for child in children {
            // SAFETY: the swap takes the only copy of a child that nobody claimed, or null.
            let _ = unsafe {
                call!(
                    self.nccl,
                    ncclCommAbort(child.swap(std::ptr::null_mut(), Ordering::AcqRel))
                )
            };
        }
        self.plan.lock().clique = None;
    }
}
