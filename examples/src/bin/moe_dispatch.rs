//! Sends each token to the rank that holds its expert. Only the GPU knows how many go where.

mod kernel_support;

use anyhow::ensure;
use kernel_support::{expect, on_each_rank, pattern};
use nccl::{Comm, Requirements};

nccl::include_kernels!(unsafe mod moe);

const EXPERTS_PER_RANK: usize = 4;
/// Tokens a rank, and elements a token: from 4 bytes to 64 MiB.
const SHAPES: [(usize, usize); 4] = [(1, 1), (37, 19), (512, 1024), (4096, 4096)];

/// Each of a rank's tokens' experts. Every third expert gets none.
fn routes(rank: usize, case: usize, experts: usize) -> impl Iterator<Item = u32> {
    let open: Vec<u32> = (0..experts as u32)
        .filter(|expert| expert % 3 != 1)
        .collect();
    pattern(rank, case, 0)
        .map(move |word| open[(word.wrapping_mul(0x2545_f491) >> 16) as usize % open.len()])
}

fn activations(rank: usize, case: usize, start: usize) -> impl Iterator<Item = f32> {
    pattern(rank, case, start).map(|word| (word & 0xff_ffff) as f32)
}

fn run(comm: &Comm) -> anyhow::Result<()> {
    let (rank, ranks) = (comm.rank(), comm.size());
    let experts = ranks * EXPERTS_PER_RANK;
    let requirements = Requirements::new()
        .world_barriers(experts as u32)
        .gin_signals(EXPERTS_PER_RANK as u32);
    let dispatch = moe::Dispatch::load(&comm.dev_comm(requirements)?)?;

    for (case, (tokens, hidden)) in SHAPES.into_iter().enumerate() {
        let len = tokens * hidden;
        let routes_of = |rank| routes(rank, case, experts).take(tokens);
        let my_tokens = comm.upload(&activations(rank, case, 0).take(len).collect::<Vec<_>>())?;
        let my_routes = comm.upload(&routes_of(rank).collect::<Vec<_>>())?;
        let (mut packed, mut inbox) = (comm.window::<f32>(len)?, comm.window::<f32>(ranks * len)?);
        let mut counts = comm.window::<u32>(experts)?;
        // So that an empty expert's count must arrive too.
        comm.stream()
            .memcpy_htod(&vec![u32::MAX; experts], &mut counts)?;

        let shape = moe::Shape {
            hidden,
            experts_per_rank: EXPERTS_PER_RANK as u32,
        };
        dispatch.launch(
            (experts as u32, 256),
            shape,
            &my_tokens,
            &my_routes,
            &mut packed,
            &mut inbox,
            &mut counts,
        )?;

        let (inbox, counts) = (comm.download(&inbox)?, comm.download(&counts)?);
        for sender in 0..ranks {
            let mut rows = inbox[sender * len..].chunks(hidden);
            for (local, &count) in counts[sender * EXPERTS_PER_RANK..][..EXPERTS_PER_RANK]
                .iter()
                .enumerate()
            {
                let expert = (rank * EXPERTS_PER_RANK + local) as u32;
                let chosen: Vec<_> = routes_of(sender)
                    .enumerate()
                    .filter(|&(_, route)| route == expert)
                    .collect();
                ensure!(
                    count as usize == chosen.len(),
                    "expert {expert} got {count} tokens of rank {sender}, not {}",
                    chosen.len()
                );
                for ((token, _), row) in chosen.into_iter().zip(&mut rows) {
                    expect("a token", row, activations(sender, case, token * hidden))?;
                }
            }
        }
        if rank == 0 {
            let received = |local| {
                counts
                    .iter()
                    .skip(local)
                    .step_by(EXPERTS_PER_RANK)
                    .sum::<u32>()
            };
            let received: Vec<_> = (0..EXPERTS_PER_RANK).map(received).collect();
            println!(
                "{tokens} tokens of {} bytes a rank: right; this rank's experts got {received:?}",
                hidden * 4
            );
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    on_each_rank(run)
}
