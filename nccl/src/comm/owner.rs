//! What happens when the last reference to a comm is dropped.

use std::sync::Arc;
use std::time::Duration;

use nccl_host::Cause;

use super::handle::Stage;
use super::{Comm, Core, watchdog};
use crate::poller::Backoff;
use crate::{Result, log};

/// NCCL's teardown takes about half a second, or as long as the other ranks on the host take to
/// start theirs. Ranks may drop comms in different orders, so after this it goes on unwatched.
pub(super) const TEARDOWN_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Owner {
    core: Option<Arc<Core>>,
    /// The comm whose resources this one shares.
    _parent: Option<Comm>,
}

impl Owner {
    pub fn new(core: Arc<Core>, parent: Option<Comm>) -> Self {
        Self {
            core: Some(core),
            _parent: parent,
        }
    }

    pub fn end(&mut self) -> Result<()> {
        let Some(core) = self.core.take() else {
            return Ok(());
        };
        if std::thread::panicking() {
            core.collect(core.channel.fail(Cause::Panicked(String::new())));
        }
        let drained = if core.handle.is_settled() {
            Ok(())
        } else {
            core.drain("drop", None)
        };

        let Some(failure) = core.channel.failure() else {
            let destroyed = core
                .handle
                .destroy(core.timeout())
                .recv_timeout(TEARDOWN_WAIT);
            return drained.and(destroyed.unwrap_or(Ok(())));
        };
        if core.is_known_to_this_thread() {
            core.collect(failure.clone());
        }
        if !(core.is_collected()
            || core.settings.config.stays_alive
            || watchdog::has_nothing_at_risk(&core))
        {
            // Released now, a copy that is queued behind the work would return garbage as `Ok`.
            watchdog::adopt(&core, failure);
            return Ok(());
        }
        core.release(Stage::Freed);
        let waited = Backoff::start();
        while !core.handle.is_at(Stage::Freed) && waited.elapsed() < TEARDOWN_WAIT {
            waited.pause();
        }
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            log::warn(format_args!("while dropping a comm: {error}"));
        }
    }
}
