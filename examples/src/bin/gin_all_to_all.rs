//! An all-to-all in which the GPU itself puts each chunk to its rank.

mod kernel_support;

use kernel_support::{ALL_TO_ALL_GRID, check_all_to_all, on_each_rank};
use nccl::Requirements;

nccl::include_kernels!(unsafe mod all_to_all);

fn main() -> anyhow::Result<()> {
    let (blocks, _) = ALL_TO_ALL_GRID;
    on_each_rank(|comm| {
        let requirements = Requirements::new()
            .world_barriers(blocks)
            .gin_signals(blocks);
        check_all_to_all(
            comm,
            requirements,
            all_to_all::GinAllToAll::load,
            |kernel, send, recv| kernel.launch(ALL_TO_ALL_GRID, send, recv),
        )
    })
}
