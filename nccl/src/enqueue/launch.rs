//! Handing checked operations to NCCL.

use cudarc::driver::DriverError;
use nccl_host::Call;
use nccl_sys::ncclSimInfo_t;
use smallvec::SmallVec;

use super::issue::{in_group, in_group_until};
use super::operation::Operation;
use super::together::{check_together, needs_checking};
use crate::comm::{Core, Inside};
use crate::library::{Refusal, call};
use crate::memory::{Readable, Usage};
use crate::{Error, Result, cuda};

/// The locked comms of a launch.
type Entered<'e, 'a> = [(&'e Core, &'e mut Inside<'a>)];

/// Launches one operation, whose comm was found healthy after it was entered.
#[inline(always)]
pub(super) fn launch_one(operation: Operation<'_>, inside: &mut Inside<'_>) -> Result<()> {
    let core = operation.usage.core;
    if operation.is_exposed() || !operation.is_one_call() || needs_checking(&operation) {
        return launch(&[operation], &mut [(core, inside)]);
    }
    // The steps of `launch` that are left in the usual case.
    operation.record(&mut inside.recorder);
    // SAFETY: the comm is live and locked, and `Usage` has bound its context.
    let issued = unsafe { operation.issue_one_call(inside.raw()) };
    inside
        .launched_on(operation.usage.stream)
        .map_err(|error| core.fail_with(error))?;
    issued.map_err(|refusal| core.refused(refusal))
}

/// Launches operations as one group.
pub(super) fn launch_group(operations: &mut [Operation<'_>]) -> Result<()> {
    // NCCL pairs transfers in order, those inside its all-to-alls too. This way it does not matter
    // where each rank has put its own among the collectives.
    operations.sort_by_key(Operation::is_transfer);
    enter_all(operations, |entered| launch(operations, entered))
}

/// NCCL's estimate, in microseconds, for operations that it then does not launch.
pub(super) fn simulate(operations: &[Operation<'_>]) -> Result<f32> {
    let mut info = ncclSimInfo_t::initializer();
    enter_all(operations, |entered| {
        let Some(nccl) = entered.first().map(|(core, _)| core.handle.nccl) else {
            return Ok(());
        };
        // SAFETY: NCCL writes the estimate before it returns.
        let end = || unsafe { call!(nccl, ncclGroupSimulateEnd(&mut info)) };
        conclude(
            entered,
            in_group_until(nccl, || issue_all(operations, entered), end),
        )
    })?;
    Ok(info.estimatedTime.max(0.0))
}

/// Launches a kernel of the user's as work of `usage`'s comm.
#[inline]
pub(crate) fn launch_kernel(
    usage: Usage<'_>,
    call: &Call,
    launch: impl FnOnce() -> Result<(), DriverError>,
) -> Result<()> {
    let mut inside = usage.core.enter()?;
    inside.recorder.record(call);
    launch()?;
    inside.launched_on(usage.stream)
}

/// Runs `then` with all the operations' comms locked, if all are healthy.
fn enter_all(
    operations: &[Operation<'_>],
    then: impl FnOnce(&mut Entered<'_, '_>) -> Result<()>,
) -> Result<()> {
    let mut cores = SmallVec::<[&Core; 8]>::new();
    let mut checked = None;
    for Operation { usage, .. } in operations {
        // The program has run since the operation was described, and may have begun a capture.
        if checked.replace(std::sync::Arc::as_ptr(usage.stream))
            != Some(std::sync::Arc::as_ptr(usage.stream))
        {
            cuda::prepare(usage.call, usage.stream)?;
        }
        if !cores.iter().any(|&known| std::ptr::eq(known, usage.core)) {
            cores.push(usage.core);
        }
    }
    cores.sort_unstable_by_key(|core| core.handle.lock_order());
    let mut insides = SmallVec::<[Inside<'_>; 2]>::new();
    for core in &cores {
        insides.push(core.enter()?);
    }
    let mut entered = SmallVec::<[(&Core, &mut Inside<'_>); 2]>::new();
    for (core, inside) in cores.iter().zip(&mut insides) {
        entered.push((core, inside));
    }
    then(&mut entered)
}

#[inline(always)]
fn position(entered: &Entered<'_, '_>, operation: &Operation<'_>) -> usize {
    if entered.len() == 1 {
        return 0;
    }
    entered
        .iter()
        .position(|(core, _)| std::ptr::eq(*core, operation.usage.core))
        .expect("every comm was entered")
}

#[inline(never)]
fn launch(operations: &[Operation<'_>], entered: &mut Entered<'_, '_>) -> Result<()> {
    let Some(first) = operations.first() else {
        return Ok(());
    };
    check_together(operations)?;
    for operation in operations {
        operation.record(&mut entered[position(entered, operation)].1.recorder);
    }
    if operations.iter().any(Operation::is_exposed) {
        await_peers(operations, entered)?;
    }
    let issued = if operations.len() == 1 && !first.is_composite() {
        // SAFETY: the comm was found healthy under its lock, and `Usage` or `enter_all` bound its context.
        unsafe { first.issue(entered[0].1.raw()) }
    } else if operations.iter().any(Operation::needs_nccl) {
        let nccl = first.usage.core.handle.nccl;
        in_group(nccl, || issue_all(operations, entered))
    } else {
        issue_all(operations, entered)
    };
    for operation in operations {
        let (core, inside) = &mut entered[position(entered, operation)];
        inside
            .launched_on(operation.usage.stream)
            .map_err(|error| core.fail_with(error))?;
    }
    conclude(entered, issued)
}

/// A peer writes as many elements as its own call has, straight into registered memory. Once a
/// kernel is queued nothing can keep it from running, so the calls are compared before that.
#[cold]
fn await_peers(operations: &[Operation<'_>], entered: &Entered<'_, '_>) -> Result<()> {
    let prepare = |core: &Core, inside: &Inside<'_>| {
        let own = || {
            operations
                .iter()
                .filter(|operation| std::ptr::eq(operation.usage.core, core))
        };
        if let Some(operation) = own().find(|operation| operation.could_overrun()) {
            core.await_agreement(operation.usage.call, inside)?;
        }
        own()
            .filter(|operation| operation.is_exposed())
            .try_for_each(shield)
    };
    let mut with_peers = entered.iter().filter(|(core, _)| core.size > 1);
    with_peers
        .try_for_each(|(core, inside)| prepare(core, inside))
        .inspect_err(|error| fail_all(entered, error))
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

fn issue_all(operations: &[Operation<'_>], entered: &Entered<'_, '_>) -> Result<(), Refusal> {
    operations.iter().try_for_each(|operation| {
        let (core, inside) = &entered[position(entered, operation)];
        if entered.len() > 1 {
            // NCCL launches a one-rank collective at once, on whichever GPU is current.
            let unbound = |_| {
                Refusal(
                    "cuCtxSetCurrent",
                    nccl_sys::ncclResult_t::ncclUnhandledCudaError,
                )
            };
            cuda::bind(core.context()).map_err(unbound)?;
        }
        // SAFETY: the comm was found healthy under its lock, and its context is current.
        unsafe { operation.issue(inside.raw()) }
    })
}

#[inline(always)]
fn conclude(entered: &Entered<'_, '_>, issued: Result<(), Refusal>) -> Result<()> {
    match issued {
        Ok(()) => Ok(()),
        Err(refusal) => {
            let cause = entered
                .iter()
                .find(|(core, _)| core.channel.failure().is_some())
                .unwrap_or(&entered[0]);
            let error = cause.0.refused(refusal);
            fail_all(entered, &error);
            Err(error)
        }
    }
}

/// NCCL drops all of a group that fails, and leaves each of its comms in a state that is not safe to use.
#[cold]
fn fail_all(entered: &Entered<'_, '_>, error: &Error) {
    for (core, _) in entered {
        core.fail_with(error.clone());
    }
}
