//! Kernels that go wrong on a GPU. Each must end in an error that says how.

use std::time::{Duration, Instant};

use anyhow::Result;
use nccl::{Cause, Comm, Config, Requirements, UniqueId};
use nccl_tests::gpu::eventually;
use nccl_tests::kernels::gin::{self, Mistake};
use nccl_tests::kernels::lsa;

use crate::{Case, fails_with, named};

pub const CASES: &[Case] = named![
    a_signal_never_comes,
    a_put_goes_past_the_end,
    other_mistakes_are_named,
    no_signal_follows_a_mistake
];

/// These need a job of their own.
pub const BY_NAME_ONLY: &[Case] = named![
    a_peer_is_killed_during_a_kernel,
    a_rank_skips_a_barrier,
    no_barrier_passes_after_a_mistake,
    an_abort_ends_a_wait
];

const SHORT: Duration = Duration::from_secs(6);
const LONG: Duration = Duration::from_secs(120);

/// A comm of the same ranks that can fail by itself, which a split one cannot.
pub fn unrelated(comm: &Comm, timeout: Duration) -> Result<Comm> {
    let id = if comm.rank() == 0 {
        UniqueId::new()?.to_bytes().to_vec()
    } else {
        Vec::new()
    };
    let id = UniqueId::from_bytes(&comm.exchange(&id)?[0])?;
    let config = Config::new()
        .context(comm.context().clone())
        .timeout(timeout);
    Ok(Comm::from_id(&id, comm.rank(), comm.size(), &config)?)
}

/// Has every rank make `mistake`. No window may change, and the GPU must still work.
fn blunder(healthy: &Comm, mistake: Mistake, timeout: Duration, expected: &str) -> Result<()> {
    let comm = unrelated(healthy, timeout)?;
    let mut window = comm.window::<u32>(16)?;
    comm.stream()
        .memcpy_htod(&Vec::from_iter(0..16), &mut window)?;
    let kernel = gin::Blunder::load(&comm.dev_comm(Requirements::new().gin_signals(1))?)?;
    healthy.exchange(&[])?;
    let launched = kernel.launch((1, 32), mistake, &mut window.slice_mut(..8)?);
    fails_with(launched.and_then(|()| comm.wait()), expected);
    fails_with(
        kernel.launch((1, 32), mistake, &mut window),
        "kernel `blunder`",
    );
    assert_eq!(healthy.download(&window)?, Vec::from_iter(0..16));
    Ok(())
}

fn a_signal_never_comes(comm: &Comm) -> Result<()> {
    blunder(
        comm,
        Mistake::UNSIGNALLED,
        SHORT,
        "for signal 0 on GIN context 0 to reach 7; it is at 0",
    )
}

fn a_put_goes_past_the_end(comm: &Comm) -> Result<()> {
    blunder(comm, Mistake::LONG_PUT, LONG, "into a span of only 7")?;
    blunder(
        comm,
        Mistake::LONG_RANGE,
        LONG,
        "reached for 9 elements of a span of only 8",
    )
}

fn other_mistakes_are_named(comm: &Comm) -> Result<()> {
    blunder(
        comm,
        Mistake::LONG_INDEX,
        LONG,
        "reached for 9 elements of a span of only 8",
    )?;
    blunder(
        comm,
        Mistake::NO_SUCH_SIGNAL,
        LONG,
        "used signal 9, but the devcomm's requirements reserve 1",
    )?;
    blunder(
        comm,
        Mistake::NO_SUCH_RANK,
        LONG,
        &format!("named rank {0} of a team of {0}", comm.size()),
    )?;
    blunder(
        comm,
        Mistake::REQUESTED,
        LONG,
        "of block 0 in kernel `blunder` called fail(42)",
    )
}

/// Rank 1 waits for rank 0, whose kernel has failed, and so must not be told of success.
fn careless(healthy: &Comm, requirements: Requirements, by_signal: bool) -> Result<()> {
    let comm = unrelated(healthy, LONG)?;
    let mut window = comm.window::<u32>(16)?;
    let kernel = gin::Careless::load(&comm.dev_comm(requirements)?)?;
    healthy.exchange(&[])?;
    let launched = kernel.launch((1, 32), by_signal, &mut window);
    if comm.rank() == 1 {
        fails_with(launched.and_then(|()| comm.wait()), "kernel `careless`");
    }
    // Until now only its watchdog could have spread rank 0's failure.
    healthy.exchange(&[])?;
    eventually("all ranks know", || comm.check().is_err());
    Ok(())
}

fn no_signal_follows_a_mistake(comm: &Comm) -> Result<()> {
    careless(comm, Requirements::new().barriers(1).gin_signals(1), true)
}

fn no_barrier_passes_after_a_mistake(comm: &Comm) -> Result<()> {
    careless(comm, Requirements::new().lsa_barriers(1), false)
}

/// Once a failure has been returned, the comm's kernels end long before their deadline.
fn kernels_end(comm: &Comm) -> Result<()> {
    println!("rank {} has been handed the error", comm.rank());
    let start = Instant::now();
    comm.stream().synchronize()?;
    assert!(start.elapsed() < comm.timeout() / 2);
    println!(
        "rank {}'s kernel ended {:.2?} after the error",
        comm.rank(),
        start.elapsed()
    );
    Ok(())
}

fn a_peer_is_killed_during_a_kernel(comm: &Comm) -> Result<()> {
    let (send, mut recv) = (comm.window(1024)?, comm.window(1024)?);
    let flood = gin::Flood::load(&comm.dev_comm(Requirements::new().barriers(1).gin_signals(1))?)?;
    flood.launch((1, 1024), &send, &mut recv)?;
    comm.exchange(&[])?;
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_millis(500));
        // SAFETY: it takes no pointers.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    let error = comm
        .wait()
        .expect_err("the kernel runs until it is stopped");
    assert!(
        error
            .failure()
            .is_some_and(|failure| matches!(failure.cause, Cause::Died) && failure.ranks() == [1]),
        "{error}"
    );
    kernels_end(comm)
}

fn a_rank_skips_a_barrier(healthy: &Comm) -> Result<()> {
    let comm = unrelated(healthy, SHORT)?;
    let meet = lsa::Meet::load(&comm.dev_comm(Requirements::new().lsa_barriers(1))?)?;
    meet.launch((1, 32), comm.rank() != 1)?;
    if comm.rank() == 1 {
        eventually("its peers give up", || comm.check().is_err());
    }
    fails_with(comm.wait(), "for rank 1 at LSA barrier 0");
    Ok(())
}

fn an_abort_ends_a_wait(healthy: &Comm) -> Result<()> {
    let comm = unrelated(healthy, LONG)?;
    let meet = lsa::Meet::load(&comm.dev_comm(Requirements::new().lsa_barriers(1))?)?;
    meet.launch((1, 32), comm.rank() != 1)?;
    healthy.exchange(&[])?;
    if comm.rank() == 1 {
        comm.abort();
    }
    fails_with(comm.wait(), "aborted");
    kernels_end(&comm)
}
