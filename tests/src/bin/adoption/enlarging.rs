//! Rejoining, growing and properties.

use std::time::Duration;
use std::{process, thread};

use anyhow::Result;
use nccl::{Comm, Config, UniqueId};
use nccl_tests::report::Report;

use crate::dying::{die_at_the_vote, die_inside_nccl};
use crate::{exercise, fails_with};

const TOO_OLD: &str = "needs NCCL 2.29.2 or later, but 2.28";

pub fn rejoin(victims: &[usize], fumble: Option<u64>, voter: Option<usize>) -> Result<()> {
    let restarts: usize = std::env::var("NCCL_RS_RESTARTS")?.parse()?;
    let fumbles = fumble
        .filter(|_| restarts == 1)
        .map(die_inside_nccl)
        .is_some();
    let mut comm = Comm::from_env()?;
    let me = comm.job_rank();
    assert_eq!(comm.newcomers().contains(&comm.rank()), restarts > 0);
    if restarts == 0 {
        if voter == Some(me) {
            die_at_the_vote();
        }
        assert!(comm.admit()?.is_none());
        let child = comm.split(Some(0), 0)?.unwrap();
        fails_with(child.admit(), "only to a comm from `from_env`");
        // Nobody dies before all have come this far.
        let _ = comm.barrier();
    }
    if fumbles || (restarts == 0 && victims.contains(&me)) {
        process::abort();
    }

    let step = |comm: &Comm| -> Result<Option<Comm>> {
        exercise(comm)?;
        thread::sleep(Duration::from_millis(20));
        Ok(comm.admit()?)
    };
    loop {
        match step(&comm) {
            Ok(Some(larger)) => comm = larger,
            Ok(None) if comm.size() == comm.job_size() => break,
            Ok(None) => {}
            Err(error) => {
                Report::print(me, "failed", error.downcast::<nccl::Error>()?);
                comm = comm.recover()?.comm;
            }
        }
    }
    assert_eq!(comm.rank(), me);
    exercise(&comm.split(Some(me % 2), 0)?.unwrap())?;
    let last = comm.size() - 1;
    let reversed = comm.split(Some(0), last - me)?.unwrap().shrink(&[])?;
    let mirrored = comm.newcomers().iter().rev().map(|rank| last - rank);
    assert_eq!(reversed.newcomers(), Vec::from_iter(mirrored));
    Report::print(me, "whole", restarts);
    Ok(())
}

pub fn grow(old: usize, fumble: Option<u64>, voter: Option<usize>) -> Result<()> {
    let world = Comm::from_env()?;
    let (rank, size) = (world.rank(), world.size());
    let made = (rank == 0).then(UniqueId::new).transpose()?;
    let ids = world.exchange(&made.map_or(Vec::new(), |id| id.to_bytes().to_vec()))?;
    let id = UniqueId::from_bytes(&ids[0])?;
    let part = world.split((rank < old).then_some(0), 0)?;
    // A comm of another family, which the fate of the newcomers' ranks in `world` cannot touch.
    let small = part.map(|part| part.shrink(&[])).transpose()?;
    world.barrier()?;
    drop(world);

    if nccl::version()? < nccl::sys::later::SINCE {
        if let Some(small) = small {
            fails_with(small.grow(&id, size), TOO_OLD);
            exercise(&small)?;
        }
        Report::print(rank, "done", "refused");
        return Ok(());
    }
    let is_last = rank == size - 1;
    if voter == Some(rank) {
        die_at_the_vote();
    }
    let grown = match &small {
        Some(small) => {
            fails_with(small.grow(&id, old), "`size` must be from");
            if old > 1 {
                fails_with(small.grow(&id, size + rank), "must be equal on all ranks");
            }
            small.grow(&id, size)
        }
        None => {
            if let Some(milliseconds) = fumble.filter(|_| is_last) {
                die_inside_nccl(milliseconds);
            }
            Comm::from_id(&id, rank, size, &Config::new())
        }
    };
    if voter.is_some() {
        // Newcomers that stayed could make a second majority.
        assert_eq!(grown.is_ok(), rank < old);
        if let Ok(grown) = grown {
            let recovered = grown.recover()?.comm;
            assert_eq!(recovered.size(), old - 1);
            exercise(&recovered)?;
        }
        Report::print(rank, "done", "went on");
        return Ok(());
    }
    if fumble.is_some() {
        if is_last {
            process::abort();
        }
        // If NCCL was quick, the death is the grown comm's to report.
        let (error, failed) = match grown {
            Ok(grown) => (exercise(&grown).unwrap_err().to_string(), Some(grown)),
            Err(error) => (error.to_string(), small),
        };
        assert!(error.contains("died"), "{error}");
        if let Some(failed) = failed {
            exercise(&failed.recover()?.comm)?;
        }
        Report::print(rank, "done", "went on");
        return Ok(());
    }

    let grown = grown?;
    assert_eq!((grown.rank(), grown.size()), (rank, size));
    small.as_ref().map(exercise).transpose()?;
    drop(small);
    exercise(&grown)?;
    properties(&grown)?;
    // The others may hear of the death before they are through this.
    let _ = grown.barrier();
    if is_last {
        process::abort();
    }
    let error: nccl::Error = exercise(&grown).unwrap_err().downcast()?;
    assert_eq!(error.failure().unwrap().ranks(), [size - 1]);
    exercise(&grown.recover()?.comm)?;
    Report::print(rank, "done", "grew");
    Ok(())
}

pub fn properties(comm: &Comm) -> Result<()> {
    if nccl::version()? < nccl::sys::later::SINCE {
        fails_with(comm.properties(), TOO_OLD);
    } else {
        let said = comm.properties()?;
        assert_eq!(
            (said.rank, said.size, said.device),
            (comm.rank(), comm.size(), comm.device())
        );
        let teams = comm.size() / comm.lsa_team()?.size();
        assert!(said.lsa_teams.is_none_or(|said| said == teams), "{said:?}");
        println!("{said:?}");
    }
    exercise(comm)
}
