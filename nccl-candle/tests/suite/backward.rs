//! Gradients through collectives, against candle's own for all ranks' work done in one place.

use anyhow::Result;
use candle_core::{Tensor, Var};
use nccl_candle::{Backward, Op, TensorComm};

use crate::{all, expect, mine, neighbours, pattern, refused, total};

crate::cases! {
    ranks_with_losses_of_their_own_get_the_sum: Kernels,
    ranks_with_one_loss_get_its_gradient: Kernels,
    a_tensor_parallel_block_has_the_whole_gradients: Kernels,
    unclear_gradients_are_errors: Kernels,
}

/// A loss whose gradient differs by element and by `seed`.
fn loss(output: &Tensor, seed: usize) -> Result<Tensor> {
    let weights = pattern(seed + 5, output.shape()).to_device(output.device())?;
    Ok((output.sqr()? * weights)?.sum_all()?)
}

/// `model` gives one rank's output from all ranks' inputs.
#[track_caller]
fn compare(
    comm: &TensorComm,
    backward: Backward,
    collective: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    model: impl Fn(&[Tensor], usize) -> Result<Tensor>,
) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let shape = (2 * size, size);
    let (seed, losses) = match backward {
        Backward::Replicated => (0, 1),
        Backward::Summed => (rank, size),
    };
    let input = Var::from_tensor(&mine(comm, shape)?)?;
    let actual = loss(&collective(&input)?, seed)?.backward()?;

    let variable = |tensor| Var::from_tensor(tensor).unwrap().into_inner();
    let patterns = all(comm, shape);
    let inputs: Vec<_> = patterns.iter().map(variable).collect();
    let losses = (0..losses).map(|rank| loss(&model(&inputs, rank)?, rank));
    let expected = total(&losses.collect::<Result<Vec<_>>>()?)?.backward()?;
    expect(
        comm,
        actual.get(&input).unwrap(),
        expected.get(&inputs[rank]).unwrap(),
    )
}

fn results_that_all_ranks_share(comm: &TensorComm, backward: Backward) -> Result<()> {
    let comm = &comm.with_backward(backward);
    let size = comm.size() as f64;
    compare(
        comm,
        backward,
        |x| comm.all_reduce(x, Op::Sum),
        |all, _| total(all),
    )?;
    compare(
        comm,
        backward,
        |x| comm.all_reduce(&x.t()?, Op::Avg),
        |all, _| Ok((total(all)?.t()? / size)?),
    )?;
    for dim in 0..2 {
        compare(
            comm,
            backward,
            |x| comm.all_gather(x, dim),
            |all, _| Ok(Tensor::cat(all, dim)?),
        )?;
    }
    Ok(())
}

fn ranks_with_one_loss_get_its_gradient(comm: &TensorComm) -> Result<()> {
    results_that_all_ranks_share(comm, Backward::Replicated)
}

fn ranks_with_losses_of_their_own_get_the_sum(comm: &TensorComm) -> Result<()> {
    use Backward::Summed;
    results_that_all_ranks_share(comm, Summed)?;
    let size = comm.size();
    let part = |whole: &Tensor, dim, rank| whole.chunk(size, dim).unwrap().swap_remove(rank);
    for (dim, op, scale) in [(0, Op::Sum, 1.0), (1, Op::Avg, size as f64)] {
        compare(
            comm,
            Summed,
            |x| comm.reduce_scatter(x, op, dim),
            |all, rank| Ok(part(&(total(all)? / scale)?, dim, rank)),
        )?;
    }
    compare(
        comm,
        Summed,
        |x| comm.all_to_all(x, 1, 0),
        |all, rank| {
            Ok(Tensor::cat(
                &Vec::from_iter(all.iter().map(|x| part(x, 1, rank))),
                0,
            )?)
        },
    )?;

    // All rows go to the next rank, in two ways.
    let (next, previous) = neighbours(comm);
    let from_previous = |all: &[Tensor], rank| Ok(Tensor::clone(&all[(rank + size - 1) % size]));
    compare(
        comm,
        Summed,
        |x| comm.send_recv(x, next, previous),
        from_previous,
    )?;
    let only = |peer| Vec::from_iter((0..size).map(|rank| usize::from(rank == peer) * 2 * size));
    compare(
        comm,
        Summed,
        |x| comm.all_to_all_uneven(x, &only(next), &only(previous)),
        from_previous,
    )
}

fn a_tensor_parallel_block_has_the_whole_gradients(comm: &TensorComm) -> Result<()> {
    let comm = &comm.with_backward(Backward::Replicated);
    let hidden = 2 * comm.size();
    let variable = |seed, shape| Var::from_tensor(&(pattern(seed, shape) / 32.0)?);
    let (input, up, down) = (
        variable(0, (3, 4))?,
        variable(1, (4, hidden))?,
        variable(2, (hidden, 4))?,
    );
    let output = (input.matmul(&up)?.tanh()?.matmul(&down)? + input.as_tensor())?;
    let expected = loss(&output, 0)?.backward()?;

    let shard = |whole: &Tensor, dim| whole.narrow(dim, 2 * comm.rank(), 2)?.contiguous();
    let upload = |tensor: &Tensor| Var::from_tensor(&tensor.detach().to_device(comm.device())?);
    let (x, a, b) = (
        upload(&input)?,
        upload(&shard(&up, 1)?)?,
        upload(&shard(&down, 0)?)?,
    );
    let partial = comm.fan_out(&x)?.matmul(&a)?.tanh()?.matmul(&b)?;
    let output = (comm.all_reduce(&partial, Op::Sum)? + x.as_tensor())?;
    let actual = loss(&output, 0)?.backward()?;

    expect(comm, actual.get(&x).unwrap(), expected.get(&input).unwrap())?;
    expect(
        comm,
        actual.get(&a).unwrap(),
        &shard(expected.get(&up).unwrap(), 1)?,
    )?;
    expect(
        comm,
        actual.get(&b).unwrap(),
        &shard(expected.get(&down).unwrap(), 0)?,
    )
}

fn unclear_gradients_are_errors(comm: &TensorComm) -> Result<()> {
    let input = Var::from_tensor(&mine(comm, 4)?)?;
    refused(
        comm.all_reduce(&input, Op::Sum)?.backward(),
        "`with_backward`",
    );
    refused(comm.all_gather(&input, 0)?.backward(), "`with_backward`");
    let comm = comm.with_backward(Backward::Summed);
    refused(
        comm.all_reduce(&input, Op::Max)?.backward(),
        "except with `Op::Sum`",
    );
    refused(comm.broadcast(&input, 0)?.backward(), "not supported");
    Ok(comm.wait()?)
}
