//! The communication of fully sharded data parallelism.
//!
//! Each rank keeps a shard of every layer. While one layer is computed on, the next is gathered on
//! another stream, into the other buffer of a pool. The buffers order the two streams by themselves.

use nccl::{Comm, Op};

const LAYERS: usize = 6;
const SHARD: usize = 16 * 1024;

fn weight(layer: usize, index: usize) -> f32 {
    ((layer * 7 + index) % 251) as f32
}

fn main() -> nccl::Result<()> {
    let comm = Comm::from_env()?;
    let (compute, gather) = (comm.context().new_stream()?, comm.stream());
    let whole = SHARD * comm.size();
    let first = comm.rank() * SHARD;
    let shard_of = |layer| (first..first + SHARD).map(move |at| weight(layer, at));

    let weights: Vec<_> = (0..LAYERS).flat_map(shard_of).collect();
    let shards = comm.upload(&weights)?.split(&[SHARD; LAYERS])?;
    let mut gradient_shards = comm.alloc::<f32>(LAYERS * SHARD)?.split(&[SHARD; LAYERS])?;
    // One allocation: two buffers for gathered weights and two for whole gradients.
    let mut pool = comm.alloc::<f32>(4 * whole)?.split(&[whole; 4])?;
    let (gathered, gradients) = pool.split_at_mut(2);

    comm.on(&gather).all_gather(&shards[0], &mut gathered[0])?;
    for layer in 0..LAYERS {
        let (this, next) = (layer % 2, (layer + 1) % 2);
        if layer + 1 < LAYERS {
            comm.on(&gather)
                .all_gather(&shards[layer + 1], &mut gathered[next])?;
        }
        // A copy stands for the layer's kernels: the gradient of half the weights' square is the weights.
        compute.memcpy_dtod(&gathered[this], &mut gradients[this])?;
        comm.on(&gather)
            .reduce_scatter(&gradients[this], &mut gradient_shards[layer], Op::Sum)?;
    }

    for (layer, gradient) in gradient_shards.iter().enumerate() {
        let expected = shard_of(layer).map(|weight| weight * comm.size() as f32);
        assert!(comm.download(gradient)?.into_iter().eq(expected));
    }
    println!(
        "{} of {}: the gradients of {LAYERS} layers are right",
        comm.rank(),
        comm.size()
    );
    Ok(())
}
