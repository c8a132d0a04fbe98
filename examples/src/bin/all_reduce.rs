//! Sums each rank's number over all ranks.

use nccl::{Comm, Op};

fn main() -> nccl::Result<()> {
    let comm = Comm::from_env()?;
    let stream = comm.stream();
    let mine = stream.clone_htod(&[comm.rank() as f32; 1024])?;
    let mut sum = stream.alloc_zeros::<f32>(1024)?;
    comm.all_reduce(&mine, &mut sum, Op::Sum)?;
    comm.wait()?;

    let sum = stream.clone_dtoh(&sum)?;
    println!("{} of {}: {}", comm.rank(), comm.size(), sum[0]);
    assert_eq!(sum, [(0..comm.size()).sum::<usize>() as f32; 1024]);
    Ok(())
}
