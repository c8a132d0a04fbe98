//! What the examples share.

use anyhow::{Result, ensure};
use candle_core::{Device, Shape, Tensor};

/// Values between `-limit` and `limit` that depend only on `seed`, so every rank can make them.
pub fn random(seed: u64, shape: impl Into<Shape>, limit: f32, device: &Device) -> Result<Tensor> {
    let (shape, mut generator) = (shape.into(), fastrand::Rng::with_seed(seed));
    let values = (0..shape.elem_count()).map(|_| (generator.f32() * 2.0 - 1.0) * limit);
    Ok(Tensor::from_vec(values.collect(), shape, device)?)
}

/// The largest difference between two tensors on the CPU, which must be within `tolerance`.
pub fn difference(what: &str, actual: &Tensor, expected: &Tensor, tolerance: f32) -> Result<f32> {
    let differences = (actual - expected)?.abs()?.flatten_all()?.to_vec1()?;
    // Unlike `max`, this order puts a NaN last.
    let largest = differences
        .into_iter()
        .max_by(f32::total_cmp)
        .unwrap_or(0.0);
    ensure!(largest <= tolerance, "{what} is off by {largest:e}");
    Ok(largest)
}
