//! What the suites share on one rank: its comms, its memory and the race.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nccl::Comm;
use nccl::cudarc::driver::CudaStream;
use nccl_fast::{Fast, Options};

use super::race::{Clock, Times, Turns};
use super::raw::{self, RawComm};
use super::report::{Row, Table};
use crate::args::Compare;
use crate::buffers::Pair;
use crate::case::Case;
use crate::check::{Regions, count_wrong, require_right};
use crate::ranks::{apart, meet};
use crate::run::Run;

/// One way of doing a case's work, and the memory on which its results are checked.
pub struct Side<'a, M> {
    pub name: &'static str,
    pub run: Run<'a>,
    pub memory: M,
}

impl<'a, M> Side<'a, M> {
    pub fn new(name: &'static str, memory: M, run: Run<'a>) -> Self {
        Self { name, run, memory }
    }
}

/// A side's name and times.
pub type Timed = (&'static str, Times);

pub struct Bench<'a> {
    pub comm: &'a Comm,
    pub raw: RawComm<'a>,
    pub args: &'a Compare,
    clock: &'a Clock,
    table: &'a Table,
    fast: OnceCell<Fast>,
    checks: Cell<usize>,
    rows: RefCell<Vec<Row>>,
    /// Never freed after an error, when raw work may still be using it.
    kept: ManuallyDrop<RefCell<Vec<Rc<dyn Any>>>>,
}

impl<'a> Bench<'a> {
    pub fn new(
        comm: &'a Comm,
        args: &'a Compare,
        clock: &'a Clock,
        table: &'a Table,
    ) -> Result<Self> {
        Ok(Self {
            raw: RawComm::beside(comm)?,
            comm,
            args,
            clock,
            table,
            fast: OnceCell::new(),
            checks: Cell::new(0),
            rows: RefCell::default(),
            kept: ManuallyDrop::default(),
        })
    }

    /// Our low-latency collectives, with the limit on blocks that NCCL has.
    pub fn fast(&self) -> Result<&Fast> {
        if let Some(fast) = self.fast.get() {
            return Ok(fast);
        }
        let limit = std::env::var("NCCL_MAX_CTAS").ok();
        let options = match limit.and_then(|limit| limit.trim().parse().ok()) {
            Some(blocks) => Options::new().blocks(blocks),
            None => Options::new(),
        };
        let fast = apart(self.comm, || Ok(Fast::with(self.comm, options)?))?;
        if self.comm.rank() == 0 {
            self.table.remark(&fast.choices().to_string());
        }
        Ok(self.fast.get_or_init(|| fast))
    }

    /// cudarc's own wrapper, on the same ranks.
    pub fn cudarc_comm(&self, stream: &Arc<CudaStream>) -> Result<cudarc::nccl::Comm> {
        let id = cudarc::nccl::Id::uninit(raw::shared_id(self.comm)?.internal);
        cudarc::nccl::Comm::from_rank(stream.clone(), self.comm.rank(), self.comm.size(), id)
            .map_err(of_cudarc)
    }

    /// Two windows of the raw comm's, which last as long as it does.
    pub fn raw_windows(&self, max_bytes: usize) -> Result<Regions> {
        let pair = Pair::new(self.comm, max_bytes)?;
        // SAFETY: the pair is kept until the raw comm has gone.
        let regions = unsafe { pair.regions() };
        self.keep(pair);
        apart(self.comm, || {
            // SAFETY: likewise, and a `Buffer` is an allocation of NCCL's.
            [regions.send, regions.recv]
                .into_iter()
                .try_for_each(|region| unsafe { self.raw.register(region) })
        })?;
        Ok(regions)
    }

    /// Puts off dropping `value` until all suites are over: on a shared GPU, a free can wait for a
    /// peer's kernel that waits for this rank.
    pub fn keep<T: Any>(&self, value: T) -> Rc<RefCell<T>> {
        let value = Rc::new(RefCell::new(value));
        self.kept.borrow_mut().push(value.clone());
        value
    }

    /// `units` in a turn, which make `calls` calls, for `milliseconds` unless the user says otherwise.
    pub fn turns(&self, units: usize, calls: usize, milliseconds: usize) -> Turns {
        let time = Duration::from_millis(self.args.milliseconds.unwrap_or(milliseconds) as u64);
        Turns { units, calls, time }
    }

    /// Times the sides in turn, and then has `wrong` count each one's wrong elements on a seed's data.
    pub fn race<M>(
        &self,
        sides: Vec<Side<'_, M>>,
        turns: Turns,
        wrong: impl Fn(&M, usize, &mut Run<'_>) -> Result<u64>,
    ) -> Result<Vec<Timed>> {
        let (mut runs, sides): (Vec<_>, Vec<_>) = sides
            .into_iter()
            .map(|side| (side.run, (side.name, side.memory)))
            .unzip();
        // Only `overhead` leaves work queued at the end of a turn.
        let settle = || match self.comm.size() {
            1 => Ok(self.comm.context().synchronize()?),
            _ => Ok(()),
        };
        let times = self
            .clock
            .race(self.comm.rank(), &mut runs, turns, settle)?;
        for ((name, memory), run) in sides.iter().zip(&mut runs) {
            let mut settled: Run = Box::new(|units| run(units).and_then(|()| settle()));
            // Each check has other data, so that nothing stale can pass it.
            let seed = self.checks.replace(self.checks.get() + 1);
            require_right(name, wrong(memory, seed, &mut settled).context(*name)?)?;
        }
        Ok(sides.into_iter().map(|(name, _)| name).zip(times).collect())
    }

    /// A race of sides that each make `calls` in a unit.
    pub fn race_calls(
        &self,
        sides: Vec<Side<'_, Vec<(Case, Regions)>>>,
        turns: Turns,
    ) -> Result<Vec<Timed>> {
        self.race(sides, turns, |calls, seed, run| {
            count_wrong(self.comm, calls, seed, || run(1))
        })
    }

    pub fn report(&self, row: Row) {
        if self.comm.rank() == 0 {
            self.table.row(&row);
        }
        self.rows.borrow_mut().push(row);
    }

    pub fn finish(self) -> Result<Vec<Row>> {
        meet(self.comm)?;
        self.raw.destroy()?;
        meet(self.comm)?;
        drop(ManuallyDrop::into_inner(self.kept));
        Ok(self.rows.into_inner())
    }
}

pub fn of_cudarc(error: cudarc::nccl::result::NcclError) -> anyhow::Error {
    anyhow!("cudarc: {error:?}")
}
