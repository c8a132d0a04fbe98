//! Readying recorded operations whose memory peers can reach: see [`guard`](crate::guard).

use std::hash::{DefaultHasher, Hasher};

use super::launch::Entered;
use super::operation::Operation;
use crate::comm::{Core, Inside};
use crate::guard::Exposure;
use crate::memory::{Readable, Usage};
use crate::{Result, cuda, graph};

#[inline(never)]
pub(super) fn obtain(
    operations: &mut [Operation<'_>],
    entered: &mut Entered<'_, '_>,
) -> Result<()> {
    for (core, inside) in entered.iter_mut().filter(|(core, _)| core.size > 1) {
        let is_own = |operation: &&Operation<'_>| std::ptr::eq(operation.usage.core, *core);
        for operation in operations.iter_mut() {
            if is_own(&&*operation) && !operation.can_be_direct() {
                hide_registrations(operation, inside);
            }
        }
        if inside.is_capturing {
            // Nothing runs until the capture has been compared.
            for operation in operations.iter().filter(is_own) {
                graph::expose(core, operation.exposure());
            }
        } else {
            clear_collectives(operations, core, inside)?;
            clear_transfers(operations, core, inside)?;
        }
        let own = operations.iter().filter(is_own);
        own.filter(|operation| operation.can_be_direct())
            .try_for_each(shield)?;
    }
    Ok(())
}

fn clear_collectives(
    operations: &mut [Operation<'_>],
    core: &Core,
    inside: &mut Inside<'_>,
) -> Result<()> {
    let (mut digest, mut exposure) = (DefaultHasher::new(), Exposure::default());
    for operation in operations.iter().filter(|each| each.is_collective_of(core)) {
        digest.write_u64(operation.call().fingerprint(0));
        exposure = exposure.and(operation.exposure());
    }
    if !exposure.is_exposed() {
        return Ok(());
    }
    let now = inside.recorder.mark();
    let clearance = inside.guard.collectives(digest.finish(), exposure, &now);
    if !clearance.obtain(operations[0].usage.call, core)? {
        let own = operations
            .iter_mut()
            .filter(|each| each.is_collective_of(core));
        own.for_each(|operation| hide_registrations(operation, inside));
    }
    Ok(())
}

fn clear_transfers(
    operations: &mut [Operation<'_>],
    core: &Core,
    inside: &mut Inside<'_>,
) -> Result<()> {
    let now = inside.recorder.mark();
    for operation in operations {
        let is_own = std::ptr::eq(operation.usage.core, core) && operation.is_transfer();
        if is_own && operation.can_be_direct() && operation.peer != core.rank {
            let clearance = inside.guard.transfer(&operation.call(), &now);
            if !clearance.obtain(operation.usage.call, core)? {
                hide_registrations(operation, inside);
            }
        }
    }
    Ok(())
}

fn hide_registrations(operation: &mut Operation<'_>, inside: &Inside<'_>) {
    for operand in [&mut operation.send, &mut operation.recv] {
        operand.address = inside.guard.twins.of(operand.address);
    }
}

/// Keeps a faulty symmetric kernel from starting early, by queueing something that cannot.
fn shield(operation: &Operation<'_>) -> Result<()> {
    let Usage { core, stream, .. } = operation.usage;
    if core.uses_symmetric_kernels() && !core.quirks.has_sound_symmetric_kernels() {
        cuda::bind(core.context())?;
        let zero = core.scratch.nccl_read(operation.usage, "scratch")?;
        // SAFETY: the lease covers the byte, which is zero already.
        unsafe { cudarc::driver::result::memset_d8_async(zero.address, 0, 1, stream.cu_stream()) }?;
    }
    Ok(())
}
