//! Making a larger comm from another: growing, and admitting restarted ranks.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use nccl_host::{Cause, Channel, MAX_RANKS, UniqueId};
use nccl_sys::ncclResult_t;

use super::Comm;
use super::introduction::gather;
use super::start::{id_bytes, ids_among, init, init_from, verify};
use crate::library::{self, Refusal, call};
use crate::{Error, Result, log};

const GROW: &str = "grow";

impl Comm {
    /// Lets the job's restarted ranks back in, if any are waiting in [`from_env`](Self::from_env).
    /// All ranks must call it, at a point where newcomers can start. It works on every NCCL.
    ///
    /// It gives a comm of these ranks and the [`newcomers`](Self::newcomers), in the job's original
    /// order, with this one's settings and stream. Go on with that, and drop this one.
    ///
    /// It gives `None` if nobody waits: at no cost while no rank is missing, and else after one
    /// exchange between the hosts. It also does, with a warning, if a newcomer fails half-way.
    /// This comm is then as it was.
    #[track_caller]
    pub fn admit(&self) -> Result<Option<Self>> {
        let core = &self.core;
        let start = |channel| {
            core.drain("admit", None)?;
            init(channel, core.settings.clone(), self.stream())
        };
        let admitted = core.channel.admit(&core.settings.options, start, |cause| {
            log::warn(format_args!(
                "rank {}: no rank was admitted: {cause}",
                self.rank()
            ));
        });
        core.collecting(admitted.map_err(Into::into))
    }

    /// The ranks that came in by the [`admit`](Self::admit) which made this comm, or the one that
    /// it was split, shrunk or recovered from. They came without the job's state.
    pub fn newcomers(&self) -> &[usize] {
        self.core.channel.newcomers()
    }

    /// The number that this rank had when its job met. It outlasts recovery and restarts.
    pub fn job_rank(&self) -> usize {
        self.core.channel.job_rank(self.rank())
    }

    /// The number of ranks that its job met with.
    pub fn job_size(&self) -> usize {
        self.core.channel.job_size()
    }

    /// A comm of `size` ranks: these, with their numbers, and after them new ones, which call
    /// [`from_id`](Self::from_id) with the same `id` and `size`. It needs NCCL 2.29.2 or later.
    ///
    /// All ranks must call it. It first waits for the comm's work. The new comm has this one's
    /// settings and stream, and neither's failure is the other's, with one exception: a failure
    /// inside NCCL's own grow aborts this comm, which [`recover`](Self::recover) then replaces.
    #[track_caller]
    #[doc(alias = "ncclCommGrow", alias = "ncclCommGetUniqueId")]
    pub fn grow(&self, id: &UniqueId, size: usize) -> Result<Self> {
        let core = &self.core;
        core.channel.require_peers(GROW)?;
        library::later(GROW, core.handle.nccl)?;
        core.check()?;
        core.collecting(core.drain(GROW, None))?;
        let mine = (id.to_bytes().to_vec(), size);
        let all = core.collecting(gather(&core.channel, GROW, &mine))?;
        if let Some(odd) = all.iter().position(|theirs| *theirs != all[0]) {
            // The ids are secret, so they are not shown.
            return Err(Error::Unequal {
                call: GROW,
                what: "`id` and `size`",
                difference: format!("rank {odd}'s differ from rank 0's"),
            });
        }
        if size <= self.size() || size > MAX_RANKS {
            let least = self.size() + 1;
            let reason = format!("`size` must be from {least} to {MAX_RANKS}, but is {size}");
            return Err(Error::invalid(GROW, reason));
        }
        let channel = Channel::join(id, self.rank(), size, &core.settings.options)?;
        let settings = core.settings.clone();
        core.collecting(init_from(
            Some(self),
            Arc::new(channel),
            settings,
            self.stream(),
        ))
    }
}

/// Has NCCL make `comm` by growing, and the ranks agree to go on with it. Only the old ranks have
/// a `parent`.
#[track_caller]
pub(super) fn start_grown(comm: Comm, parent: Option<&Comm>) -> Result<Comm> {
    let started = grow_into(&comm, parent).and_then(|()| verify(comm));
    let parent = parent.map(|parent| &parent.core);
    if let (Err(_), Some(parent)) = (&started, parent) {
        // NCCL talks over the parent's sockets, and may be blocked on one or have left a message there.
        parent.give_up(Cause::Aborted);
    }
    let comm = started?;
    // Nothing may fail after this, or some ranks would go on with the old comm after all.
    let (core, old) = (&comm.core, parent.map(|parent| &*parent.channel));
    let confirmed = core.channel.confirm_growth(old, &core.settings.options);
    core.collecting(confirmed.map_err(Into::into))?;
    Ok(comm)
}

#[track_caller]
fn grow_into(comm: &Comm, parent: Option<&Comm>) -> Result<()> {
    let core = &comm.core;
    let later = library::later(GROW, core.handle.nccl)?;
    let mut mine = Vec::new();
    if let Some(parent) = parent.filter(|parent| parent.rank() == 0) {
        let later = later.clone();
        mine = parent.core.set_up_for(&core.channel, GROW, move |inside| {
            let mut id = Default::default();
            // SAFETY: the comm is live and locked, and NCCL writes the id before it returns.
            unsafe { call!(later, ncclCommGetUniqueId(inside.raw(), &mut id)) }?;
            Ok(id_bytes(id))
        })?;
    }
    let ids = core.collecting(ids_among(&core.channel, GROW, &mine))?;

    let (slot, config) = (core.handle.slot.clone(), core.settings.raw);
    let (rank, size) = (core.rank as c_int, core.size as c_int);
    let parent = parent.map(|parent| parent.core.handle.clone());
    core.set_up(GROW, move |_| {
        let id = ids.first().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: `old` is null, or live and locked. The closure owns the slot, the id and the config.
        let grow = |old, id, rank| unsafe {
            call!(
                later,
                ncclCommGrow(old, size, id, rank, slot.as_ptr(), &mut config.get())
            )
        };
        let Some(parent) = parent else {
            return grow(ptr::null_mut(), id, rank);
        };
        // Of the old ranks, only the id's maker passes it.
        let id = if rank == 0 { id } else { ptr::null() };
        let ended = Refusal("ncclCommGrow", ncclResult_t::ncclInvalidUsage);
        (parent.set_up(|inside| grow(inside.raw(), id, -1))).unwrap_or(Err(ended))
    })
}
