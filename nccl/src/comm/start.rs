//! Starting NCCL among ranks that have met, and putting their comm together.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use cudarc::driver::CudaStream;
use nccl_host::Channel;
use nccl_sys::{Library, ncclComm_t, ncclResult_t, ncclUniqueId};

use super::core::{Family, fail_channel};
use super::handle::{Clique, Shared};
use super::introduction::{Acquaintance, introduce};
use super::{Comm, Core, Handle, Owner, enlarge, watchdog};
use crate::config::Settings;
use crate::library::{self, Refusal, call};
use crate::quirks::{self, Quirks};
use crate::{Buffer, Error, Result, environment, log};

/// One root serving more ranks than this makes NCCL's bootstrap slow.
const RANKS_PER_ROOT: usize = 128;

/// Starts NCCL among the ranks of `channel`.
#[track_caller]
pub(super) fn init(
    channel: Arc<Channel>,
    settings: Settings,
    stream: Arc<CudaStream>,
) -> Result<Comm> {
    init_from(None, channel, settings, stream)
}

/// Like `init`, but by growing if any rank has a `parent`.
#[track_caller]
pub(super) fn init_from(
    parent: Option<&Comm>,
    channel: Arc<Channel>,
    settings: Settings,
    stream: Arc<CudaStream>,
) -> Result<Comm> {
    let spoil = |error| fail_channel(&channel, error);
    let (acquaintance, is_grown) = introduce(
        &channel,
        stream.context(),
        &settings.config,
        parent.is_some(),
    )
    .map_err(spoil)?;
    let comm = assemble(
        channel.clone(),
        settings,
        stream,
        acquaintance,
        Lineage::default(),
    )
    .map_err(spoil)?;

    // NCCL reads the setting once, perhaps while it makes the comm.
    quirks::registers_in_graphs();
    // The variable overrides the config. It would cost a thread per call and gain nothing, since
    // every call here already has a deadline.
    if environment::switch("NCCL_COMM_BLOCKING") == Some(false) {
        log::warn("NCCL_COMM_BLOCKING=0 is overridden: these comms can be interrupted without it");
        environment::set("NCCL_COMM_BLOCKING", "1");
    }
    let started = match is_grown {
        true => enlarge::start_grown(comm, parent),
        false => start_afresh(&comm.core).and_then(|()| verify(comm)),
    };
    match started {
        Err(Error::Nccl(error)) if error.code == ncclResult_t::ncclInProgress => {
            Err(Error::unsupported(
                "init",
                "NCCL has already read NCCL_COMM_BLOCKING=0 in this process; unset it",
            ))
        }
        started => started,
    }
}

#[track_caller]
fn start_afresh(core: &Arc<Core>) -> Result<()> {
    let nccl = core.handle.nccl;
    let mut ids = share_ids(nccl, &core.channel, core.settings.config.bootstrap_roots)
        .map_err(|error| core.fail_with(error))?;
    let (slot, config) = (core.handle.slot.clone(), core.settings.raw);
    let (rank, size) = (core.rank as c_int, core.size as c_int);
    core.set_up("init", move |_| {
        let mut config = config.get();
        // SAFETY: the closure owns the slot, the ids and the config; the config's strings are static.
        unsafe {
            match ids[..] {
                [id] => call!(
                    nccl,
                    ncclCommInitRankConfig(slot.as_ptr(), size, id, rank, &mut config)
                ),
                _ => call!(
                    nccl,
                    ncclCommInitRankScalable(
                        slot.as_ptr(),
                        size,
                        rank,
                        ids.len() as c_int,
                        ids.as_mut_ptr(),
                        &mut config
                    )
                ),
            }
        }
    })
}

/// Has a few ranks make NCCL's ids, and gives them to all.
#[track_caller]
fn share_ids(nccl: &Library, channel: &Channel, roots: Option<usize>) -> Result<Vec<ncclUniqueId>> {
    let (rank, size) = (channel.rank(), channel.size());
    let roots = roots.unwrap_or(size.div_ceil(RANKS_PER_ROOT)).min(size);
    let mut id = ncclUniqueId { internal: [0; _] };
    let mut mine = Vec::new();
    // Spreads exactly `roots` of them evenly, starting with rank 0.
    if rank * roots % size < roots {
        // SAFETY: NCCL writes the id before it returns.
        unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }
            .map_err(|refusal| refusal.explain(nccl, Some(rank)))?;
        mine = id_bytes(id);
    }
    ids_among(channel, "init", &mine)
}

pub(super) fn id_bytes(id: ncclUniqueId) -> Vec<u8> {
    id.internal.map(|byte| byte.to_ne_bytes()[0]).to_vec()
}

/// The ids of all ranks that have one. `mine` is this rank's, or empty.
#[track_caller]
pub(super) fn ids_among(
    channel: &Channel,
    call: &'static str,
    mine: &[u8],
) -> Result<Vec<ncclUniqueId>> {
    let all = channel.all_gather(call, mine)?;
    let ids = all
        .iter()
        .filter_map(|bytes| bytes.as_slice().try_into().ok());
    Ok(ids
        .map(|bytes: [u8; _]| ncclUniqueId {
            internal: bytes.map(|byte| byte as _),
        })
        .collect())
}

/// What a comm takes over from the one that it was made from.
#[derive(Default)]
pub(super) struct Lineage {
    pub family: Arc<Family>,
    /// The parent, if they share resources.
    pub sharing: Option<Comm>,
}

/// A comm that lacks only NCCL's handle.
pub(super) fn assemble(
    channel: Arc<Channel>,
    settings: Settings,
    stream: Arc<CudaStream>,
    acquaintance: Acquaintance,
    lineage: Lineage,
) -> Result<Comm> {
    let nccl = library::load()?;
    // First, since it makes NCCL read its config files into the environment.
    let scratch = Buffer::zeros(&stream, 1)?;
    let shared = match &lineage.sharing {
        Some(parent) => parent.core.handle.shared.clone(),
        None => settings.config.shares_resources().then(Shared::default),
    };
    let clique = Clique::join(acquaintance.comm_id);
    let quirks = Quirks::of(nccl.version());
    let copy_when_alone = settings.config.copy_when_alone;
    let core = Arc::new(Core {
        rank: channel.rank(),
        size: channel.size(),
        scratch,
        handle: Arc::new(Handle::new(
            nccl,
            stream.context(),
            &channel,
            clique,
            shared,
        )),
        quirks,
        copies_alone: channel.size() == 1
            && copy_when_alone.unwrap_or(quirks.leaks_without_tasks()),
        acquaintance,
        family: lineage.family,
        collected: AtomicBool::new(false),
        callers: AtomicUsize::new(0),
        channel,
        stream,
        settings,
    });
    core.family.add(&core);
    watchdog::watch(&core);
    Ok(Comm {
        owner: Arc::new(Owner::new(core.clone(), lineage.sharing)),
        core,
    })
}

/// Every length check rests on NCCL's seeing the comm as the host channel does.
pub(super) fn verify(comm: Comm) -> Result<Comm> {
    // SAFETY: the comm is live and locked.
    let place = unsafe { place_of(comm.core.handle.nccl, comm.core.enter()?.raw()) };
    let [rank, size, device] = place.map_err(|refusal| comm.core.refused(refusal))?;
    if [rank, size, device] != [comm.rank(), comm.size(), comm.device()] {
        let reason =
            format!("expected {comm:?}, but NCCL made rank {rank} of {size} on GPU {device}");
        return Err(comm.core.fail_with(Error::invalid("init", reason)));
    }
    Ok(comm)
}

/// The rank, the size and the GPU of a comm, as NCCL has them.
///
/// # Safety
///
/// `raw` is a live comm of `nccl`'s that no other thread is using.
pub(super) unsafe fn place_of(nccl: &Library, raw: ncclComm_t) -> Result<[usize; 3], Refusal> {
    let [mut rank, mut size, mut device] = [-1; 3];
    // SAFETY: the caller's promise, and NCCL writes the numbers before it returns.
    unsafe {
        call!(nccl, ncclCommUserRank(raw, &mut rank))?;
        call!(nccl, ncclCommCount(raw, &mut size))?;
        call!(nccl, ncclCommCuDevice(raw, &mut device))?;
    }
    Ok([rank, size, device].map(|number| number as usize))
}
