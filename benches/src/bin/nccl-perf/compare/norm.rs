//! A residual add and RMSNorm after an all-reduce: the baseline's kernel, and the CPU's result.

use anyhow::Result;
use nccl::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use nccl::cudarc::nvrtc::Ptx;
use nccl::half::bf16;
use nccl::{Comm, DType, Op};
use nccl_tests::numbers::{decode, encode};

use crate::case::{Case, Collective};
use crate::check::{Region, UNWRITTEN};
use crate::model::Model;
use crate::ranks::{apart, total};

pub const EPSILON: f32 = 1e-5;
const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rms_norm.fatbin"));
const ELEMENTS_A_THREAD: usize = 8;
/// Four roundings to `bf16`, which leaves a side free in where it rounds.
const TOLERANCE: f64 = 1.0 / 64.0;

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub rows: usize,
    pub width: usize,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{} bf16", self.rows, self.width)
    }
}

impl Shape {
    pub const fn bytes(self) -> usize {
        self.rows * self.width * size_of::<bf16>()
    }

    pub fn all_reduce(self, ranks: usize) -> Case {
        Case::new(
            Collective::AllReduce,
            DType::BF16,
            Op::Sum,
            ranks,
            self.bytes(),
        )
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub send: Region,
    pub residual: Region,
    pub weight: Region,
    pub out: Region,
}

pub struct Kernel(CudaFunction);

impl Kernel {
    pub fn load(comm: &Comm) -> Result<Self> {
        let module = comm
            .context()
            .load_module(Ptx::from_binary(IMAGE.to_vec()))?;
        Ok(Self(module.load_function("add_rms_norm")?))
    }

    /// Queues it on `sum`, in place of the operands' `send`.
    pub fn launch(
        &self,
        stream: &CudaStream,
        shape: Shape,
        sum: Region,
        operands: &Operands,
    ) -> Result<()> {
        assert!(shape.width.is_multiple_of(32 * ELEMENTS_A_THREAD));
        let [sum, residual, out] =
            [sum, operands.residual, operands.out].map(|of| of.part(0..shape.bytes()).address());
        let weight = operands
            .weight
            .part(0..shape.bytes() / shape.rows)
            .address();
        let config = LaunchConfig {
            grid_dim: (shape.rows as u32, 1, 1),
            block_dim: ((shape.width / ELEMENTS_A_THREAD) as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = stream.launch_builder(&self.0);
        launch
            .arg(&sum)
            .arg(&residual)
            .arg(&weight)
            .arg(&out)
            .arg(&EPSILON);
        // SAFETY: those are its parameters, and it touches the ranges above with blocks of whole warps.
        unsafe { launch.launch(config) }?;
        Ok(())
    }
}

/// Has `run` complete `calls` calls on fresh data, and counts the wrong elements of all ranks.
pub fn count_wrong(
    comm: &Comm,
    shape: Shape,
    operands: &Operands,
    calls: usize,
    seed: usize,
    run: impl FnOnce() -> Result<()>,
) -> Result<u64> {
    let case = shape.all_reduce(comm.size());
    let (model, residual) = (Model::new(case, seed), Model::new(case, seed + 1).input(0));
    let weights = Vec::from_iter((0..shape.width).map(|column| 0.5 + (column % 13) as f64 / 8.0));
    apart(comm, || {
        operands.send.write(comm, &model.input(comm.rank()))?;
        operands.residual.write(comm, &residual)?;
        operands
            .weight
            .write(comm, &encode(DType::BF16, weights.iter().copied()))?;
        operands.out.write(comm, &vec![UNWRITTEN; shape.bytes()])
    })?;
    run()?;
    let read = |region: Region| {
        anyhow::Ok(decode(
            DType::BF16,
            &region.part(0..shape.bytes()).read(comm)?,
        ))
    };
    let (found, out) = apart(comm, || Ok((read(operands.residual)?, read(operands.out)?)))?;

    // The residual has the period of the sums, which are exact.
    let sums = model.exact_period();
    let add = |(start, sum): (f64, &f64)| {
        (0..calls).fold(start, |value, _| bf16::from_f64(value + sum).to_f64())
    };
    let starts = decode(DType::BF16, &residual[..sums.len() * size_of::<bf16>()]);
    let period = Vec::from_iter(starts.into_iter().zip(&sums).map(add));
    let residual = Vec::from_iter(period.iter().copied().cycle().take(case.count));
    let wrong = mismatches(&found, &residual, 0.0)
        + mismatches(&out, &normalise(&residual, &weights), TOLERANCE);
    total(comm, wrong as u64)
}

fn normalise(residual: &[f64], weights: &[f64]) -> Vec<f64> {
    let mut out = Vec::with_capacity(residual.len());
    for row in residual.chunks(weights.len()) {
        let mean_square = row.iter().map(|value| value * value).sum::<f64>() / row.len() as f64;
        let root = (mean_square + f64::from(EPSILON)).sqrt();
        out.extend(
            row.iter()
                .zip(weights)
                .map(|(value, weight)| value / root * weight),
        );
    }
    out
}

fn mismatches(found: &[f64], expected: &[f64], tolerance: f64) -> usize {
    let is_right =
        |(found, expected): &(&f64, &f64)| (*found - *expected).abs() <= tolerance * expected.abs();
    expected.len() - found.iter().zip(expected).filter(is_right).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_is_normalised_by_itself_and_a_nan_is_wrong() {
        let out = normalise(&[2.0, -2.0, 1.0, 7.0], &[1.0, 0.5]);
        assert_eq!(mismatches(&out, &[1.0, -0.5, 0.2, 0.7], 1e-5), 0);
        assert_eq!(
            mismatches(&[1.01, -0.52, f64::NAN, 0.7], &out, TOLERANCE),
            2
        );
    }
}
