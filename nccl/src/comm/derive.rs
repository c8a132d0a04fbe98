//! Making a comm from another: split, shrink and recovery.

use std::ffi::c_int;
use std::sync::Arc;

use nccl_host::Channel;

use super::Comm;
use super::core::{fail_channel, gentlest_end};
use super::create::new_stream;
use super::handle::{Slot, Stage};
use super::introduction::{Acquaintance, gather, random_id};
use super::owner::TEARDOWN_WAIT;
use super::start::{Lineage, assemble, init, verify};
use super::wait::poll_until;
use crate::library::call;
use crate::poller::Backoff;
use crate::{Config, Error, Result, cuda};

/// What [`Comm::recover`] gives each survivor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Recovery {
    /// A working comm of the survivors, in their old order, on the old comm's stream.
    pub comm: Comm,
    /// For each old rank its new one, or `None` if it was lost.
    pub ranks: Vec<Option<usize>>,
}

impl Comm {
    /// Divides the ranks by `color`, and orders each part by `key` and then by old rank. All ranks
    /// must call it, each on a thread of its own; one that passes `None` gets no comm.
    ///
    /// It first waits for the comm's work. The child has this comm's settings, a stream of its own,
    /// and may outlive this comm. A rank's failure reaches the parent and all its children.
    #[track_caller]
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        let mut config = self.core.settings.config.clone();
        (config.name, config.context) = (None, None);
        self.split_with(color, key, &config)
    }

    /// Like [`split`](Self::split), with other settings for the child.
    #[track_caller]
    pub fn split_with(
        &self,
        color: Option<usize>,
        key: usize,
        config: &Config,
    ) -> Result<Option<Self>> {
        const CALL: &str = "split";
        let core = &self.core;
        core.channel.require_peers(CALL)?;
        let settings = config.resolve(CALL, &format!("{}/{}", self.name(), color.unwrap_or(0)))?;
        let context = config.context.as_ref().unwrap_or(self.context());
        cuda::require_context(CALL, "context", self.context(), context)?;
        let stream = new_stream(context)?;
        core.check()?;
        // NCCL may deadlock on a split with work outstanding.
        core.collecting(core.drain(CALL, None))?;

        let shares = core.settings.config.shares_with_split();
        let mine = (
            color,
            key,
            random_id(),
            shares || config.lends_connections(),
        );
        let all = core.collecting(gather(&core.channel, CALL, &mine))?;
        let mut members: Vec<_> = (0..self.size())
            .filter(|&rank| color.is_some() && all[rank].0 == color)
            .collect();
        members.sort_by_key(|&rank| all[rank].1);
        let place = members.iter().position(|&rank| rank == self.rank());
        let channel = place
            .map(|_| core.channel.subset(&members, &settings.options))
            .transpose();
        let channel = channel.map_err(|error| core.fail_with(error.into()))?;

        // A part is known to NCCL by its first member, since a color need not fit an `int`.
        let color = members
            .first()
            .map_or(nccl_sys::NCCL_SPLIT_NOCOLOR as c_int, |&first| {
                first as c_int
            });
        let key = place.unwrap_or(0) as c_int;
        let slot = core.handle.child_slot();
        let (nccl, written, config) = (core.handle.nccl, slot.clone(), settings.raw);
        core.set_up(CALL, move |inside| {
            // SAFETY: the comm is live and locked, and the closure owns the slot and the config.
            unsafe {
                call!(
                    nccl,
                    ncclCommSplit(
                        inside.raw(),
                        color,
                        key,
                        written.as_ptr(),
                        &mut config.get()
                    )
                )
            }
        })?;
        let Some(channel) = channel else {
            return Ok(None);
        };

        let acquaintance = Acquaintance {
            comm_id: all[members[0]].2,
            lends_connections: members.iter().any(|&rank| all[rank].3),
            ..core.acquaintance
        };
        let lineage = Lineage {
            family: core.family.clone(),
            sharing: shares.then(|| self.share()),
        };
        let child = assemble(Arc::new(channel), settings, stream, acquaintance, lineage);
        claim(child.map_err(|error| core.fail_with(error))?, &slot).map(Some)
    }

    /// A comm of all ranks but `excluded`, in their old order, on this comm's stream. Exactly the
    /// ranks that stay must call it.
    ///
    /// It works on a comm that has failed, too. Where NCCL cannot shrink one, as after a rank's
    /// death, the new comm is made from nothing. To have the ranks work out who is left, use
    /// [`recover`](Self::recover).
    #[doc(alias = "ncclCommShrink")]
    #[track_caller]
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        const CALL: &str = "shrink";
        self.core.channel.require_peers(CALL)?;
        let mut stays = vec![true; self.size()];
        for &actual in excluded {
            *stays.get_mut(actual).ok_or(Error::Rank {
                call: CALL,
                argument: "excluded",
                size: self.size(),
                actual,
            })? = false;
        }
        if !stays[self.rank()] {
            return Err(Error::invalid(
                CALL,
                format!("rank {} is excluded, so it must not call this", self.rank()),
            ));
        }
        if self.check().is_ok()
            && let Err(error) = self.core.collecting(self.core.drain(CALL, None))
            && self.check().is_ok()
        {
            return Err(error);
        }
        let survivors: Vec<_> = (0..self.size()).filter(|&rank| stays[rank]).collect();
        let channel = self
            .core
            .channel
            .survivors(&survivors, &self.core.settings.options)?;
        self.succeeded_by(Arc::new(channel), &stays)
    }

    /// After a failure, agrees with the other survivors on who is left and makes a comm of them.
    ///
    /// All survivors must call it on the same comm, usually the root of their splits. The old comm
    /// stays failed: drop it and its children, and split the new one. Going on takes a majority of
    /// the ranks that are not proven dead. A rank that the others have gone on without gets an error.
    #[track_caller]
    pub fn recover(&self) -> Result<Recovery> {
        self.core.channel.require_peers("recover")?;
        self.revoke();
        let options = &self.core.settings.options;
        let (channel, mut ranks) = self.core.channel.recover(options)?;
        let mut channel = Arc::new(channel);
        loop {
            let stays: Vec<_> = ranks.iter().map(Option::is_some).collect();
            let error = match self.succeeded_by(channel.clone(), &stays) {
                Ok(comm) => return Ok(Recovery { comm, ranks }),
                Err(error) => error,
            };
            // Another rank may have been lost meanwhile. If none was, a second try would fail too.
            let (next, renumbered) = channel.recover(options)?;
            if next.size() == channel.size() {
                return Err(error);
            }
            ranks
                .iter_mut()
                .for_each(|rank| *rank = rank.and_then(|rank| renumbered[rank]));
            channel = Arc::new(next);
        }
    }

    /// Starts NCCL on `channel`, whose ranks are those of this comm that stay.
    #[track_caller]
    fn succeeded_by(&self, channel: Arc<Channel>, stays: &[bool]) -> Result<Self> {
        const CALL: &str = "shrink";
        let core = &self.core;
        let settings = core.settings.clone();
        let mut excluded: Vec<_> = (0..self.size())
            .filter(|&rank| !stays[rank])
            .map(|rank| rank as c_int)
            .collect();
        let stage = if excluded.is_empty() {
            None
        } else {
            self.stage_for_shrinking()
        };
        self.await_direct_writes(&channel)?;
        let all = gather(
            &channel,
            CALL,
            &(stage.map(|stage| stage == Stage::Live), random_id()),
        )?;
        if stage.is_none() || all.iter().any(|(theirs, _)| *theirs != all[0].0) {
            return init(channel, settings, self.stream());
        }

        let slot = core.handle.child_slot();
        let (nccl, written, config) = (core.handle.nccl, slot.clone(), settings.raw);
        core.set_up_for(&channel, CALL, move |inside| {
            let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
            // SAFETY: the comm is locked and not freed, and the closure owns the rest. The list
            // holds distinct ranks of the comm, which NCCL does not check.
            unsafe {
                call!(
                    nccl,
                    ncclCommShrink(
                        inside.raw(),
                        list,
                        count,
                        written.as_ptr(),
                        &mut config.get(),
                        0
                    )
                )
            }
        })?;
        let acquaintance = Acquaintance {
            comm_id: all[0].1,
            ..core.acquaintance
        };
        let shares = stage == Some(Stage::Live) && settings.config.shares_with_shrunk();
        let lineage = Lineage {
            family: Arc::default(),
            sharing: shares.then(|| self.share()),
        };
        let child = assemble(
            channel.clone(),
            settings,
            self.stream(),
            acquaintance,
            lineage,
        );
        claim(child.map_err(|error| fail_channel(&channel, error))?, &slot)
    }

    /// Waits for the family's stopped kernels on this rank that can reach peers' memory. A late one
    /// still writes there, so no rank of `members` may use its buffers again before that.
    fn await_direct_writes(&self, members: &Channel) -> Result<()> {
        const CALL: &str = "recover";
        let core = &self.core;
        if core.channel.failure().is_none() || core.acquaintance.take_turns {
            return Ok(());
        }
        let handles = core.family.collect_exposed();
        if handles.is_empty() {
            return Ok(());
        }
        let mut tails = vec![None; handles.len()];
        poll_until(members, CALL, core.timeout(), || {
            let has_drained = handles.iter().zip(&mut tails).all(|(handle, tail)| {
                *tail = tail.take().or_else(|| handle.try_tail(CALL));
                tail.as_deref().is_some_and(cuda::have_ended)
            });
            members
                .failure()
                .map_or(Ok(has_drained), |failure| Err(Error::Failed(failure)))
        })
    }

    /// The stage at which NCCL can shrink this rank's comm, if there is one.
    fn stage_for_shrinking(&self) -> Option<Stage> {
        let handle = &self.core.handle;
        let stage = match self.check() {
            Ok(()) => Stage::Live,
            Err(Error::Failed(failure)) if gentlest_end(&failure) == Stage::Revoked => {
                self.core.release(Stage::Revoked);
                let waited = Backoff::start();
                while !handle.is_at(Stage::Revoked) {
                    if handle.goal() == Stage::Freed || waited.elapsed() > TEARDOWN_WAIT {
                        return None;
                    }
                    waited.pause();
                }
                Stage::Revoked
            }
            Err(_) => return None,
        };
        (handle.goal() == stage && handle.async_error().is_none()).then_some(stage)
    }
}

/// Moves NCCL's new comm from its parent's care into `child`.
fn claim(child: Comm, slot: &Slot) -> Result<Comm> {
    if !child.core.handle.take_over(slot) {
        return Err(child.core.fail_with(Error::invalid(
            "split",
            "the parent comm was aborted meanwhile",
        )));
    }
    verify(child)
}
