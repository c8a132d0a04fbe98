//! Makes a comm from MPI's world, and checks NCCL's sum against MPI's. Start it with `mpirun`.

use nccl::mpi::collective::SystemOperation;
use nccl::mpi::traits::CommunicatorCollectives;
use nccl::{Comm, Op};

fn main() -> nccl::Result<()> {
    let universe = nccl::mpi::initialize().expect("MPI is started only here");
    let world = universe.world();
    let comm = Comm::from_mpi(&world)?;

    let mine = [comm.rank() as f32; 1024];
    let mut sum = comm.upload(&mine)?;
    comm.all_reduce_in_place(&mut sum, Op::Sum)?;
    let sum = comm.download(&sum)?;
    println!("{} of {}: {}", comm.rank(), comm.size(), sum[0]);

    let mut expected = [0.0; 1024];
    world.all_reduce_into(&mine[..], &mut expected[..], SystemOperation::sum());
    assert_eq!(sum, expected);
    Ok(())
}
