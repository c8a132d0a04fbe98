//! An all-to-all by stores within a node and by GIN between nodes.

mod kernel_support;

use kernel_support::{ALL_TO_ALL_GRID, check_all_to_all, on_each_rank};
use nccl::Requirements;

nccl::include_kernels!(unsafe mod all_to_all);

fn main() -> anyhow::Result<()> {
    let (blocks, _) = ALL_TO_ALL_GRID;
    on_each_rank(|comm| {
        let near = comm.lsa_team()?.size();
        let far = comm.size() - near;
        if comm.rank() == 0 {
            println!("each rank reaches {near} by stores and {far} by GIN");
        }
        let signals = if far > 0 { blocks } else { 0 };
        let requirements = Requirements::new().barriers(blocks).gin_signals(signals);
        check_all_to_all(
            comm,
            requirements,
            all_to_all::HybridAllToAll::load,
            |kernel, send, recv| kernel.launch(ALL_TO_ALL_GRID, send, recv),
        )
    })
}
