//! Values, layouts and refusals.

use anyhow::Result;
use candle_core::{DType, Device, Storage, Tensor, Var};
use nccl_candle::nccl_fast::Options;
use nccl_candle::{Op, TensorComm};

use crate::{all, expect, mine, neighbours, pattern, refused, total};

crate::cases! {
    each_type_is_reduced: Memory,
    views_are_read_at_their_offsets: Memory,
    in_place_calls_touch_only_their_view: Memory,
    scalars_and_empty_tensors_work: Memory,
    rows_go_round_a_ring: Memory,
    uneven_rows_reach_their_ranks: Memory,
    low_latency_gives_the_same: Memory,
    strided_tensors_are_copied: Kernels,
    any_dimension_is_cut_and_joined: Kernels,
    bad_arguments_leave_the_comm_usable: Memory,
}

fn each_type_is_reduced(comm: &TensorComm) -> Result<()> {
    use DType::{BF16, F8E4M3, F16, F32, F64, I32, I64, U8, U32};
    for dtype in [U8, U32, I32, I64, F16, BF16, F32, F64, F8E4M3] {
        let typed = |rank| pattern(rank, (3, 5)).to_dtype(dtype);
        let greatest = comm.all_reduce(&typed(comm.rank())?.to_device(comm.device())?, Op::Max)?;
        assert_eq!(greatest.dtype(), dtype);
        let expected = Tensor::stack(&all(comm, (3, 5)), 0)?.max(0)?;
        expect(comm, &greatest, &expected.to_dtype(dtype)?)?;
    }
    Ok(())
}

fn views_are_read_at_their_offsets(comm: &TensorComm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let shape = (2 * size + 3, 5);
    let inner = |tensor: &Tensor| tensor.narrow(0, 1, 2 * size).unwrap();
    let whole = mine(comm, shape)?;
    let view = inner(&whole);
    let views: Vec<_> = all(comm, shape).iter().map(inner).collect();
    let part = |tensor: &Tensor| tensor.narrow(0, 2 * rank, 2).unwrap();
    let (sum, parts) = (total(&views)?, Vec::from_iter(views.iter().map(part)));

    expect(comm, &comm.all_reduce(&view, Op::Sum)?, &sum)?;
    expect(comm, &comm.broadcast(&view, size - 1)?, &views[size - 1])?;
    expect(comm, &comm.all_gather(&view, 0)?, &Tensor::cat(&views, 0)?)?;
    expect(comm, &comm.reduce_scatter(&view, Op::Sum, 0)?, &part(&sum))?;
    expect(
        comm,
        &comm.all_to_all(&view, 0, 0)?,
        &Tensor::cat(&parts, 0)?,
    )?;
    expect(comm, &whole, &pattern(rank, shape))
}

fn in_place_calls_touch_only_their_view(comm: &TensorComm) -> Result<()> {
    let whole = mine(comm, (4, 3))?;
    comm.all_reduce_in_place(&whole.get(1)?, Op::Sum)?;
    comm.broadcast_in_place(&whole.get(2)?, 0)?;
    let (own, all) = (pattern(comm.rank(), (4, 3)), all(comm, (4, 3)));
    let rows = [
        own.get(0)?,
        total(&all)?.get(1)?,
        all[0].get(2)?,
        own.get(3)?,
    ];
    expect(comm, &whole, &Tensor::stack(&rows, 0)?)
}

fn scalars_and_empty_tensors_work(comm: &TensorComm) -> Result<()> {
    let sum = comm.all_reduce(&mine(comm, ())?, Op::Sum)?;
    expect(comm, &sum, &total(&all(comm, ()))?)?;
    let empty = mine(comm, (2, 3))?.narrow(0, 2, 0)?;
    expect(
        comm,
        &comm.all_reduce(&empty, Op::Sum)?,
        &pattern(0, (0, 3)),
    )?;
    expect(comm, &comm.all_gather(&empty, 0)?, &pattern(0, (0, 3)))
}

fn rows_go_round_a_ring(comm: &TensorComm) -> Result<()> {
    let (next, previous) = neighbours(comm);
    let (row, expected) = (
        mine(comm, (2, 3))?.get(1)?,
        pattern(previous, (2, 3)).get(1)?,
    );
    expect(comm, &comm.send_recv(&row, next, previous)?, &expected)?;
    if comm.rank() > 0 {
        expect(comm, &comm.recv(3, DType::F32, previous)?, &expected)?;
    }
    if next > 0 {
        comm.send(&row, next)?;
    }
    Ok(())
}

fn uneven_rows_reach_their_ranks(comm: &TensorComm) -> Result<()> {
    // Each rank sends `peer` rows to `peer`, so rank 0 gets none.
    let (rank, size) = (comm.rank(), comm.size());
    let send: Vec<_> = (0..size).collect();
    let (shape, start) = ((send.iter().sum(), 3), send[..rank].iter().sum());
    let got = comm.all_to_all_uneven(&mine(comm, shape)?, &send, &vec![rank; size])?;
    let part = |tensor: &Tensor| tensor.narrow(0, start, rank).unwrap();
    let parts: Vec<_> = all(comm, shape).iter().map(part).collect();
    expect(comm, &got, &Tensor::cat(&parts, 0)?)
}

fn low_latency_gives_the_same(comm: &TensorComm) -> Result<()> {
    let fast = comm.with_low_latency(Options::new())?;
    views_are_read_at_their_offsets(&fast)?;
    in_place_calls_touch_only_their_view(&fast)?;
    scalars_and_empty_tensors_work(&fast)
}

fn strided_tensors_are_copied(comm: &TensorComm) -> Result<()> {
    let (tensor, sum) = (mine(comm, (4, 6))?, total(&all(comm, (4, 6)))?);
    let views: [fn(&Tensor) -> candle_core::Result<Tensor>; 3] = [
        Tensor::t,
        |tensor| tensor.narrow(1, 2, 3),
        |tensor| tensor.get(3)?.broadcast_as((5, 6)),
    ];
    for view in views {
        expect(
            comm,
            &comm.all_reduce(&view(&tensor)?, Op::Sum)?,
            &view(&sum)?,
        )?;
        expect(comm, &view(&tensor)?, &view(&pattern(comm.rank(), (4, 6)))?)?;
    }
    Ok(())
}

fn any_dimension_is_cut_and_joined(comm: &TensorComm) -> Result<()> {
    let size = comm.size();
    let shape = (size, 2 * size, 3 * size);
    let (tensor, all) = (mine(comm, shape)?, all(comm, shape));
    for dim in 0..3 {
        let part = |whole: &Tensor| whole.chunk(size, dim).unwrap().swap_remove(comm.rank());
        expect(
            comm,
            &comm.all_gather(&tensor, dim)?,
            &Tensor::cat(&all, dim)?,
        )?;
        expect(
            comm,
            &comm.reduce_scatter(&tensor, Op::Sum, dim)?,
            &part(&total(&all)?),
        )?;
        let parts: Vec<_> = all.iter().map(part).collect();
        for join in 0..3 {
            expect(
                comm,
                &comm.all_to_all(&tensor, dim, join)?,
                &Tensor::cat(&parts, join)?,
            )?;
        }
    }
    Ok(())
}

fn bad_arguments_leave_the_comm_usable(comm: &TensorComm) -> Result<()> {
    let (size, tensor) = (comm.size(), mine(comm, (comm.size() + 1, 3))?);
    let other = Device::new_cuda(comm.nccl().device())?;
    for device in [&Device::Cpu, &other] {
        let stray = pattern(0, 3).to_device(device)?;
        refused(
            comm.all_reduce(&stray, Op::Sum),
            "must be on the comm's device",
        );
    }
    refused(nccl_candle::config(&Device::Cpu), "needs a CUDA device");
    let twin = comm.nccl().split(Some(0), 0)?.expect("it has a color");
    refused(TensorComm::new(twin, &other), "not made for this device");

    let shorts = Tensor::zeros(3, DType::I16, comm.device())?;
    refused(comm.all_reduce(&shorts, Op::Sum), "no element type I16");
    refused(comm.broadcast(&tensor, size), "must be a rank below");
    refused(comm.all_gather(&tensor, 2), "out of range");
    refused(
        comm.all_to_all_uneven(&mine(comm, ())?, &[], &[]),
        "out of range",
    );
    refused(
        comm.all_to_all_uneven(&tensor, &vec![0; size], &vec![0; size]),
        "elements",
    );
    refused(
        comm.recv((usize::MAX, 2), DType::F32, 0),
        "too many elements",
    );
    refused(
        comm.all_reduce_in_place(&tensor.t()?, Op::Sum),
        "must be contiguous",
    );
    if size > 1 {
        refused(
            comm.reduce_scatter(&tensor, Op::Sum, 0),
            "must be a multiple",
        );
    }

    let tracked = Var::from_tensor(&tensor)?.get(0)?;
    refused(comm.all_reduce_in_place(&tracked, Op::Sum), "`detach` it");
    refused(comm.send(&tracked, 0), "`detach` it");

    let Storage::Cuda(short) = &*tensor.storage_and_layout().0 else {
        unreachable!("it is on the GPU")
    };
    let short = short.as_cuda_slice::<f32>()?.try_clone()?;
    let short =
        candle_core::CudaStorage::wrap_cuda_slice(short, comm.device().as_cuda_device()?.clone());
    let overlong = Tensor::from((Storage::Cuda(short), 1000));
    refused(
        comm.all_reduce(&overlong, Op::Sum),
        "the range must lie within",
    );

    scalars_and_empty_tensors_work(comm)
}
