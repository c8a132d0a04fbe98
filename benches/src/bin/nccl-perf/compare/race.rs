//! Timing several sides in turn, on ranks that start each turn together.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::run::Run;
use crate::threads;

const FEWEST_ROUNDS: usize = 7;
/// Work that takes no time would otherwise be repeated without end.
const MOST_ROUNDS: usize = 10_001;

/// What a side does in a turn, and for how long it gets turns.
#[derive(Clone, Copy)]
pub struct Turns {
    /// What its run is given.
    pub units: usize,
    /// What the time of a turn is divided by.
    pub calls: usize,
    /// There are more rounds until the sides have taken this long on average.
    pub time: Duration,
}

/// The microseconds of one call on the slowest rank, in each round.
pub struct Times(Vec<f64>);

impl Times {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    /// Each round's excess over `other`'s, which cancels any drift.
    pub fn net_of(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a - b).collect())
    }
}

/// Starts the ranks together, and tells all of them how long the slowest took.
pub struct Clock {
    arrivals: AtomicUsize,
    nanoseconds: Vec<AtomicU64>,
}

impl Clock {
    pub fn new(ranks: usize) -> Self {
        Self {
            arrivals: AtomicUsize::new(0),
            nanoseconds: (0..ranks).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Gives each run a turn in each round, after a round that is not counted. `settle` follows each
    /// turn, untimed. All ranks call this together, and get the same times.
    pub fn race(
        &self,
        rank: usize,
        runs: &mut [Run<'_>],
        turns: Turns,
        settle: impl Fn() -> Result<()>,
    ) -> Result<Vec<Times>> {
        let sides = runs.len();
        let mut turn = |side: usize| {
            let time = self.slowest(rank, || runs[side](turns.units))?;
            settle().map(|()| time)
        };
        let mut order = Vec::from_iter(0..sides);
        for &side in &order {
            turn(side)?;
        }
        // The same on all ranks. Shuffling keeps a side from always following the same other.
        let mut random = fastrand::Rng::with_seed(0);
        let mut times = vec![Vec::new(); sides];
        let mut spent = Duration::ZERO;
        for round in 0..MOST_ROUNDS {
            if round >= FEWEST_ROUNDS && spent >= turns.time * sides as u32 {
                break;
            }
            random.shuffle(&mut order);
            for &side in &order {
                let time = turn(side)?;
                times[side].push(time.as_secs_f64() * 1e6 / turns.calls as f64);
                spent += time;
            }
        }
        Ok(times.into_iter().map(Times).collect())
    }

    /// Does `work`, and ends the process if no turn begins or ends for `limit`: raw NCCL has no deadline.
    pub fn watch<T>(&self, limit: Duration, work: impl FnOnce() -> T) -> T {
        let (working, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let _until_the_work_ends = working;
            scope.spawn(move || {
                let mut seen = self.arrivals.load(SeqCst);
                while ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                    let before = std::mem::replace(&mut seen, self.arrivals.load(SeqCst));
                    if before == seen {
                        threads::fail(&format!("Error: no case has made progress for {limit:?}"));
                    }
                }
            });
            work()
        })
    }

    /// A barrier that does not sleep, since waking a thread takes as long as several calls.
    fn meet(&self) {
        let arrived = self.arrivals.fetch_add(1, SeqCst) + 1;
        let complete = arrived.next_multiple_of(self.nanoseconds.len());
        while self.arrivals.load(SeqCst) < complete {
            std::thread::yield_now();
        }
    }

    fn slowest(&self, rank: usize, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.meet();
        let start = Instant::now();
        work()?;
        self.nanoseconds[rank].store(start.elapsed().as_nanos() as u64, SeqCst);
        self.meet();
        let times = self.nanoseconds.iter().map(|time| time.load(SeqCst));
        Ok(Duration::from_nanos(times.fold(0, u64::max)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_are_of_each_round_s_difference() {
        let (slow, quick) = (
            Times(vec![9.0, 2.0, 5.0, 4.0]),
            Times(vec![8.0, 0.0, 1.0, 4.0]),
        );
        assert_eq!(slow.median(), 4.5);
        assert_eq!(slow.net_of(&quick).median(), 1.5);
    }

    #[test]
    fn all_ranks_get_the_slowest_one_s_times() {
        let clock = Clock::new(2);
        let turns = Turns {
            units: 2,
            calls: 4,
            time: Duration::ZERO,
        };
        let race = |rank: usize| {
            let sleep = |units: usize| {
                std::thread::sleep(Duration::from_millis((rank * units) as u64));
                Ok(())
            };
            let runs: &mut [Run] = &mut [Box::new(sleep), Box::new(|_| Ok(()))];
            clock
                .race(rank, runs, turns, || Ok(()))
                .unwrap()
                .remove(0)
                .0
        };
        let (first, second) = std::thread::scope(|scope| {
            let second = scope.spawn(|| race(1));
            (race(0), second.join().unwrap())
        });
        assert_eq!((first.len(), &first), (FEWEST_ROUNDS, &second));
        assert!(first.iter().all(|&time| time >= 500.0), "{first:?}");
    }
}
