//! After a handshake, n puts go one way, the last with a signal, and one put comes back. Prints
//! the round trip's time on the GPU, when a thread, a warp or a block makes the puts.

mod kernel_support;

use kernel_support::{COUNTS, expect, on_each_rank, pattern};
use nccl::{Comm, Requirements};

nccl::include_kernels!(unsafe mod ping_pong);

const PUTS: [usize; 4] = [1, 2, 16, 512];
/// Cases that would move more elements than this are left out.
const MOST_MOVED: usize = 32 << 20;

fn run(comm: &Comm) -> anyhow::Result<()> {
    let (rank, capacity) = (comm.rank(), COUNTS[COUNTS.len() - 1]);
    let (mut send, mut recv) = (comm.window::<u32>(capacity)?, comm.window::<u32>(capacity)?);
    let mut elapsed_ns = comm.alloc::<u64>(1)?;
    let dev = comm.dev_comm(Requirements::new().barriers(1).gin_signals(1))?;
    let by_thread = ping_pong::PingPongThread::load(&dev)?;
    let by_warp = ping_pong::PingPongWarp::load(&dev)?;
    let by_block = ping_pong::PingPongBlock::load(&dev)?;

    if rank == 0 {
        println!(
            "{:>10} {:>5} {:>12} {:>12} {:>12}",
            "bytes", "puts", "thread, µs", "warp, µs", "block, µs"
        );
    }
    let sizes = COUNTS
        .into_iter()
        .flat_map(|words| PUTS.map(|puts| (words, puts)));
    for (row, (words, puts)) in sizes
        .filter(|(words, puts)| words * puts <= MOST_MOVED)
        .enumerate()
    {
        let slots = puts.min(capacity / words);
        let mut line = format!("{:>10} {puts:>5}", words * 4);
        for threads in [1, 32, 256] {
            let (case, len) = (row * 1000 + threads as usize, slots * words);
            let sent = |start| pattern(rank & !1, case, start);
            if rank % 2 == 0 {
                comm.stream().memcpy_htod(
                    &sent(0).take(len).collect::<Vec<_>>(),
                    &mut send.slice_mut(..len)?,
                )?;
            }
            let (grid, from, count) = ((1, threads), &send.slice(..len)?, puts as u32);
            match threads {
                1 => by_thread.launch(grid, from, &mut recv, words, count, &mut elapsed_ns),
                32 => by_warp.launch(grid, from, &mut recv, words, count, &mut elapsed_ns),
                _ => by_block.launch(grid, from, &mut recv, words, count, &mut elapsed_ns),
            }?;

            if rank % 2 == 0 && rank + 1 < comm.size() {
                expect(
                    "the reply",
                    &comm.download(&recv.slice(..words)?)?,
                    sent((puts - 1) % slots * words),
                )?;
            } else {
                expect("the puts", &comm.download(&recv.slice(..len)?)?, sent(0))?;
            }
            line += &format!(" {:>12.1}", comm.download(&elapsed_ns)?[0] as f64 / 1e3);
        }
        if rank == 0 {
            println!("{line}");
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    on_each_rank(run)
}
