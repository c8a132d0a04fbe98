//! Finalize, destroy, abort and revoke.
//!
//! Abort and revoke raise the flag when they are called, but enter the comm only when their group
//! ends. That gap is how one thread frees another that is blocked inside.

use super::comm::{COMMS, Comm};
use super::group::{self, Phase};
use super::{Error, Status};
use crate::net::Address;
use crate::wait::until;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Destroyed ranks that wait for the others in this process, by the first of them.
static RETIRED: Mutex<BTreeMap<Address, Vec<Arc<Comm>>>> = Mutex::new(BTreeMap::new());

pub fn set_abort_flags(comm: &Comm, raised: bool) {
    if let Some(child) = comm.state.lock().child {
        require!(
            COMMS.contains(child),
            "use after free: comm {:#x} is still linked to a failed child that was freed",
            comm.handle
        );
        COMMS.get(child).abort.set(raised);
    }
    comm.abort.set(raised);
}

/// Waits for the comm's kernels.
pub async fn drain(comm: &Comm) {
    let last = comm.state.lock().launches.last.clone();
    if let Some(mark) = last {
        mark.reached().await;
    }
}

/// Waits for the comm's kernels and graphs. After a revoke NCCL does not, and frees what graphs use.
async fn finish(comm: &Comm) {
    let has_no_graph = |graphs: &mut usize| (*graphs == 0).then_some(());
    require!(
        !comm.state.lock().revoked || comm.graphs.peek(|graphs| *graphs == 0),
        "use after free: a revoked comm is freed before its graphs"
    );
    drain(comm).await;
    until(|| comm.graphs.watch(has_no_graph)).await;
}

/// The comms to free now: all of this process's ranks if this is the last of them, else none.
fn retire(comm: Arc<Comm>) -> Vec<Arc<Comm>> {
    let Some(roster) = comm.roster.get() else {
        return vec![comm];
    };
    let me = roster.members[roster.rank];
    let local: Vec<_> = roster
        .members
        .iter()
        .filter(|other| (other.address.process, other.host) == (me.address.process, me.host))
        .collect();
    let mut retired = RETIRED.lock();
    let waiting = retired.entry(local[0].address).or_default();
    waiting.push(comm.clone());
    if waiting.len() < local.len() {
        Vec::new()
    } else {
        retired.remove(&local[0].address).unwrap_or_default()
    }
}

async fn reclaim(comm: Arc<Comm>, call: &str) -> Status {
    let _inside = comm.enter(call);
    COMMS.remove(comm.handle);
    until(|| {
        comm.status
            .watch(|status| (*status != Err(Error::IN_PROGRESS)).then_some(()))
    })
    .await;
    comm.config.check_name();
    {
        let mut state = comm.state.lock();
        state.user_ops.clear();
        std::mem::take(&mut state.registrations)
            .values()
            .for_each(|registration| registration.unpin());
        state.device.abandon();
    }
    let freed = retire(comm);
    for comm in &freed {
        finish(comm).await;
    }
    freed.iter().for_each(|comm| comm.mailbox.close());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: usize) -> Status {
    if comm == 0 {
        return Ok(());
    }
    group::call(|group| {
        let comm = group.enter("ncclCommFinalize", comm)?;
        comm.ensure_ready()?;
        if std::mem::replace(&mut comm.state.lock().finalized, true) {
            return Err(Error::INVALID_ARGUMENT);
        }
        group.defer(Phase::Setup, None, async move {
            finish(&comm).await;
            Ok(())
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: usize) -> Status {
    if comm == 0 {
        return Ok(());
    }
    let comm = Comm::entered("ncclCommDestroy", comm)?;
    comm.state.lock().destroying = true;
    // On an error NCCL returns from here, with nothing freed and its own group still open.
    group::ncclGroupStart()?;
    comm.ensure_ready()?;
    defer_reclaim(comm.clone(), "ncclCommDestroy")?;
    group::ncclGroupEnd()
}

fn defer_reclaim(comm: Arc<Comm>, call: &'static str) -> Status {
    group::call(|group| {
        group.defer(Phase::Setup, None, reclaim(comm, call));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: usize) -> Status {
    if comm == 0 {
        return Ok(());
    }
    let comm = COMMS.get(comm);
    comm.state.lock().destroying = true;
    set_abort_flags(&comm, true);
    defer_reclaim(comm, "the freeing half of ncclCommAbort")
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: usize, flags: i32) -> Status {
    if comm == 0 {
        return Ok(());
    }
    let comm = COMMS.get(comm);
    {
        let mut state = comm.state.lock();
        if flags != 0 || state.destroying || state.finalized {
            return Err(Error::INVALID_ARGUMENT);
        }
        (state.revoked, state.finalized) = (true, true);
    }
    set_abort_flags(&comm, true);
    group::call(|group| {
        group.defer(Phase::Setup, None, async move {
            let _inside = comm.enter("the draining half of ncclCommRevoke");
            drain(&comm).await;
            set_abort_flags(&comm, false);
            Ok(())
        });
        Ok(())
    })
}
