//! One rank of a job that grows, takes ranks back, or shares a comm with other code.
//!
//! Each scenario checks itself; `tests/adoption.rs` starts them.

mod borrowing;
mod dying;
mod enlarging;
#[path = "../../../../examples/torch/lib.rs"]
mod torch;

use anyhow::{Result, ensure};
use clap::Parser;
use nccl::{Comm, Op};
use nccl_tests::errors::fails_with;

#[derive(Parser)]
enum Scenario {
    /// These ranks die together, and the job goes on until all are back
    Rejoin {
        victims: Vec<usize>,
        /// Their first restarts die this long after NCCL's init begins
        #[arg(long, value_name = "MILLISECONDS")]
        fumble: Option<u64>,
        /// This rank dies too, as it is about to vote on the first admission
        #[arg(long, value_name = "RANK")]
        voter: Option<usize>,
    },
    /// A comm of the first `old` ranks grows to all, and then loses one
    Grow {
        old: usize,
        /// The last rank dies this long after NCCL's grow begins
        #[arg(long, value_name = "MILLISECONDS")]
        fumble: Option<u64>,
        /// This old rank dies as it is about to vote on the grown comm
        #[arg(long, value_name = "RANK", conflicts_with = "fumble")]
        voter: Option<usize>,
    },
    /// Prints what NCCL says of a comm
    Properties,
    /// Even ranks borrow a comm on which odd ranks call NCCL themselves
    Borrow,
    /// Rank 1 is late for a call on a borrowed comm
    Overdue,
    /// NCCL is called on our own handles
    Lend,
}

fn main() -> Result<()> {
    match Scenario::parse() {
        Scenario::Rejoin {
            victims,
            fumble,
            voter,
        } => enlarging::rejoin(&victims, fumble, voter),
        Scenario::Grow { old, fumble, voter } => enlarging::grow(old, fumble, voter),
        Scenario::Properties => enlarging::properties(&Comm::from_env()?),
        Scenario::Borrow => borrowing::borrow(),
        Scenario::Overdue => borrowing::overdue(),
        Scenario::Lend => borrowing::lend(),
    }
}

/// Checks that every rank is where it says, as NCCL sees the comm.
fn exercise(comm: &Comm) -> Result<()> {
    let mut values = vec![0_u32; comm.size()];
    values[comm.rank()] = comm.rank() as u32 + 1;
    let mut values = comm.upload(&values)?;
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    let sums = comm.download(&values)?;
    ensure!(sums.into_iter().eq(1..=comm.size() as u32), "WRONG RESULT");
    Ok(())
}
