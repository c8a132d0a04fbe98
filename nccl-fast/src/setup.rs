//! Making a `Fast`: finding out what can run, in a way that leaves all ranks with one answer.
//!
//! Where ranks share a GPU, an allocation, a free or a copy to the host can wait for a peer's kernel
//! that waits for this rank. So the ranks meet on the host between those and any collective.

use std::sync::Arc;

use nccl::cudarc::driver::result;
use nccl::cudarc::driver::sys::CUdevice_attribute;
use nccl::kernel_rt as rt;
use nccl::{Comm, Error, Result, Support};

use crate::engine::Engine;
use crate::fallback::Widening;
use crate::kernels::Kernels;
use crate::limits::MOST_RANKS;
use crate::{Algorithm, Choices, Fast, NEW, Options, Shared, tune, verify};

/// Something that all ranks have, or why one lacks it.
pub type Verdict<T> = std::result::Result<T, String>;

#[track_caller]
pub fn make(comm: &Comm, options: Options) -> Result<Fast> {
    comm.wait()?;
    require_equal(comm, NEW, "the options", &format!("{options:?}"))?;
    options.validate()?;

    let loaded = Kernels::load(comm)
        .and_then(|kernels| Ok(verify::runs(comm, &kernels)?.map(|()| Arc::new(kernels))));
    let loaded = loaded.unwrap_or_else(|error| Err(error.to_string()));
    let kernels = agree(
        comm,
        loaded.map_err(|why| {
            format!(
                "rank {} cannot run this crate's kernels: {why}",
                comm.rank()
            )
        }),
    )?;
    // Peers wait for the buckets' kernels, so those go ahead of the computation's.
    let (_, most_urgent) = result::stream::get_priority_range()?;
    let side = comm.context().new_stream_with_priority(most_urgent)?;
    let assemble = |engine, widening, choices| {
        Fast(Arc::new(Shared {
            kernels: kernels.clone(),
            engine,
            widening,
            choices,
            side: side.clone(),
            comm: rt::share(comm),
        }))
    };

    let reason = match engine(comm, &kernels, options)? {
        Err(reason) => reason,
        Ok(engine) => {
            let untimed = Choices::fixed(options, options.algorithm.unwrap_or(Algorithm::Bulk));
            let mut fast = assemble(Some(engine), None, untimed);
            match agree(comm, verify::collectives(&fast)?)? {
                Err(reason) => reason,
                Ok(()) if options.algorithm.is_some() => return Ok(fast),
                Ok(()) => {
                    let choices = Choices::timed(options, tune::measure(&fast)?);
                    Arc::get_mut(&mut fast.0).expect("no clone is left").choices = choices;
                    return Ok(fast);
                }
            }
        }
    };
    if options.excludes_nccl() {
        return Err(Error::Unsupported {
            call: NEW,
            reason: format!("the options rule out NCCL, but {reason}"),
        });
    }
    let widening = match &kernels {
        Ok(kernels) if options.exact_sums && comm.size() > 1 => {
            Some(Widening::new(comm, kernels.clone())?)
        }
        _ => None,
    };
    meet(comm)?;
    Ok(assemble(None, widening, Choices::nccl(options, reason)))
}

#[track_caller]
fn engine(
    comm: &Comm,
    kernels: &Verdict<Arc<Kernels>>,
    options: Options,
) -> Result<Verdict<Engine>> {
    let ranks = comm.size();
    if !(2..=MOST_RANKS).contains(&ranks) {
        return Ok(Err(format!(
            "this crate's collectives take 2 to {MOST_RANKS} ranks, and the comm has {ranks}"
        )));
    }
    let kernels = match kernels {
        Ok(kernels) => kernels.clone(),
        Err(reason) => return Ok(Err(reason.clone())),
    };
    let in_reach = match comm.lsa_team() {
        Ok(team) if team.size() == ranks => Ok(()),
        Ok(team) => Err(format!(
            "only {} of the {ranks} ranks can reach each other's memory (LSA)",
            team.size()
        )),
        Err(error) => Err(error.to_string()),
    };
    if let Err(reason) = agree(comm, in_reach)? {
        return Ok(Err(reason));
    }
    if let Support::Missing(reason) = comm.capabilities()?.lsa {
        return Ok(Err(reason));
    }
    // Blocks wait for their peers', so all must be resident, and each may take a multiprocessor.
    let multiprocessors = comm
        .context()
        .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let room = multiprocessors as u32 / rt::ranks_on_gpu(comm);
    let offers = comm.exchange(&[room.min(options.blocks) as u8])?;
    let blocks = offers.concat().into_iter().min().unwrap_or(0);
    if blocks == 0 {
        return Ok(Err("a GPU has more ranks than multiprocessors".to_owned()));
    }
    match Engine::new(comm, kernels, blocks.into(), room as usize) {
        Err(Error::Unsupported { reason, .. }) => Ok(Err(reason)),
        made => made.map(Ok),
    }
}

/// Returns once all ranks have come here. It does not use the GPU.
#[track_caller]
pub fn meet(comm: &Comm) -> Result<()> {
    comm.exchange(&[]).map(drop)
}

/// `mine`, unless some rank has a complaint; then the first of those.
#[track_caller]
fn agree<T>(comm: &Comm, mine: Verdict<T>) -> Result<Verdict<T>> {
    let all = comm.exchange(mine.as_ref().err().map_or(&[], |reason| reason.as_bytes()))?;
    let complaint = all.iter().find(|reason| !reason.is_empty());
    Ok(complaint.map_or(mine, |reason| {
        Err(String::from_utf8_lossy(reason).into_owned())
    }))
}

#[track_caller]
pub fn require_equal(
    comm: &Comm,
    call: &'static str,
    what: &'static str,
    mine: &str,
) -> Result<()> {
    let all = comm.exchange(mine.as_bytes())?;
    rt::require_equal(
        call,
        what,
        all.iter().map(|terms| String::from_utf8_lossy(terms)),
    )
}
