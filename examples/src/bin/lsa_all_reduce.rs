//! An all-reduce by loads and stores among a node's GPUs, with multimem where they have it.

mod kernel_support;

use kernel_support::{COUNTS, expect, on_each_rank, pattern};
use nccl::{Comm, Grid, Requirements, Support};

nccl::include_kernels!(unsafe mod all_reduce);

const BLOCKS: u32 = 16;

/// Small whole numbers, whose sum is exact in any order.
fn values(rank: usize, case: usize) -> impl Iterator<Item = f32> {
    pattern(rank, case, 0).map(|word| (word % 1021) as f32)
}

fn run(comm: &Comm) -> anyhow::Result<()> {
    let team = comm.lsa_team()?;
    let mut requirements = Requirements::new().lsa_barriers(BLOCKS);
    let how = match comm.capabilities()?.multimem {
        Support::Available => {
            requirements = requirements.multimem();
            "with multimem".to_owned()
        }
        Support::Missing(why) => format!("without multimem ({why})"),
    };
    if comm.rank() == 0 {
        println!("summing over LSA teams of {}, {how}", team.size());
    }

    let most = COUNTS[COUNTS.len() - 1];
    let (mut send, mut recv) = (comm.window::<f32>(most)?, comm.window::<f32>(most)?);
    let kernel = all_reduce::LsaAllReduce::load(&comm.dev_comm(requirements)?)?;
    for (case, count) in COUNTS.into_iter().enumerate() {
        let mine: Vec<f32> = values(comm.rank(), case).take(count).collect();
        comm.stream()
            .memcpy_htod(&mine, &mut send.slice_mut(..count)?)?;
        kernel.launch(Grid::new(BLOCKS, 512), &send.slice(..count)?, &mut recv)?;

        let mut sums = vec![0.0; count];
        for member in (comm.rank() - team.rank()..).take(team.size()) {
            sums.iter_mut()
                .zip(values(member, case))
                .for_each(|(sum, value)| *sum += value);
        }
        expect("the sum", &comm.download(&recv.slice(..count)?)?, sums)?;
        if comm.rank() == 0 {
            println!("{} bytes: right", count * 4);
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    on_each_rank(run)
}
