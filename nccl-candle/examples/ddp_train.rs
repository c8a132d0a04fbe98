//! Trains a small network with each batch divided among the ranks, and checks that it ends with the
//! weights of a run on the whole batch that never communicates.
//!
//! ```sh
//! nccl run -n 4 target/release/examples/ddp_train
//! ```

#![forbid(unsafe_code)]

mod support;

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{Linear, Optimizer, SGD};
use nccl_candle::{DataParallel, Op, TensorComm};
use support::{difference, random};

const INPUTS: usize = 16;
const HIDDEN: usize = 64;
const OUTPUTS: usize = 4;
const ROWS_PER_RANK: usize = 32;
const STEPS: u64 = 60;
const LEARNING_RATE: f64 = 0.5;
const TOLERANCE: f32 = 1e-5;

struct Model {
    layers: [Linear; 2],
    parameters: Vec<(String, Var)>,
}

impl Model {
    fn new(seed: u64, device: &Device) -> Result<Self> {
        let mut parameters = Vec::new();
        let mut layer = |name: &str, seed, inputs: usize, outputs| -> Result<Linear> {
            let limit = (3.0 / inputs as f32).sqrt();
            let weight = Var::from_tensor(&random(seed, (outputs, inputs), limit, device)?)?;
            let bias = Var::zeros(outputs, weight.dtype(), device)?;
            let layer = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
            parameters.push((format!("{name}.weight"), weight));
            parameters.push((format!("{name}.bias"), bias));
            Ok(layer)
        };
        let layers = [
            layer("hidden", 2 * seed, INPUTS, HIDDEN)?,
            layer("output", 2 * seed + 1, HIDDEN, OUTPUTS)?,
        ];
        Ok(Self { layers, parameters })
    }

    fn loss(&self, inputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let [hidden, output] = &self.layers;
        let outputs = output.forward(&hidden.forward(inputs)?.tanh()?)?;
        Ok(candle_nn::loss::mse(&outputs, targets)?)
    }

    fn optimizer(&self) -> Result<SGD> {
        let variables = self.parameters.iter().map(|(_, variable)| variable.clone());
        Ok(SGD::new(variables.collect(), LEARNING_RATE)?)
    }
}

/// The inputs of a step, and what a fixed function makes of them.
fn batch(step: u64, rows: usize, device: &Device) -> Result<(Tensor, Tensor)> {
    let inputs = random(1_000_000 + step, (rows, INPUTS), 1.0, device)?;
    let targets = inputs.matmul(&random(999_999, (INPUTS, OUTPUTS), 0.5, device)?)?;
    Ok((inputs, targets.sin()?))
}

/// Returns the model and its first and last losses.
fn train_together(comm: &TensorComm) -> Result<(Model, f32, f32)> {
    // The ranks start with different weights, and `DataParallel` gives them rank 0's.
    let model = Model::new(comm.rank() as u64, comm.device())?;
    let replicas = DataParallel::new(comm, model.parameters.clone())?;
    let mut optimizer = model.optimizer()?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let (inputs, targets) = batch(step, ROWS_PER_RANK * comm.size(), comm.device())?;
        let mine = |all: &Tensor| all.narrow(0, comm.rank() * ROWS_PER_RANK, ROWS_PER_RANK);
        let loss = model.loss(&mine(&inputs)?, &mine(&targets)?)?;
        optimizer.step(&replicas.backward(&loss)?)?;
        losses.push(
            comm.to_cpu(&comm.all_reduce(&loss, Op::Avg)?)?
                .to_scalar()?,
        );
    }
    Ok((model, losses[0], losses[losses.len() - 1]))
}

fn train_alone(rows: usize, device: &Device) -> Result<Model> {
    let model = Model::new(0, device)?;
    let mut optimizer = model.optimizer()?;
    for step in 0..STEPS {
        let (inputs, targets) = batch(step, rows, device)?;
        optimizer.backward_step(&model.loss(&inputs, &targets)?)?;
    }
    Ok(model)
}

fn main() -> Result<()> {
    let comm = TensorComm::from_env()?;
    let (together, first, last) = train_together(&comm)?;
    ensure!(last < first / 4.0, "the loss went from {first} to {last}");

    let alone = train_alone(ROWS_PER_RANK * comm.size(), comm.device())?;
    let mut largest = 0_f32;
    for ((name, actual), (_, expected)) in together.parameters.iter().zip(&alone.parameters) {
        let (actual, expected) = (comm.to_cpu(actual)?, comm.to_cpu(expected)?);
        largest = largest.max(difference(name, &actual, &expected, TOLERANCE)?);
    }
    println!(
        "rank {} of {}: loss {first:.4} to {last:.4}; weights within {largest:.1e} of one process's",
        comm.rank(),
        comm.size()
    );
    Ok(())
}
