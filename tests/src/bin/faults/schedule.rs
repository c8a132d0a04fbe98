//! A job that does some of everything, recovering as it goes, while a seeded fault strikes.

use std::time::Duration;

use anyhow::{Result, ensure};
use nccl::{Comm, Config, Op};
use nccl_tests::report::Report;
use nccl_tests::schedule::{Fault, Phase, Schedule};

use crate::{checked_sum, harm, job_rank};

struct Rank {
    schedule: Schedule,
    number: usize,
    has_struck: bool,
}

impl Rank {
    /// Strikes if this is the time and the place. Says whether the rank is to differ from the others.
    fn reaches(&mut self, phase: Phase) -> bool {
        let Schedule {
            fault,
            victim,
            delay,
            ..
        } = self.schedule;
        if self.schedule.first_victim() == Some(self.number) && phase == Phase::Collectives {
            harm::die();
        }
        if (phase, self.number) != (self.schedule.phase, victim)
            || std::mem::replace(&mut self.has_struck, true)
        {
            return false;
        }
        Report::print(self.number, "lost", "");
        // From another thread, so that it strikes in the middle of whatever call comes next.
        let soon = |harm: fn()| {
            drop(std::thread::spawn(move || {
                (std::thread::sleep(delay), harm())
            }))
        };
        match fault {
            Fault::Kill => soon(|| harm::die()),
            Fault::Stop => soon(|| harm::stop_for(2 * Schedule::SHORT_LIMIT)),
            Fault::Panic => panic!("on purpose"),
            Fault::Exit => std::process::exit(0),
            Fault::Mismatch => return true,
        }
        false
    }

    fn work(&mut self, comm: &Comm) -> Result<()> {
        let (rank, size) = (comm.rank(), comm.size());
        let mut values = comm.alloc(64)?;
        checked_sum(comm, &mut values)?;
        let len = 64 + usize::from(self.reaches(Phase::Collectives));
        (0..4).try_for_each(|_| checked_sum(comm, &mut comm.alloc(len)?))?;

        let half = comm.split(Some(rank % 2), 0)?.unwrap();
        let len = 64 - usize::from(self.reaches(Phase::Groups));
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let (outgoing, mut ones) = (comm.upload(&[rank as u32; 64])?, half.upload(&[1_u32; 8])?);
        let sent = outgoing.slice(..len)?;
        nccl::group(|g| {
            g.on(comm).send(&sent, next)?;
            g.on(comm).recv(&mut values, previous)?;
            g.on(&half).all_reduce_in_place(&mut ones, Op::Sum)
        })?;
        ensure!(
            comm.download(&values)? == [previous as u32; 64],
            "WRONG RESULT"
        );
        ensure!(
            half.download(&ones)? == [half.size() as u32; 8],
            "WRONG RESULT"
        );

        if !self.reaches(Phase::Registration) {
            values.register(comm)?;
        }
        checked_sum(comm, &mut values)?;
        checked_sum(comm, &mut comm.window(64)?)?;

        if self.reaches(Phase::Drop) {
            comm.barrier()?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let config = Config::new().timeout(self.schedule.limit());
        let differs = self.reaches(Phase::Init);
        let mut comm = Comm::from_env_with(&config)?;
        if differs {
            let _ = comm.exchange(&[]);
        }
        // A short limit on a busy machine can fail a healthy comm, but not again and again.
        for _ in 0..6 {
            let Err(error) = self.work(&comm) else {
                Report::print(self.number, "finished", comm.size());
                return Ok(());
            };
            Report::print(self.number, "named", error.downcast::<nccl::Error>()?);
            if self.reaches(Phase::Recovery) {
                return Ok(comm.barrier()?);
            }
            comm = comm.recover()?.comm;
        }
        Ok(comm.check()?)
    }
}

pub fn run(seed: u64) -> Result<()> {
    let mut rank = Rank {
        schedule: Schedule::draw(seed),
        number: job_rank(),
        has_struck: false,
    };
    if let Err(error) = rank.run() {
        Report::print(rank.number, "out", error.downcast::<nccl::Error>()?);
    }
    // Gives a late fault its chance, after the comm has gone.
    std::thread::sleep(Duration::from_millis(5));
    Ok(())
}
