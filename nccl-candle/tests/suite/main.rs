//! The cases that every rank of a job runs together. Start it with `nccl run`, or alone.
//! Given arguments, it runs only the cases whose names contain one of them.

mod backward;
mod collectives;
mod data_parallel;
mod failures;
mod threads;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use nccl_candle::TensorComm;

/// What a case takes to run. The simulator moves memory, but runs none of candle's kernels.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Memory,
    Kernels,
}

type Case = (&'static str, Needs, fn(&TensorComm) -> Result<()>);

/// Lists a module's cases.
macro_rules! cases {
    ($($case:ident: $needs:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((concat!(module_path!(), "::", stringify!($case)), crate::Needs::$needs, $case)),*];
    };
}
use cases;

fn main() -> Result<()> {
    // Most cases run on a stream for each thread, which is the harder kind of device.
    let gpu = nccl_host::Placement::from_env()?.device(nccl::device_count()?);
    let device = Device::new_cuda(gpu)?;
    let comm = nccl::Comm::from_env_with(&nccl_candle::config(&device)?)?;
    let comm = TensorComm::new(comm, &device)?;
    let is_simulated = std::env::var("NCCL_RS_TEST_ON").as_deref() == Ok("simulator");
    let say = |line: String| {
        if comm.rank() == 0 {
            println!("{line}");
        }
    };
    let modules = [
        collectives::CASES,
        backward::CASES,
        data_parallel::CASES,
        threads::CASES,
        failures::CASES,
    ];
    let filters: Vec<_> = std::env::args().skip(1).collect();
    let is_chosen = |(name, ..): &&Case| {
        filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
    };
    let chosen: Vec<_> = modules.into_iter().flatten().filter(is_chosen).collect();
    ensure!(!chosen.is_empty(), "no case matches {filters:?}");
    for (name, needs, case) in chosen {
        if is_simulated && *needs == Needs::Kernels {
            say(format!("{name} ... skipped: it needs a GPU"));
            continue;
        }
        case(&comm).with_context(|| format!("{name} on {comm:?}"))?;
        say(format!("{name} ... ok"));
    }
    say(format!("passed on {} ranks", comm.size()));
    Ok(())
}

/// Small whole numbers on the CPU that differ by rank and position, so that sums are exact.
fn pattern(rank: usize, shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    let values = (0..shape.elem_count()).map(|index| ((index * 7 + rank * 3) % 23) as f32);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// This rank's pattern, on its GPU.
fn mine(comm: &TensorComm, shape: impl Into<Shape>) -> Result<Tensor> {
    Ok(pattern(comm.rank(), shape).to_device(comm.device())?)
}

/// Every rank's pattern.
fn all(comm: &TensorComm, shape: impl Into<Shape> + Copy) -> Vec<Tensor> {
    (0..comm.size()).map(|rank| pattern(rank, shape)).collect()
}

fn total(tensors: &[Tensor]) -> Result<Tensor> {
    Ok(Tensor::stack(tensors, 0)?.sum(0)?)
}

#[track_caller]
fn expect(comm: &TensorComm, actual: &Tensor, expected: &Tensor) -> Result<()> {
    let line = std::panic::Location::caller();
    let values = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    ensure!(
        actual.dims() == expected.dims(),
        "{line}: {actual:?} is not {expected:?}"
    );
    let (actual, expected) = (values(&comm.to_cpu(actual)?)?, values(expected)?);
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * b.abs().max(1.0);
    ensure!(
        actual.iter().zip(&expected).all(is_close),
        "{line}: {actual:?} is not {expected:?}"
    );
    Ok(())
}

#[track_caller]
fn refused<T>(result: candle_core::Result<T>, words: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}

/// The next rank round the ring, and the previous one.
fn neighbours(comm: &TensorComm) -> (usize, usize) {
    let (rank, size) = (comm.rank(), comm.size());
    ((rank + 1) % size, (rank + size - 1) % size)
}
