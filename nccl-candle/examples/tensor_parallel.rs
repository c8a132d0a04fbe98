//! Runs a stack of gated MLPs whose hidden units are divided among the ranks, with one low-latency
//! all-reduce for each, and checks the output against the whole model's.
//!
//! ```sh
//! nccl run -n 4 target/release/examples/tensor_parallel
//! target/release/examples/tensor_parallel --threads 4
//! ```

#![forbid(unsafe_code)]

mod support;

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use clap::Parser;
use nccl_candle::nccl::{self, Comm, UniqueId};
use nccl_candle::nccl_fast::Options;
use nccl_candle::{Op, TensorComm};
use support::{difference, random};

const LAYERS: u64 = 4;
const WIDTH: usize = 256;
/// Every count of ranks up to 8 divides it.
const HIDDEN: usize = 840;
/// One token, as in decoding, and two prompts.
const TOKENS: [usize; 3] = [1, 7, 512];
const TOLERANCE: f32 = 1e-4;

#[derive(Parser)]
struct Args {
    /// Run this many ranks as threads that share GPU 0, which takes NCCL 2.32.7
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8))]
    threads: Option<u8>,
}

/// A gated MLP, or some of its hidden units.
struct Mlp {
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Mlp {
    fn new(layer: u64, device: &Device) -> Result<Self> {
        Ok(Self {
            gate: random(3 * layer, (WIDTH, HIDDEN), 0.1, device)?,
            up: random(3 * layer + 1, (WIDTH, HIDDEN), 0.1, device)?,
            down: random(3 * layer + 2, (HIDDEN, WIDTH), 0.1, device)?,
        })
    }

    /// The ranks' shards have outputs that add up to the whole's.
    fn shard(&self, comm: &TensorComm) -> Result<Self> {
        let [start, end] = [0, 1].map(|next| (comm.rank() + next) * HIDDEN / comm.size());
        let part = |weight: &Tensor, dim| weight.narrow(dim, start, end - start)?.contiguous();
        Ok(Self {
            gate: part(&self.gate, 1)?,
            up: part(&self.up, 1)?,
            down: part(&self.down, 0)?,
        })
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let hidden = (input.matmul(&self.gate)?.silu()? * input.matmul(&self.up)?)?;
        Ok(hidden.matmul(&self.down)?)
    }
}

/// Adds each layer's output to its input, once `complete` has had it.
fn forward(
    layers: &[Mlp],
    input: &Tensor,
    complete: impl Fn(&Tensor) -> Result<()>,
) -> Result<Tensor> {
    layers.iter().try_fold(input.clone(), |input, layer| {
        let output = layer.forward(&input)?;
        complete(&output)?;
        Ok((input + output)?)
    })
}

fn run(comm: &TensorComm, shares_process: bool) -> Result<()> {
    let comm = comm.with_low_latency(Options::new())?;
    if comm.rank() == 0 {
        match comm.fast().and_then(|fast| fast.choices().why_nccl()) {
            Some(reason) => println!("NCCL does the all-reduces: {reason}"),
            None => println!("the low-latency kernels do the all-reduces"),
        }
    }
    // A thread that allocates or loads a module holds up the other threads' launches, and can itself
    // wait for a kernel that waits for them. So threads on one GPU do neither during a collective.
    let meet = || -> Result<()> {
        if shares_process {
            comm.nccl().exchange(&[])?;
        }
        Ok(())
    };
    let sum = |partial: &Tensor| {
        meet()?;
        comm.all_reduce_in_place(partial, Op::Sum)?;
        meet()
    };

    let whole = (0..LAYERS).map(|layer| Mlp::new(layer, comm.device()));
    let whole = whole.collect::<Result<Vec<_>>>()?;
    let shards = whole.iter().map(|layer| layer.shard(&comm));
    let shards = shards.collect::<Result<Vec<_>>>()?;
    let mut largest = 0_f32;
    for tokens in TOKENS {
        let input = random(1000 + tokens as u64, (tokens, WIDTH), 1.0, comm.device())?;
        let expected = comm.to_cpu(&forward(&whole, &input, |_| Ok(()))?)?;
        let actual = comm.to_cpu(&forward(&shards, &input, sum)?)?;
        largest = largest.max(difference("the output", &actual, &expected, TOLERANCE)?);
    }
    println!(
        "rank {} of {}: outputs within {largest:.1e} of the whole model's",
        comm.rank(),
        comm.size()
    );
    Ok(())
}

fn run_on_threads(size: usize) -> Result<()> {
    let is_set = |(name, value): &(&str, &str)| std::env::var(name).as_deref() == Ok(value);
    if !nccl::SHARED_GPU_VARIABLES.iter().all(is_set) {
        // Starting afresh is the safe way for a process to change its environment.
        let mut again = Command::new(std::env::current_exe()?);
        bail!(
            again
                .args(std::env::args_os().skip(1))
                .envs(nccl::SHARED_GPU_VARIABLES)
                .exec()
        );
    }
    // Unlike cudarc, this explains a missing GPU.
    nccl::device_count()?;
    let id = UniqueId::new()?;
    let rank = |rank| -> Result<()> {
        let device = Device::new_cuda(0)?;
        let comm = Comm::from_id(&id, rank, size, &nccl_candle::config(&device)?)?;
        run(&TensorComm::new(comm, &device)?, true)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|n| scope.spawn(move || rank(n))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|_| bail!("a rank panicked")))
    })
}

fn main() -> Result<()> {
    match Args::parse().threads {
        Some(threads) => run_on_threads(threads.into()),
        None => run(&TensorComm::from_env()?, false),
    }
}
