//! Long healthy runs, which must raise no alarm and leave the process as they found it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nccl::{Buffer, Comm, Config, Op, Requirements};
use nccl_tests::gpu::{eventually, used_memory};
use nccl_tests::report::Report;

use crate::{checked_sum, harm};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Work {
    /// All-reduces back to back, with uneven pauses where there are peers
    Collectives,
    /// Calls that NCCL has little or nothing to do for: empty ones, groups of them, scaled sums
    Trifles,
    /// One forward, one backward, on registered buffers
    Pipeline,
    /// Making and dropping windows and devcomms
    Churn,
    /// Nothing, for a tenth of a second a round
    Idle,
    /// An all-reduce, during which all ranks are stopped for longer than the limit, in seconds
    Suspension,
    /// One all-reduce, after which each rank stays for a time of its own
    Linger,
}

/// What a process holds.
#[derive(Debug)]
struct Footprint {
    resident_kib: usize,
    threads: usize,
    descriptors: usize,
    gpu_kib: usize,
}

impl Footprint {
    fn of(comm: &Comm) -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let field = |name| {
            status
                .lines()
                .find_map(|line| {
                    line.strip_prefix(name)?
                        .split_whitespace()
                        .next()?
                        .parse()
                        .ok()
                })
                .unwrap()
        };
        let descriptors = std::fs::read_dir("/proc/self/fd")?.count();
        Ok(Self {
            resident_kib: field("VmRSS:"),
            threads: field("Threads:"),
            descriptors,
            gpu_kib: used_memory(comm.context()) >> 10,
        })
    }

    /// Allocators and queues settle at sizes that vary by a few MiB; a leak in each round is far more.
    fn is_within(&self, earlier: &Self) -> bool {
        self.resident_kib <= earlier.resident_kib + 16 * 1024
            && self.gpu_kib <= earlier.gpu_kib + 16 * 1024
            && self.threads <= earlier.threads
            && self.descriptors <= earlier.descriptors
    }
}

fn collectives(comm: &Comm, rounds: usize) -> Result<()> {
    let (send, mut recv) = (comm.upload(&[1_u32; 256])?, comm.alloc::<u32>(256)?);
    let mut random = fastrand::Rng::with_seed(comm.rank() as u64);
    for _ in 0..rounds {
        if comm.size() > 1 && random.u32(..200) == 0 {
            std::thread::sleep(Duration::from_millis(random.u64(..100)));
        }
        comm.all_reduce(&send, &mut recv, Op::Sum)?;
    }
    ensure!(
        comm.download(&recv)? == [comm.size() as u32; 256],
        "WRONG RESULT"
    );
    Ok(())
}

fn trifles(comm: &Comm, rounds: usize) -> Result<()> {
    let (send, mut recv) = (comm.upload(&[1_u32; 256])?, comm.alloc::<u32>(256)?);
    let (mut empty, zeros) = (comm.alloc::<u32>(0)?, vec![0; comm.size()]);
    for _ in 0..rounds {
        comm.all_reduce_in_place(&mut empty, Op::Sum)?;
        nccl::group(|g| g.on(comm).all_gather_uneven_in_place(&mut empty, &zeros))?;
        comm.all_reduce(&send, &mut recv, Op::pre_mul_sum(3_u32))?;
    }
    ensure!(
        comm.download(&recv)? == [3 * comm.size() as u32; 256],
        "WRONG RESULT"
    );
    Ok(())
}

/// Each stage runs ahead by as many micro-batches as there are stages after it, as in Megatron.
fn pipeline(comm: &Comm, batches: usize) -> Result<()> {
    // Large enough for NCCL to be shown the registration.
    const BATCH: usize = 8 << 10;
    let (stage, stages, stream) = (comm.rank(), comm.size(), comm.stream());
    let mut pool = comm.alloc::<u64>(4 * BATCH)?;
    pool.register(comm)?;
    let mut parts = pool.split(&[BATCH; 4])?;
    let [activation_in, activation_out, gradient_in, gradient_out] = &mut parts[..] else {
        unreachable!()
    };
    let (previous, next) = (
        stage.checked_sub(1),
        Some(stage + 1).filter(|&next| next < stages),
    );
    let value = |batch: usize, from: usize| (batch * stages + from) as u64;
    // Sends one batch to a neighbour while receiving another from it.
    let trade = |peer: Option<usize>,
                 out: Option<(usize, &mut Buffer<u64>)>,
                 mut into: Option<(usize, &mut Buffer<u64>)>|
     -> Result<()> {
        let Some(peer) = peer else { return Ok(()) };
        let out = out
            .map(|(batch, out)| {
                stream
                    .memcpy_htod(&[value(batch, stage); BATCH], out)
                    .map(|()| &*out)
            })
            .transpose()?;
        nccl::group(|g| {
            out.map_or(Ok(()), |out| g.on(comm).send(out, peer))?;
            into.as_mut()
                .map_or(Ok(()), |(_, into)| g.on(comm).recv(*into, peer))
        })?;
        into.map_or(Ok(()), |(batch, into)| {
            ensure!(
                comm.download(into)? == [value(batch, peer); BATCH],
                "WRONG RESULT"
            );
            Ok(())
        })
    };

    let ahead = (stages - stage - 1).min(batches);
    for batch in 0..ahead {
        trade(previous, None, Some((batch, activation_in)))?;
        trade(next, Some((batch, activation_out)), None)?;
    }
    trade(
        previous,
        None,
        (ahead < batches).then_some((ahead, &mut *activation_in)),
    )?;
    for backward in 0..batches {
        let forward = |batch: usize| Some(batch).filter(|&batch| batch < batches);
        trade(
            next,
            forward(ahead + backward).zip(Some(activation_out)),
            Some((backward, gradient_in)),
        )?;
        trade(
            previous,
            Some((backward, gradient_out)),
            forward(ahead + backward + 1).zip(Some(activation_in)),
        )?;
    }
    Ok(comm.wait()?)
}

fn churn(comm: &Comm, rounds: usize) -> Result<()> {
    let has_gin = comm.capabilities()?.gin.is_available();
    for round in 0..rounds {
        let requirements = Requirements::new()
            .lsa_barriers(1 + round as u32 % 3)
            .gin_signals(u32::from(has_gin) * 100);
        let (window, dev) = (
            comm.window::<u8>((1 + round % 3) << 20)?,
            comm.dev_comm(requirements)?,
        );
        if (round + comm.rank()).is_multiple_of(2) {
            drop((window, dev))
        } else {
            drop((dev, window))
        }
    }
    Ok(comm.reclaim()?)
}

fn processor_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes the one struct.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn idle(comm: &Comm, rounds: usize) -> Result<()> {
    checked_sum(comm, &mut comm.alloc(1)?)?;
    std::thread::sleep(Duration::from_secs(1));
    let (used, start) = (processor_time(), Instant::now());
    std::thread::sleep(Duration::from_millis(100) * rounds as u32);
    let share = (processor_time() - used).div_duration_f64(start.elapsed());
    Report::print(
        comm.rank(),
        "idle",
        format_args!("{:.3}% of a core", share * 100.0),
    );
    Ok(())
}

/// Rank 0 is in a wait when the job is stopped, and the others come only after that.
fn suspension(world: &Comm, limit: Duration) -> Result<()> {
    let comm = world
        .split_with(Some(0), 0, &Config::new().timeout(limit))?
        .unwrap();
    let mut values = comm.alloc(64)?;
    checked_sum(&comm, &mut values)?;
    let early = comm.completion()?;
    std::thread::scope(|scope| {
        let waiting = (comm.rank() == 0).then(|| scope.spawn(|| checked_sum(&comm, &mut values)));
        world.exchange(&[])?;
        std::thread::sleep(Duration::from_millis(100));
        harm::stop_for(limit + Duration::from_secs(1));
        waiting.map_or(Ok(()), |thread| thread.join().unwrap())
    })?;
    if comm.rank() > 0 {
        std::thread::sleep(Duration::from_millis(200));
        checked_sum(&comm, &mut values)?;
    }
    Ok(early.wait()?)
}

pub fn run(work: Work, rounds: usize) -> Result<()> {
    let comm = Comm::from_env()?;
    let work = match work {
        Work::Collectives => collectives,
        Work::Trifles => trifles,
        Work::Pipeline => pipeline,
        Work::Churn => churn,
        Work::Idle => return idle(&comm, rounds),
        Work::Suspension => return suspension(&comm, Duration::from_secs(rounds as u64)),
        Work::Linger => {
            checked_sum(&comm, &mut comm.window(64)?)?;
            std::thread::sleep(Duration::from_millis((rounds * comm.rank()) as u64));
            return Ok(comm.finalize()?);
        }
    };
    // Connections, pools and bounded logs fill first.
    work(&comm, rounds.div_ceil(10).max(6))?;
    comm.exchange(&[])?;
    let before = Footprint::of(&comm)?;
    comm.exchange(&[])?;
    work(&comm, rounds)?;
    comm.exchange(&[])?;
    Report::print(
        comm.rank(),
        "footprint",
        format_args!("{before:?}, then {:?}", Footprint::of(&comm)?),
    );
    eventually("the footprint is as before", || {
        Footprint::of(&comm).unwrap().is_within(&before)
    });
    comm.exchange(&[])?;
    Ok(comm.finalize()?)
}
