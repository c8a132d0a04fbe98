//! Several calls launched as one.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use nccl_host::CallKind;
use smallvec::SmallVec;

use super::draft::{Draft, Holds};
use super::launch::{is_simple, launch_group, launch_simple_group, simulate};
use super::operation::Operation;
use crate::comm::Attendance;
use crate::memory::{Hold, Usage};
use crate::{Completion, Error, OnStream, Result};

/// Launches the calls that `record` makes as one, so that they cannot wait for each other.
///
/// A thread that drives several ranks needs this. A rank that both sends and receives needs this or
/// [`send_recv`](crate::Comm::send_recv). The calls may be on different comms and streams. They run
/// in no particular order, so their buffers stay borrowed until `group` returns. If `record` fails
/// or panics, nothing is launched.
///
/// ```no_run
/// # let comm = nccl::Comm::from_env()?;
/// # let (outgoing, mut incoming) = (comm.alloc::<f32>(8)?, comm.alloc::<f32>(8)?);
/// let next = (comm.rank() + 1) % comm.size();
/// let previous = (comm.rank() + comm.size() - 1) % comm.size();
/// nccl::group(|g| {
///     g.on(&comm).send(&outgoing, next)?;
///     g.on(&comm).recv(&mut incoming, previous)
/// })?;
/// # Ok::<(), nccl::Error>(())
/// ```
#[doc(alias = "ncclGroupStart", alias = "ncclGroupEnd")]
pub fn group<'env, T>(record: impl FnOnce(&Group<'env>) -> Result<T>) -> Result<T> {
    let group = Group::new();
    let value = record(&group)?;
    group.launch().map(|()| value)
}

/// NCCL's estimate of how long a [`group`] would take. Nothing is launched.
///
/// All ranks must call it, since NCCL may connect them. It has a model only of all-reduce,
/// broadcast, reduce, all-gather and reduce-scatter, and takes a comm of one rank to need no time.
#[doc(alias = "ncclGroupSimulateEnd")]
pub fn estimate<'env>(record: impl FnOnce(&Group<'env>) -> Result<()>) -> Result<Duration> {
    let group = Group::new();
    record(&group)?;
    let mut operations = group.operations.borrow_mut();
    for operation in operations.iter() {
        operation.usage.eager()?;
    }
    // NCCL would mark their peers as connected without connecting them.
    if let Some(operation) = operations
        .iter()
        .find(|operation| operation.is_made_of_sends())
    {
        return Err(Error::unsupported(
            "estimate",
            format!("NCCL has no time model of {}", operation.usage.call),
        ));
    }
    // NCCL would launch those of one rank for real.
    operations.retain(|operation| operation.usage.core.size > 1 && operation.needs_nccl());
    let microseconds = simulate(&operations)?;
    Ok(Duration::try_from_secs_f32(microseconds / 1e6).unwrap_or(Duration::MAX))
}

/// The calls of a [`group`], whose buffers are borrowed for `'env`.
pub struct Group<'env> {
    // The cell makes `'env` invariant, so no shorter borrow can pass for it.
    operations: RefCell<SmallVec<[Operation<'env>; 4]>>,
    holds: RefCell<SmallVec<[Hold<'env>; 8]>>,
    places: RefCell<SmallVec<[OnStream<'env>; 4]>>,
}

impl<'env> Group<'env> {
    #[inline]
    fn new() -> Self {
        Self {
            operations: RefCell::default(),
            holds: RefCell::default(),
            places: RefCell::default(),
        }
    }

    #[inline(never)]
    fn keep(&self, holds: Holds<'env>) {
        self.holds
            .borrow_mut()
            .extend(holds.into_iter().filter(Hold::has_work));
    }

    #[inline]
    fn launch(&self) -> Result<()> {
        let operations = self.operations.borrow();
        if self.places.borrow().len() == 1
            && self.holds.borrow().is_empty()
            && is_simple(&operations)
        {
            return launch_simple_group(&operations);
        }
        drop(operations);
        self.launch_any()
    }

    #[inline(never)]
    fn launch_any(&self) -> Result<()> {
        let places = self.places.borrow();
        let attendances: SmallVec<[Attendance<'_>; 4]> = places
            .iter()
            .map(|place| place.comm.core.attend())
            .collect();
        let launched = launch_group(&mut self.operations.borrow_mut());
        self.holds.borrow_mut().clear();
        attendances
            .into_iter()
            .fold(launched, |result, attendance| attendance.end(result))
    }

    /// Like [`group`], but gives a handle for the work on all its comms and streams.
    pub fn with_completion(record: impl FnOnce(&Self) -> Result<()>) -> Result<Completion> {
        let places = group(|group| record(group).map(|()| group.places.borrow().clone()))?;
        Completion::of(places)
    }

    /// Adds calls to the group: on `&comm`, or on `comm.on(&stream)`.
    #[inline(always)]
    pub fn on(&self, place: impl Into<OnStream<'env>>) -> InGroup<'_, 'env> {
        let place = place.into();
        let is_same = |known: &OnStream<'_>| {
            std::ptr::eq(known.comm, place.comm) && Arc::ptr_eq(known.stream, place.stream)
        };
        let mut places = self.places.borrow_mut();
        if !places.iter().any(is_same) {
            places.push(place);
        }
        InGroup { group: self, place }
    }
}

/// A comm and stream inside a [`group`], made by [`Group::on`].
#[derive(Clone, Copy)]
#[must_use]
pub struct InGroup<'g, 'env> {
    group: &'g Group<'env>,
    place: OnStream<'env>,
}

impl<'env> InGroup<'_, 'env> {
    #[inline(always)]
    #[track_caller]
    pub(super) fn submit(
        &self,
        call: &'static str,
        kind: CallKind,
        describe: impl FnOnce(&mut Draft<'_, 'env>) -> Result<()>,
    ) -> Result<()> {
        let usage = Usage::deferred(call, &self.place.comm.core, self.place.stream)?;
        let (operation, mut holds) = (
            Operation::new(usage, kind, Location::caller()),
            Holds::default(),
        );
        let mut draft = Draft {
            operation,
            holds: &mut holds,
        };
        let described = describe(&mut draft);
        usage.core.check().and(described)?;
        self.group.operations.borrow_mut().push(draft.operation);
        if holds.iter().any(Hold::has_work) {
            self.group.keep(holds);
        }
        Ok(())
    }
}
