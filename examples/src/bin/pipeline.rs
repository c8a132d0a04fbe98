//! Streams micro-batches through the ranks. Each stage passes one on while it receives the next.

use nccl::Comm;

const MICRO_BATCHES: usize = 8;
const WIDTH: usize = 4096;

/// Stands for a stage's layers.
fn forward(stage: usize, value: u64) -> u64 {
    value * 3 + stage as u64
}

fn main() -> nccl::Result<()> {
    let comm = Comm::from_env()?;
    let (stage, stages) = (comm.rank(), comm.size());
    let (is_first, is_last) = (stage == 0, stage + 1 == stages);
    let stream = comm.stream();
    let mut incoming = comm.alloc::<u64>(WIDTH)?;
    let mut outgoing = comm.alloc::<u64>(WIDTH)?;
    let batch = |index: usize| (0..WIDTH).map(move |at| (index * WIDTH + at) as u64);

    for index in 0..=MICRO_BATCHES {
        nccl::group(|g| {
            if !is_last && index > 0 {
                g.on(&comm).send(&outgoing, stage + 1)?;
            }
            if !is_first && index < MICRO_BATCHES {
                g.on(&comm).recv(&mut incoming, stage - 1)?;
            }
            Ok(())
        })?;
        if index == MICRO_BATCHES {
            break;
        }

        let input = if is_first {
            batch(index).collect()
        } else {
            comm.download(&incoming)?
        };
        let output: Vec<_> = input.iter().map(|&value| forward(stage, value)).collect();
        stream.memcpy_htod(&output, &mut outgoing)?;
        if is_last {
            let through_all = |value| (0..stages).fold(value, |value, stage| forward(stage, value));
            assert!(output.into_iter().eq(batch(index).map(through_all)));
        }
    }
    comm.wait()?;
    println!("stage {stage} of {stages}: {MICRO_BATCHES} micro-batches done");
    Ok(())
}
