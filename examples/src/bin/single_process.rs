//! Drives all of a process's GPUs from one thread.
//!
//! With an argument it makes that many ranks. More ranks than GPUs need NCCL 2.30 or later and
//! `NCCL_MULTI_RANK_GPU_ENABLE=1`.

use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Config, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comms = match std::env::args().nth(1) {
        None => Comm::all_devices()?,
        Some(ranks) => {
            let gpus = nccl::device_count()?.max(1);
            let contexts = (0..ranks.parse()?).map(|rank: usize| CudaContext::new(rank % gpus));
            Comm::from_contexts(&contexts.collect::<Result<Vec<_>, _>>()?, &Config::new())?
        }
    };
    let buffers = comms
        .iter()
        .map(|comm| comm.upload(&[comm.rank() as u32; 1024]));
    let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;

    // Without the group, the first rank's call would wait for the others.
    nccl::group(|g| {
        for (comm, buffer) in comms.iter().zip(&mut buffers) {
            g.on(comm).all_reduce_in_place(buffer, Op::Sum)?;
        }
        Ok(())
    })?;

    for (comm, buffer) in comms.iter().zip(&buffers) {
        let sum = comm.download(buffer)?;
        println!("{} of {}: {}", comm.rank(), comm.size(), sum[0]);
        assert_eq!(sum, [(0..comm.size() as u32).sum::<u32>(); 1024]);
    }
    Ok(())
}
