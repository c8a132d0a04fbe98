//! Handing checked operations to NCCL.

use cudarc::driver::DriverError;
use nccl_host::{Call, CallKind};
use nccl_sys::ncclSimInfo_t;
use smallvec::SmallVec;

use super::clearance;
use super::issue::{in_group, in_group_until};
use super::operation::Operation;
use super::together::{check_together, needs_checking};
use crate::comm::{Core, Inside};
use crate::library::{Refusal, call};
use crate::memory::Usage;
use crate::{Error, Result, cuda};

/// The locked comms of a launch.
pub(crate) type Entered<'e, 'a> = [(&'e Core, &'e mut Inside<'a>)];

/// Launches one operation, whose comm was found healthy after it was entered.
#[inline(always)]
pub(super) fn launch_one(operation: Operation<'_>, inside: &mut Inside<'_>) -> Result<()> {
    let core = operation.usage.core;
    if inside.is_capturing || !is_usual(&operation) {
        return launch(
            operation.usage.call,
            &mut [operation],
            &mut [(core, inside)],
        );
    }
    // The steps of `launch` that are left in the usual case.
    operation.record(&mut inside.recorder);
    // SAFETY: the comm is live and locked, and `Usage` has bound its context.
    let issued = unsafe { operation.issue_one_call(inside.raw()) };
    conclude_usual(operation.usage, inside, issued)
}

/// Whether it needs nothing but to be recorded and given to NCCL.
#[inline(always)]
fn is_usual(operation: &Operation<'_>) -> bool {
    let is_plain = !operation.usage.is_captured && !operation.is_exposed();
    is_plain && operation.is_one_call() && !needs_checking(operation)
}

/// Whether operations of one comm and stream, with no holds, can go to `launch_simple_group`.
#[inline(always)]
pub(super) fn is_simple(operations: &[Operation<'_>]) -> bool {
    !operations.is_empty()
        && operations.iter().all(is_usual)
        && operations.is_sorted_by_key(Operation::is_transfer)
}

/// The steps of `launch_group` that are left in the usual case.
pub(super) fn launch_simple_group(operations: &[Operation<'_>]) -> Result<()> {
    let usage @ Usage { core, stream, .. } = operations[0].usage;
    let mut inside = core.enter()?;
    cuda::prepare(usage.call, stream)?;
    check_capture(usage, &inside)?;
    record_grouping(operations, core, &mut inside);
    for operation in operations {
        operation.record(&mut inside.recorder);
    }
    let issued = in_group(core.handle.nccl, || {
        // SAFETY: the comm is live and locked, and its context has just been bound.
        let issue = |operation: &Operation<'_>| unsafe { operation.issue_one_call(inside.raw()) };
        operations.iter().try_for_each(issue)
    });
    conclude_usual(usage, &mut inside, issued)?;
    drop(inside);
    core.check()
}

/// Like `launch_one`, for a send and a receive.
#[inline(always)]
pub(super) fn launch_pair(
    send: Operation<'_>,
    recv: Operation<'_>,
    inside: &mut Inside<'_>,
) -> Result<()> {
    let (core, may_alias) = (send.usage.core, send.may_alias() || recv.may_alias());
    if inside.is_capturing || may_alias || !is_usual(&send) || !is_usual(&recv) {
        return launch(send.usage.call, &mut [send, recv], &mut [(core, inside)]);
    }
    send.record(&mut inside.recorder);
    recv.record(&mut inside.recorder);
    let raw = inside.raw();
    let issued = in_group(
        core.handle.nccl,
        #[inline(always)]
        // SAFETY: as in `launch_one`.
        || unsafe {
            send.issue_one_call(raw)?;
            recv.issue_one_call(raw)
        },
    );
    conclude_usual(send.usage, inside, issued)
}

#[inline(always)]
fn conclude_usual(
    usage: Usage<'_>,
    inside: &mut Inside<'_>,
    issued: Result<(), Refusal>,
) -> Result<()> {
    inside
        .launched_on(usage.stream)
        .map_err(|error| usage.core.fail_with(error))?;
    issued.map_err(|refusal| usage.core.refused(refusal))
}

/// Launches operations as one group.
pub(super) fn launch_group(operations: &mut [Operation<'_>]) -> Result<()> {
    // NCCL pairs transfers in order, those inside its all-to-alls too. This way it does not matter
    // where each rank has put its own among the collectives.
    operations.sort_by_key(Operation::is_transfer);
    let cores = cores_of(operations)?;
    let call = match operations {
        [only] => only.usage.call,
        _ => "group",
    };
    enter_all(&cores, |entered| launch(call, operations, entered))
}

/// NCCL's estimate, in microseconds, for operations that it then does not launch.
pub(super) fn simulate(operations: &[Operation<'_>]) -> Result<f32> {
    let mut info = ncclSimInfo_t::initializer();
    enter_all(&cores_of(operations)?, |entered| {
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
    usage.core.await_news(usage.call)?;
    let mut inside = usage.core.enter()?;
    check_capture(usage, &inside)?;
    inside.recorder.record(call);
    launch()?;
    note_launch(usage, &mut inside)
}

#[inline(always)]
fn check_capture(usage: Usage<'_>, inside: &Inside<'_>) -> Result<()> {
    if inside.is_capturing && !usage.is_captured {
        let reason =
            "a graph is being captured on the comm, so calls must go on the capture's stream";
        return Err(Error::invalid(usage.call, reason));
    }
    Ok(())
}

#[inline(always)]
fn note_launch(usage: Usage<'_>, inside: &mut Inside<'_>) -> Result<()> {
    match usage.is_captured {
        true => Ok(()),
        false => inside.launched_on(usage.stream),
    }
}

/// The operations' comms, in the order in which they are entered.
fn cores_of<'a>(operations: &[Operation<'a>]) -> Result<SmallVec<[&'a Core; 8]>> {
    let mut cores = SmallVec::<[&Core; 8]>::new();
    let mut checked = None;
    for Operation { usage, .. } in operations {
        // The program has run since the operation was described, and may have begun or ended a capture.
        let place = (std::sync::Arc::as_ptr(usage.stream), usage.is_captured);
        if (checked.replace(place) != Some(place) || usage.is_captured)
            && Usage::new(usage.call, usage.core, usage.stream)?.is_captured != usage.is_captured
        {
            return Err(Error::Capturing { call: usage.call });
        }
        if !cores.iter().any(|&known| std::ptr::eq(known, usage.core)) {
            cores.push(usage.core);
        }
    }
    cores.sort_unstable_by_key(|core| core.handle.lock_order());
    Ok(cores)
}

/// Runs `then` with the comms locked, if all are healthy. They must be in their `lock_order`.
pub(crate) fn enter_all(
    cores: &[&Core],
    then: impl FnOnce(&mut Entered<'_, '_>) -> Result<()>,
) -> Result<()> {
    let mut insides = SmallVec::<[Inside<'_>; 2]>::new();
    for core in cores {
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
fn launch(
    call: &'static str,
    operations: &mut [Operation<'_>],
    entered: &mut Entered<'_, '_>,
) -> Result<()> {
    if operations.is_empty() {
        return Ok(());
    }
    check_together(call, operations)?;
    for operation in &*operations {
        check_capture(operation.usage, entered[position(entered, operation)].1)?;
    }
    for (core, inside) in entered.iter_mut() {
        record_grouping(operations, core, inside);
    }
    for operation in &*operations {
        operation.record(&mut entered[position(entered, operation)].1.recorder);
    }
    for operation in operations.iter_mut().filter(|each| each.is_exposed()) {
        clearance::obtain(operation, entered[position(entered, operation)].1)
            .inspect_err(|error| fail_all(entered, error))?;
    }
    let (operations, first) = (&*operations, &operations[0]);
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
        note_launch(operation.usage, inside).map_err(|error| core.fail_with(error))?;
    }
    conclude(entered, issued)
}

/// NCCL reorders and merges the collectives of a group, so ranks must group them alike.
#[inline(always)]
fn record_grouping(operations: &[Operation<'_>], core: &Core, inside: &mut Inside<'_>) {
    let own = operations.iter().filter(|each| each.is_collective_of(core));
    if let count @ 2.. = own.count() {
        let group = Call::bare(CallKind::Group, count as u64, operations[0].site);
        inside.recorder.record(&group);
    }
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
pub(crate) fn fail_all(entered: &Entered<'_, '_>, error: &Error) {
    for (core, _) in entered {
        core.fail_with(error.clone());
    }
}
