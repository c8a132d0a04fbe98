//! Times and checks NCCL's collectives through this crate, and compares that with raw NCCL and cudarc.

mod args;
mod buffers;
mod case;
mod check;
mod compare;
mod model;
mod ranks;
mod run;
mod sweep;
mod threads;

use clap::Parser;

use args::{Args, Subcommand};

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    match args.subcommand {
        Some(Subcommand::Compare(compare)) => compare::run(&compare),
        None => sweep::run(&args.sweep),
    }
}
