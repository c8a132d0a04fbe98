//! A job that loses a rank, goes on without it, and takes it back once it has been restarted.
//!
//! Start it with `nccl run --restarts 1 -n 4 rejoin [RANK]`. That rank, by default 0, dies once.
//! Each step sums the same samples, shared out among whichever ranks there are.

use std::time::Duration;

use anyhow::{Result, ensure};
use nccl::{Comm, Op};

const SAMPLES: u64 = 100;
const FATAL_STEP: u64 = 5;
/// The job ends once it has made this many steps with all its ranks.
const WHOLE_STEPS: u64 = 20;
const MOST_STEPS: u64 = 2000;

/// The steps made, those of them that had all ranks, and the sum over all steps.
type State = [u64; 3];

/// Takes the state of the rank that has come furthest. A newcomer has none, and may be rank 0.
fn catch_up(comm: &Comm, state: &mut State) -> nccl::Result<()> {
    let steps = comm.exchange(&state[0].to_be_bytes())?;
    let furthest = (0..comm.size()).max_by_key(|&rank| &steps[rank]);
    let mut shared = comm.upload(state)?;
    comm.broadcast_in_place(&mut shared, furthest.unwrap_or(0))?;
    state.copy_from_slice(&comm.download(&shared)?);
    Ok(())
}

/// Trains to the end, or until there is a larger comm to go on with.
fn train(comm: &Comm, state: &mut State, is_doomed: bool) -> nccl::Result<Option<Comm>> {
    catch_up(comm, state)?;
    let [steps, whole_steps, total] = state;
    while *whole_steps < WHOLE_STEPS && *steps < MOST_STEPS {
        if is_doomed && *steps == FATAL_STEP {
            std::process::abort();
        }
        std::thread::sleep(Duration::from_millis(20)); // stands for the model's own work
        let share = (comm.rank() as u64..SAMPLES).step_by(comm.size()).sum();
        let mut sum = comm.upload::<u64>(&[share])?;
        comm.all_reduce_in_place(&mut sum, Op::Sum)?;
        *total += comm.download(&sum)?[0];
        *steps += 1;
        *whole_steps += u64::from(comm.size() == comm.job_size());

        if let Some(larger) = comm.admit()? {
            println!("at step {steps}: admitted {:?}", larger.newcomers());
            return Ok(Some(larger));
        }
    }
    Ok(None)
}

fn main() -> Result<()> {
    // In a restarted rank, this returns once the others have admitted it.
    let mut comm = Comm::from_env()?;
    let victim = std::env::args().nth(1).map_or(Ok(0), |rank| rank.parse())?;
    let is_doomed = comm.size() > 1 && comm.rank() == victim && comm.newcomers().is_empty();

    let mut state = State::default();
    loop {
        comm = match train(&comm, &mut state, is_doomed) {
            Ok(None) => break,
            Ok(Some(larger)) => larger,
            Err(nccl::Error::Failed(failure)) => {
                println!("at step {}: {failure}", state[0]);
                comm.recover()?.comm
            }
            Err(error) => return Err(error.into()),
        };
    }

    let [steps, whole_steps, total] = state;
    ensure!(
        whole_steps == WHOLE_STEPS,
        "no rank came back; give `nccl run` --restarts 1"
    );
    assert_eq!(total, steps * (0..SAMPLES).sum::<u64>());
    assert_eq!(comm.rank(), comm.job_rank());
    println!("{} of {}: {steps} steps", comm.rank(), comm.size());
    Ok(())
}
