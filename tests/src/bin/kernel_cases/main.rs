//! The cases for kernels and their launchers, which every rank of a job runs together.

mod churn;
mod failures;
mod gin;
mod launchers;
mod lsa;
mod simulated;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config};
use nccl_tests::errors::fails_with;

use self::churn::a_thousand_rounds_leave_memory_flat;

/// A case's name, and what each rank does in it.
type Case = (&'static str, fn(&Comm) -> Result<()>);

#[derive(Parser)]
struct Args {
    /// Makes this many ranks on GPU 0, each on a thread
    #[arg(long)]
    threads: Option<usize>,
    /// Modules, or single cases
    #[arg(required = true)]
    names: Vec<String>,
}

fn cases(name: &str) -> Result<&'static [Case]> {
    let modules: [(&str, &[Case]); _] = [
        ("failures", failures::CASES),
        ("gin", gin::CASES),
        ("launchers", launchers::CASES),
        ("lsa", lsa::CASES),
        ("simulated", simulated::CASES),
        ("", failures::BY_NAME_ONLY),
        ("", named![a_thousand_rounds_leave_memory_flat]),
    ];
    let module = modules
        .iter()
        .find(|(module, _)| *module == name)
        .map(|&(_, cases)| cases);
    let single = || {
        modules
            .iter()
            .flat_map(|(_, cases)| *cases)
            .find(|case| case.0 == name)
            .map(std::slice::from_ref)
    };
    module
        .or_else(single)
        .with_context(|| format!("no case is called {name}"))
}

fn run(comm: &Comm, names: &[String]) -> Result<()> {
    for name in names {
        for (name, case) in cases(name)? {
            let start = Instant::now();
            case(comm).with_context(|| format!("{name} on {comm:?}"))?;
            if comm.rank() == 0 {
                println!(
                    "{name} ... ok ({:.2?}, {} ranks, NCCL {})",
                    start.elapsed(),
                    comm.size(),
                    nccl::version()?
                );
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let Args { threads, names } = Args::parse();
    let Some(ranks) = threads else {
        return run(&Comm::from_env()?, &names);
    };
    let comms = Comm::from_contexts(&vec![CudaContext::new(0)?; ranks], &Config::new())?;
    std::thread::scope(|scope| {
        for comm in comms {
            let names = &names;
            scope.spawn(move || run(&comm, names).unwrap());
        }
    });
    Ok(())
}

/// Lists cases under their functions' names.
macro_rules! named {
    ($($case:ident),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}
use named;

/// The rank before this one round the ring.
fn previous(comm: &Comm) -> usize {
    (comm.rank() + comm.size() - 1) % comm.size()
}
