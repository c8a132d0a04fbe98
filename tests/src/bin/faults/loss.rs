//! Jobs that lose a rank.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use nccl::{Comm, Config, OnStream, Op};
use nccl_tests::report::Report;

use crate::{checked_sum, failure_of, harm, job_rank, on_threads};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum How {
    Kill,
    Stop,
    Panic,
    Return,
    NeverJoin,
}

#[derive(clap::Args)]
pub struct Lose {
    how: How,
    victim: usize,
    /// The comm's timeout in seconds, from when it has been made
    #[arg(long, default_value_t = 60.0)]
    limit: f64,
    /// Works on a window
    #[arg(long)]
    window: bool,
    /// Is lost while the others replay a graph
    #[arg(long)]
    graph: bool,
}

/// A comm of all ranks whose timeout may be too short for starting a job.
fn impatient(limit: Duration) -> Result<Comm> {
    let started = Comm::from_env()?;
    checked_sum(&started, &mut started.alloc(1)?)?;
    let config = Config::new()
        .context(started.context().clone())
        .timeout(limit);
    Ok(Comm::from_env_with(&config)?)
}

impl Lose {
    pub fn run(&self) -> Result<()> {
        let (rank, limit) = (job_rank(), Duration::from_secs_f64(self.limit));
        if self.how == How::NeverJoin {
            nccl::device_count().and(nccl::version())?;
            if rank != self.victim {
                Report::print(rank, "waiting", "");
                let error = failure_of(
                    Comm::from_env_with(&Config::new().timeout(limit)).map_err(Into::into),
                )?;
                Report::print(rank, "named", error);
            }
            return Ok(());
        }
        Report::print(rank, "starting", "");
        let comm = if self.how == How::Stop {
            impatient(limit)?
        } else {
            Comm::from_env()?
        };
        Report::print(rank, "started", "");
        match self.window {
            true => self.work(&comm, comm.window(1024)?),
            false => self.work(&comm, comm.alloc(1024)?),
        }
    }

    fn work<K>(&self, comm: &Comm, mut values: nccl::Buffer<u32, K>) -> Result<()> {
        let (rank, processes) = (comm.rank(), harm::processes(comm)?);
        (0..3).try_for_each(|_| checked_sum(comm, &mut values))?;
        let sum = |on: OnStream<'_>, _: &mut ()| on.all_reduce_in_place(&mut values, Op::Sum);
        let mut graph = self.graph.then(|| comm.capture((), sum)).transpose()?;
        // A slow rank may hear of the loss before it is out of this.
        let met = comm.exchange(&[]).map_err(Into::into);
        if rank == self.victim {
            // Lets the others get well into their next call.
            std::thread::sleep(Duration::from_millis(50));
            Report::print(rank, "lost", "");
            match self.how {
                How::Kill => harm::die(),
                How::Panic => panic!("on purpose"),
                How::Stop => harm::stop(),
                How::Return | How::NeverJoin => return Ok(()),
            }
            Report::print(rank, "out", failure_of(comm.recover().map_err(Into::into))?);
            return Ok(());
        }

        Report::print(rank, "waiting", "");
        let work = |_| match &mut graph {
            Some(graph) => Ok(graph.replay().and_then(|()| comm.wait())?),
            None => checked_sum(comm, &mut values),
        };
        Report::print(rank, "named", failure_of(met.and_then(work))?);
        let recovery = comm.recover()?;
        checked_sum(&recovery.comm, &mut recovery.comm.alloc(1024)?)?;
        Report::print(rank, "recovered", format_args!("{:?}", recovery.ranks));
        if self.how == How::Stop && recovery.comm.rank() == 0 {
            harm::wake(processes[self.victim]);
        }
        Ok(())
    }
}

pub fn flood() -> Result<()> {
    let comm = Comm::from_env()?;
    let (processes, mut values) = (harm::processes(&comm)?, comm.alloc(256)?);
    checked_sum(&comm, &mut values)?;
    comm.exchange(&[])?;
    if comm.rank() > 0 {
        harm::stop();
        Report::print(
            comm.rank(),
            "named",
            failure_of(comm.barrier().map_err(Into::into))?,
        );
        return Ok(());
    }

    let queued = AtomicUsize::new(0);
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut seen = usize::MAX;
            while std::mem::replace(&mut seen, queued.load(Relaxed)) != seen {
                std::thread::sleep(Duration::from_millis(500));
            }
            Report::print(0, "aborting", seen);
            comm.abort();
        });
        (1..=100_000).try_for_each(|count| {
            comm.all_reduce_in_place(&mut values, Op::Sum)
                .map(|()| queued.store(count, Relaxed))
        })
    });
    Report::print(0, "named", failure_of(result.map_err(Into::into))?);
    let stream = comm.stream();
    drop(comm);
    Report::print(0, "dropped", "");
    stream.synchronize()?;
    Report::print(0, "drained", "");
    processes[1..].iter().copied().for_each(harm::wake);
    Ok(())
}

pub fn uncollected(dropped: bool, shared: bool) -> Result<()> {
    let parent = impatient(Duration::from_secs(3))?;
    let config = Config::new().timeout(parent.timeout()).split_share(shared);
    let idle = parent.split_with(Some(0), 0, &config)?.unwrap();
    let comm = idle.split(Some(0), 0)?.unwrap();
    let (stream, mut values) = (comm.stream(), comm.alloc(256)?);
    checked_sum(&comm, &mut values)?;
    if comm.rank() + 1 == comm.size() {
        parent.exchange(&[])?;
        std::thread::sleep(Duration::from_millis(500));
        harm::die();
    }
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    let _ = parent.exchange(&[]);
    if comm.rank() > 0 {
        // Stopping this rank's kernel would let rank 0's finish.
        Report::print(
            comm.rank(),
            "named",
            failure_of(comm.wait().map_err(Into::into))?,
        );
        stream.synchronize()?;
        Report::print(comm.rank(), "drained", "");
        return Ok(());
    }
    let _kept = (!dropped).then_some(comm);
    Report::print(0, "copying", "");
    Report::print(0, "garbage", stream.clone_dtoh(&values)?[0]);
    Ok(())
}

/// One thread drives two ranks, is handed the failure by one, and lives on past the limit.
pub fn one_driver() -> Result<()> {
    let limit = Duration::from_secs(4);
    let comms = nccl_tests::gpu::in_process(2, &Config::new().timeout(limit))?;
    let mut values = [comms[0].alloc::<u32>(64)?, comms[1].alloc(64)?];
    let mut both = |ops: [Op; 2]| {
        let mut calls = comms.iter().zip(&mut values).zip(ops);
        nccl::group(|g| {
            calls.try_for_each(|((comm, values), op)| g.on(comm).all_reduce_in_place(values, op))
        })
    };
    both([Op::Sum; 2])?;
    Report::print(
        0,
        "named",
        failure_of(
            both([Op::Sum, Op::Max])
                .and_then(|()| comms[0].wait())
                .map_err(Into::into),
        )?,
    );
    drop(comms);
    std::thread::sleep(limit + Duration::from_secs(1));
    Report::print(0, "finished", "");
    Ok(())
}

/// Rank 1 dies once rank 0's stream is full, so that rank 0 is blocked in whichever call comes next.
pub fn full_stream(phase: usize) -> Result<()> {
    let comm = Comm::from_env()?;
    let (stream, mut warm) = (comm.stream(), comm.alloc(256)?);
    let (send, mut recv) = (
        stream.alloc_zeros::<u32>(256)?,
        stream.alloc_zeros::<u32>(256)?,
    );
    checked_sum(&comm, &mut warm)?;
    let _ = comm.exchange(&[]);
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_secs(1));
        harm::die();
    }
    let flood = || -> Result<()> {
        comm.all_reduce_in_place(&mut warm, Op::Sum)?;
        (0..phase).try_for_each(|_| stream.memset_zeros(&mut warm))?;
        loop {
            comm.all_reduce(&send, &mut recv, Op::Sum)?;
        }
    };
    Report::print(0, "named", failure_of({ flood }())?);
    Ok(())
}

/// Rank 1 dies while rank 0, whose work has all succeeded, is busy on the host for longer than the limit.
pub fn checkpoint() -> Result<()> {
    let comm = impatient(Duration::from_secs(3))?;
    checked_sum(&comm, &mut comm.alloc(256)?)?;
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_millis(500));
        harm::die();
    }
    std::thread::sleep(Duration::from_millis(4500));
    Report::print(0, "named", failure_of(comm.check().map_err(Into::into))?);
    Ok(())
}

pub fn unheeded() -> Result<()> {
    let (world, limit) = (Comm::from_env()?, Duration::from_secs(3));
    let config = Config::new()
        .timeout(limit)
        .exit_on_uncollected_failure(false);
    let comm = world.split_with(Some(0), 0, &config)?.unwrap();
    let mut values = comm.alloc(256)?;
    checked_sum(&comm, &mut values)?;
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_millis(500));
        harm::die();
    }
    // A slow rank hears of the death here, and has no stuck work.
    let queued = comm.all_reduce_in_place(&mut values, Op::Sum);
    std::thread::sleep(limit + Duration::from_millis(1500));
    let waited = queued.and_then(|()| comm.wait());
    Report::print(0, "named", failure_of(waited.map_err(Into::into))?);
    Ok(())
}

pub fn mesh() -> Result<()> {
    let world = Comm::from_env()?;
    let rank = world.rank();
    let split = |comm: &Comm| -> Result<[Comm; 2]> {
        Ok([
            comm.split(Some(comm.rank() / 2), 0)?.unwrap(),
            comm.split(Some(comm.rank() % 2), 0)?.unwrap(),
        ])
    };
    let step = |mesh: &[Comm; 2]| {
        mesh.iter()
            .try_for_each(|part| checked_sum(part, &mut part.alloc(64)?))
    };
    let mesh = split(&world)?;
    step(&mesh)?;
    let _ = world.exchange(&[]);
    if rank == 3 {
        std::thread::sleep(Duration::from_millis(200));
        harm::die();
    }
    // Rank 0 shares neither a row nor a column with rank 3, and must hear of it all the same.
    let error = failure_of(std::iter::repeat(&mesh).try_for_each(step))?;
    Report::print(
        rank,
        "named",
        format_args!("{:?}", error.failure().map(nccl::Failure::job_ranks)),
    );
    let world = world.recover()?.comm;
    drop(mesh);
    step(&split(&world)?)?;
    Report::print(rank, "recovered", world.size());
    Ok(())
}

pub fn stalled_thread(ranks: usize) -> Result<()> {
    let config = Config::new()
        .timeout(Duration::from_secs(5))
        .symmetric_kernels(true);
    on_threads(ranks, &config, |comm| {
        // NCCL has symmetric kernels only for sums of floats.
        let mut window = comm.window::<f32>(1024)?;
        comm.all_reduce_in_place(&mut window, Op::Sum)?;
        comm.wait()?;
        comm.exchange(&[])?;
        if comm.rank() + 1 == ranks {
            // Its call is made, and so the peers' kernels run, but its own is held up.
            nccl_tests::gpu::stall(&comm.stream(), 6500);
        }
        comm.all_reduce_in_place(&mut window, Op::Sum)?;
        Report::print(
            comm.rank(),
            "named",
            failure_of(comm.wait().map_err(Into::into))?,
        );
        comm.stream().synchronize()?;
        Report::print(comm.rank(), "released", "");
        Ok(())
    })
}
