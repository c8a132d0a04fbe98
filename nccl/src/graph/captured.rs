//! The checks and the ordering around each launch of a graph.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl_host::{Call, CallKind};
use smallvec::SmallVec;

use super::recording::Member;
use crate::comm::Core;
use crate::enqueue::{Entered, enter_all, fail_all};
use crate::memory::{Kept, Usage};
use crate::{Error, Result};

const CALL: &str = "replay";

/// The calls in a graph that a framework has [captured](crate::Capture). It keeps their comms,
/// `Buffer`s and windows alive.
pub struct Captured {
    buffers: Vec<Kept>,
    members: Vec<Member>,
}

impl Captured {
    pub(super) fn new(members: Vec<Member>, buffers: Vec<Kept>) -> Self {
        Self { buffers, members }
    }

    /// Calls `launch`, which must launch the graph on `stream`, as work of its comms: it is ordered
    /// against the buffers' other uses, and covered by waits and deadlines.
    /// All their ranks must replay their graphs in the same order.
    ///
    /// # Panics
    ///
    /// If `launch` queues or waits for work on one of the comms. Any panic of its own fails them too.
    #[track_caller]
    pub fn replay<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        &self,
        stream: &Arc<CudaStream>,
        launch: impl FnOnce() -> Result<(), E>,
    ) -> Result<()> {
        // The graph may have been launched all the same, so the panic waits until that is noted.
        let mut panic = None;
        let replayed = self.launch(stream, || {
            let reason = match catch_unwind(AssertUnwindSafe(launch)) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => error.into().to_string(),
                Err(payload) => {
                    panic = Some(payload);
                    "`launch` panicked".to_owned()
                }
            };
            Err(Error::invalid(CALL, reason))
        });
        panic.map_or(replayed, |payload| resume_unwind(payload))
    }

    #[track_caller]
    pub(super) fn launch(
        &self,
        stream: &Arc<CudaStream>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let site = Location::caller();
        let cores: SmallVec<[&Core; 4]> = self
            .members
            .iter()
            .map(|member| &*member.comm.core)
            .collect();
        Usage::new(CALL, cores[0], stream)?.eager()?;
        cores.iter().try_for_each(|core| core.await_news(CALL))?;
        enter_all(&cores, |entered| {
            if entered.iter().any(|(_, inside)| inside.is_capturing) {
                return Err(Error::invalid(CALL, "it cannot be part of a graph"));
            }
            self.buffers
                .iter()
                .try_for_each(|buffer| buffer.join(CALL, stream))?;
            for (member, (_, inside)) in self.members.iter().zip(&mut *entered) {
                inside
                    .recorder
                    .record(&Call::bare(CallKind::Replay, member.number, site));
            }
            // The peers have been told of a launch, so an error from here on fails the comms.
            self.launch_recorded(entered, stream, launch)
                .inspect_err(|error| fail_all(entered, error))
        })?;
        cores.iter().try_for_each(|core| core.check())
    }

    fn launch_recorded(
        &self,
        entered: &mut Entered<'_, '_>,
        stream: &Arc<CudaStream>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let launched = launch();
        for buffer in &self.buffers {
            if let Err(error) = buffer.join(CALL, stream) {
                buffer.leak(error);
            }
        }
        for (_, inside) in entered {
            inside.launched_on(stream)?;
        }
        launched
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comms: Vec<_> = self.members.iter().map(|member| &member.comm).collect();
        f.debug_struct("Captured")
            .field("comms", &comms)
            .finish_non_exhaustive()
    }
}
