//! A training loop that loses a rank and finishes without it.
//!
//! Start it with `nccl run --keep-going -n 4 elastic [RANK]`. That rank, by default the last, dies
//! in the middle. The model fits a line to data that every rank can make, so the survivors share
//! the whole batch out anew and end where one process alone would.

use nccl::{Comm, Op};

const SAMPLES: usize = 240;
const STEPS: usize = 40;
const FATAL_STEP: usize = 15;

/// A line's slope and offset, and how many steps it has been trained for.
#[derive(Clone, Copy, Default)]
struct Model {
    slope: f64,
    offset: f64,
    steps: usize,
}

impl Model {
    /// The loss and the gradient, over every `ranks`th sample from `rank` on.
    fn evaluate(self, rank: usize, ranks: usize) -> [f64; 3] {
        (rank..SAMPLES)
            .step_by(ranks)
            .fold([0.0; 3], |[loss, slope, offset], sample| {
                let x = sample as f64 / SAMPLES as f64 * 2.0 - 1.0;
                let error = (self.slope * x + self.offset - (3.0 * x + 0.5)) / SAMPLES as f64;
                [
                    loss + error * error * SAMPLES as f64,
                    slope + error * x,
                    offset + error,
                ]
            })
    }

    fn descend(self, gradient: &[f64]) -> Self {
        Self {
            slope: self.slope - gradient[0],
            offset: self.offset - gradient[1],
            steps: self.steps + 1,
        }
    }
}

/// Trains to the end, and gives the last loss.
fn train(comm: &Comm, model: &mut Model, is_doomed: bool) -> nccl::Result<f64> {
    // A failure can leave some ranks a step ahead of others, so all start from rank 0's model.
    let mut state = comm.upload(&[model.slope, model.offset, model.steps as f64])?;
    comm.broadcast_in_place(&mut state, 0)?;
    let agreed = comm.download(&state)?;
    *model = Model {
        slope: agreed[0],
        offset: agreed[1],
        steps: agreed[2] as usize,
    };

    let mut loss = f64::NAN;
    while model.steps < STEPS {
        if is_doomed && model.steps == FATAL_STEP {
            std::process::abort();
        }
        comm.stream()
            .memcpy_htod(&model.evaluate(comm.rank(), comm.size()), &mut state)?;
        comm.all_reduce_in_place(&mut state, Op::Sum)?;
        // This returns the failure where cudarc's copy would hang.
        let sums = comm.download(&state)?;
        loss = sums[0];
        *model = model.descend(&sums[1..]);
    }
    Ok(loss)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut comm = Comm::from_env()?;
    let victim = std::env::args()
        .nth(1)
        .map_or(Ok(comm.size() - 1), |rank| rank.parse())?;
    let is_doomed = comm.size() > 1 && comm.rank() == victim;

    let mut model = Model::default();
    let loss = loop {
        match train(&comm, &mut model, is_doomed) {
            Err(nccl::Error::Failed(failure)) => {
                println!("at step {}: {failure}", model.steps);
                comm = comm.recover()?.comm;
            }
            result => break result?,
        }
    };

    let alone = (0..STEPS).fold(Model::default(), |model, _| {
        model.descend(&model.evaluate(0, 1)[1..])
    });
    assert!((model.slope - alone.slope).abs() < 1e-9 && (model.offset - alone.offset).abs() < 1e-9);
    println!(
        "{} of {}: y = {:.4} x + {:.4}, loss {loss:.1e}",
        comm.rank(),
        comm.size(),
        model.slope,
        model.offset
    );
    Ok(())
}
