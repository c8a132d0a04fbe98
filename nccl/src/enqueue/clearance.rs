//! Readying recorded operations whose memory peers can reach: see [`guard`](crate::guard).

use nccl_host::{CallKind, Place};

use super::operation::Operation;
use crate::comm::Inside;
use crate::guard::Clearance;
use crate::memory::{Readable, Usage};
use crate::{Result, cuda};

/// Gives the operation its twin addresses, unless NCCL may be shown its own.
#[inline(never)]
pub(super) fn obtain(operation: &mut Operation<'_>, inside: &mut Inside<'_>) -> Result<()> {
    let Usage {
        core,
        call,
        is_captured,
        ..
    } = operation.usage;
    if core.size == 1 {
        return Ok(());
    }
    let is_watched = !core.acquaintance.lends_connections;
    if has_symmetric_kernel(operation)
        && (inside.guard.is_always_symmetric == Some(true)
            || (is_watched && takes_no_address(operation)))
    {
        return expose(operation);
    }
    if is_watched && can_be_direct(operation) {
        let bytes = operation.count * operation.dtype.size();
        match (inside.guard).admit(operation.kind, operation.peer, bytes, is_captured) {
            Clearance::Hidden => {}
            Clearance::Proposing(lane, shape) => core.channel.propose(lane, shape),
            // Another choice means that the ranks disagree, which ends this wait.
            Clearance::OnceChosen(lane, shape) => {
                core.await_channel(call, || core.channel.chosen(lane) == Some(shape))?;
                return expose(operation);
            }
            Clearance::Direct => return expose(operation),
        }
    }
    for operand in [&mut operation.send, &mut operation.recv] {
        operand.address = inside.guard.twins.of(operand.address);
    }
    Ok(())
}

/// Each end of a connection decides by its own buffer whether to use a registration, and the other
/// end of a window's transfer may be plain. Other calls put pieces of many sizes on a connection.
fn can_be_direct(operation: &Operation<'_>) -> bool {
    let places = [operation.send.place, operation.recv.place];
    match operation.is_transfer() {
        true => places.contains(&Place::Registered) && operation.peer != operation.usage.core.rank,
        false => {
            !places.contains(&Place::Plain)
                && !operation.is_composite()
                && !operation.is_made_of_sends()
        }
    }
}

fn has_symmetric_kernel(operation: &Operation<'_>) -> bool {
    let Operation {
        usage,
        kind,
        op,
        dtype,
        send,
        recv,
        ..
    } = *operation;
    matches!(
        (send.place, recv.place),
        (Place::Window { .. }, Place::Window { .. })
    ) && usage.core.uses_symmetric_kernels()
        && usage.core.quirks.has_symmetric_kernel(kind, op, dtype)
}

/// Whether NCCL's other kernels exchange no addresses for it either.
fn takes_no_address(operation: &Operation<'_>) -> bool {
    match operation.kind {
        CallKind::AllReduce => operation.send.address == operation.recv.address,
        kind => kind == CallKind::ReduceScatter,
    }
}

/// Readies an operation that keeps its own addresses.
fn expose(operation: &Operation<'_>) -> Result<()> {
    let Usage {
        core, stream, call, ..
    } = operation.usage;
    core.await_news(call)?;
    // A faulty symmetric kernel could start early, unless it follows something that cannot.
    if core.uses_symmetric_kernels() && !core.quirks.has_sound_symmetric_kernels() {
        cuda::bind(core.context())?;
        let zero = core.scratch.nccl_read(operation.usage, "scratch")?;
        // SAFETY: the lease covers the byte, which is zero already.
        unsafe { cudarc::driver::result::memset_d8_async(zero.address, 0, 1, stream.cu_stream()) }?;
    }
    Ok(())
}
