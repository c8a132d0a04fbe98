//! What the suites share on one rank: its comms, its memory and the race.

use std::cell::{Cell, OnceCell};

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nccl::Comm;
use nccl::cudarc::driver::CudaStream;
use nccl_fast::{Fast, Options};

use super::job::Message;
use super::race::{Clock, Times, Turns};
use super::raw::{self, RawComm};
use super::report::Row;
use crate::args::Compare;
use crate::buffers::Pair;
use crate::case::Case;
use crate::check::{Regions, count_wrong, require_right};
use crate::ranks::apart;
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

    fast: OnceCell<Fast>,
    checks: Cell<usize>,
}

impl<'a> Bench<'a> {
    pub fn new(comm: &'a Comm, args: &'a Compare, clock: &'a Clock) -> Result<Self> {
        Ok(Self {
            raw: RawComm::beside(comm)?,
            comm,
            args,
            clock,
            fast: OnceCell::new(),
            checks: Cell::new(0),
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
        self.send(Message::Remark(fast.choices().to_string()));
        Ok(self.fast.get_or_init(|| fast))
    }

    /// cudarc's own wrapper, on the same ranks.
    pub fn cudarc_comm(&self, stream: &Arc<CudaStream>) -> Result<&'static cudarc::nccl::Comm> {
        let (ours, theirs) = (nccl::version()?, cudarc::nccl::result::get_nccl_version());
        ensure!(
            theirs == Ok(ours.code()),
            "cudarc has loaded another NCCL than {ours}: {theirs:?}"
        );
        let id = cudarc::nccl::Id::uninit(raw::shared_id(self.comm)?.internal);
        cudarc::nccl::Comm::from_rank(stream.clone(), self.comm.rank(), self.comm.size(), id)
            .map(|comm| &*keep(comm))
            .map_err(of_cudarc)
    }

    /// Two windows of the raw comm's.
    pub fn raw_windows(&self, max_bytes: usize) -> Result<Regions> {
        let pair = keep(Pair::new(self.comm, max_bytes)?);
        // SAFETY: the pair is never freed.
        let regions = unsafe { pair.regions() };

        apart(self.comm, || {
            // SAFETY: likewise, and a `Buffer` is an allocation of NCCL's.
            [regions.send, regions.recv]
                .into_iter()
                .try_for_each(|region| unsafe { self.raw.register(region) })
        })?;
        Ok(regions)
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
        self.send(Message::Row(row));
    }

    fn send(&self, message: Message) {
        if self.comm.rank() == 0 {
            message.send();
        }
    }
}

/// Leaves `value` to the end of the job's process: on a shared GPU, a free can wait for a peer's
/// kernel that waits for this rank.
pub fn keep<'a, T>(value: T) -> &'a mut T {
    Box::leak(Box::new(value))
}

pub fn of_cudarc(error: cudarc::nccl::result::NcclError) -> anyhow::Error {
    anyhow!("cudarc: {error:?}")
}
