//! The checks that need to see all operations of a launch.

use std::ops::Range;

use smallvec::SmallVec;

use super::operation::Operation;
use crate::{Error, Result};

/// Whether `check_together` could refuse a lone operation that has no scalar on the device.
#[inline(always)]
pub(super) fn needs_checking(operation: &Operation<'_>) -> bool {
    let (send, recv) = (operation.send.range(), operation.recv.range());
    is_to_self(operation)
        || (operation.may_alias() && send.start < recv.end && recv.start < send.end)
}

pub(super) fn check_together(call: &'static str, operations: &[Operation<'_>]) -> Result<()> {
    if operations.iter().any(Operation::may_alias) {
        check_overlap(call, operations)?;
    }
    if operations.iter().any(is_to_self) {
        check_self_sends(operations)?;
    }
    Ok(())
}

fn check_overlap(call: &'static str, operations: &[Operation<'_>]) -> Result<()> {
    let mut ranges = SmallVec::<[_; 8]>::new();
    for operation in operations {
        ranges.extend(operation.ranges());
    }
    check_ranges(call, &mut ranges)
}

/// Refuses ranges of which one is written, as its flag says, and overlaps another. None may be empty.
pub(crate) fn check_ranges(call: &'static str, ranges: &mut [(Range<u64>, bool)]) -> Result<()> {
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    let (mut furthest, mut furthest_written) = (0..0, 0..0);
    for (range, is_written) in ranges.iter().cloned() {
        if range.start < furthest_written.end {
            return Err(Error::Overlap {
                call,
                written: furthest_written,
                other: range,
            });
        }
        if is_written && range.start < furthest.end {
            return Err(Error::Overlap {
                call,
                written: range,
                other: furthest,
            });
        }
        if is_written {
            furthest_written = range.clone();
        }
        if range.end > furthest.end {
            furthest = range;
        }
    }
    Ok(())
}

#[inline(always)]
fn is_to_self(operation: &Operation<'_>) -> bool {
    operation.is_transfer() && operation.peer == operation.usage.core.rank
}

/// NCCL pairs a rank's sends to itself with its receives in order, and copies without comparing sizes.
#[cold]
fn check_self_sends(operations: &[Operation<'_>]) -> Result<()> {
    let mut unpaired: Vec<&Operation<'_>> = Vec::new();
    let refuse = |operation: &Operation<'_>, why: &str| {
        let reason = format!("a rank's send to itself and its receive from itself {why}");
        Err(Error::invalid(operation.usage.call, reason))
    };
    for operation in operations.iter().filter(|operation| is_to_self(operation)) {
        let waiting = unpaired
            .iter()
            .position(|other| std::ptr::eq(other.usage.core, operation.usage.core));
        match waiting {
            Some(at) if unpaired[at].kind != operation.kind => {
                let other = unpaired.remove(at);
                if (other.count, other.dtype) != (operation.count, operation.dtype) {
                    let sizes = format!(
                        "{} of {} and {} of {}",
                        other.count, other.dtype, operation.count, operation.dtype
                    );
                    return refuse(
                        operation,
                        &format!("must be of one size and type, but are {sizes}"),
                    );
                }
            }
            _ => unpaired.push(operation),
        }
    }
    unpaired
        .first()
        .map_or(Ok(()), |lone| refuse(lone, "must stand in one group"))
}
