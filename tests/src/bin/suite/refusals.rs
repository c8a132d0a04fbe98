//! Bad input is refused with what was expected and what came, and the comm goes on working.

use anyhow::Result;
use nccl::cudarc::driver::CudaContext;
use nccl::{AsDType, Buffer, Comm, DType, Error, Op};
use nccl_tests::gpu::capturing;
use nccl_tests::pool::Tensor;

use crate::{refusal, sums_rightly};

crate::cases!(
    wrong_lengths,
    wrong_ranks,
    wrong_types,
    wrong_devices,
    overlap_and_overflow,
    capturing_streams
);

fn wrong_lengths(comm: &Comm) -> Result<()> {
    let size = comm.size();
    let (four, mut odd) = (comm.alloc::<f32>(4)?, comm.alloc::<f32>(4 * size + 1)?);
    let expect = |call: &str, name: &str, len: usize| {
        format!(
            "{call}: `{name}` must have {len} elements, but has {}",
            4 * size + 1
        )
    };
    assert_eq!(
        refusal(comm.all_reduce(&four, &mut odd, Op::Sum)),
        expect("all_reduce", "recv", 4)
    );
    assert_eq!(
        refusal(comm.all_gather(&four, &mut odd)),
        expect("all_gather", "recv", 4 * size)
    );
    assert_eq!(
        refusal(comm.gather(&four, &mut odd, comm.rank())),
        expect("gather", "recv", 4 * size)
    );
    assert_eq!(
        refusal(comm.all_gather_uneven(&four, &mut odd, &vec![4; size])),
        expect("all_gather_uneven", "recv", 4 * size)
    );
    let mut four = four;
    assert_eq!(
        refusal(comm.reduce_scatter(&odd, &mut four, Op::Sum)),
        expect("reduce_scatter", "send", 4 * size)
    );
    assert_eq!(
        refusal(comm.scatter(&odd, &mut four, comm.rank())),
        expect("scatter", "send", 4 * size)
    );
    assert_eq!(
        refusal(comm.broadcast(&odd, &mut four, comm.rank())),
        expect("broadcast", "send", 4)
    );
    assert!(matches!(
        comm.all_gather_uneven_in_place(&mut odd, &[]),
        Err(Error::Length {
            argument: "counts",
            actual: 0,
            ..
        })
    ));
    if size > 1 {
        assert!(
            matches!(comm.all_gather_in_place(&mut odd), Err(Error::Indivisible { multiple, .. }) if multiple == size)
        );
    }
    assert_eq!(
        refusal(four.slice(2..5)),
        "slice: the range must lie within 0..4, but is 2..5"
    );
    let nccl::SplitError {
        buffer: four,
        error,
    } = four.split(&[1, 2]).unwrap_err();
    assert_eq!(
        (four.len(), error.to_string()),
        (
            4,
            "split: `lens` must add up to 4, but adds up to 3".to_owned()
        )
    );
    sums_rightly(comm)
}

fn wrong_ranks(comm: &Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (one, mut two) = (comm.alloc::<u8>(1)?, comm.alloc::<u8>(2)?);
    let expected = format!("broadcast_in_place: `root` must be a rank below {size}, but is {size}");
    assert_eq!(refusal(comm.broadcast_in_place(&mut two, size)), expected);
    assert!(matches!(
        comm.recv(&mut two, usize::MAX),
        Err(Error::Rank {
            argument: "peer",
            ..
        })
    ));
    assert!(refusal(comm.send(&one, rank)).contains("must stand in one group"));
    let unequal = nccl::group(|g| {
        g.on(comm)
            .send(&one, rank)
            .and(g.on(comm).recv(&mut two, rank))
    });
    assert!(refusal(unequal).contains("1 of u8 and 2 of u8"));
    assert!(matches!(
        comm.shrink(&[size]),
        Err(Error::Rank {
            argument: "excluded",
            ..
        })
    ));
    assert!(refusal(comm.shrink(&[rank])).contains("is excluded"));
    sums_rightly(comm)
}

fn wrong_types(comm: &Comm) -> Result<()> {
    let (send, mut recv) = (comm.alloc::<u8>(16)?, comm.alloc::<u8>(16)?);
    let mixed = comm.all_reduce(
        &AsDType::new(&send, DType::F32)?,
        &mut AsDType::new_mut(&mut recv, DType::I32)?,
        Op::Sum,
    );
    assert_eq!(
        refusal(mixed),
        "all_reduce: `recv` must have type f32, but has type i32"
    );
    let scaled = comm.all_reduce_in_place(&mut recv, Op::pre_mul_sum(0.5_f32));
    assert_eq!(
        refusal(scaled),
        "all_reduce_in_place: `scalar` must have type u8, but has type f32"
    );
    assert!(matches!(
        AsDType::new(&send.slice(..6)?, DType::F32),
        Err(Error::Indivisible {
            multiple: 4,
            actual: 6,
            ..
        })
    ));
    let shifted = comm.all_reduce_in_place(
        &mut AsDType::new_mut(&mut recv.slice_mut(1..9)?, DType::F64)?,
        Op::Sum,
    );
    assert!(matches!(
        shifted,
        Err(Error::Misaligned { alignment: 8, .. })
    ));
    sums_rightly(comm)
}

fn wrong_devices(comm: &Comm) -> Result<()> {
    let mut tensor = Tensor::new(&comm.stream(), DType::U8, &[0; 8]);
    tensor.device += 1;
    let expected = format!(
        "all_reduce_in_place: `buffer` must be on GPU {}, but is on GPU {}",
        comm.device(),
        tensor.device
    );
    assert_eq!(
        refusal(comm.all_reduce_in_place(&mut tensor, Op::Sum)),
        expected
    );

    // A machine with one GPU has no other stream to offer.
    for other in (0..nccl::device_count()?)
        .filter(|&other| other != comm.device())
        .take(1)
    {
        let stream = CudaContext::new(other)?.new_stream()?;
        let is_refused = |result, name| matches!(result, Err(Error::Device { argument, actual, .. }) if (argument, actual) == (name, other));
        assert!(is_refused(
            comm.all_reduce_in_place(&mut stream.alloc_zeros::<u8>(8)?, Op::Sum),
            "buffer"
        ));
        assert!(is_refused(
            comm.all_reduce_in_place(&mut Buffer::<u8>::zeros(&stream, 8)?, Op::Sum),
            "buffer"
        ));
        assert!(is_refused(
            comm.on(&stream)
                .all_reduce_in_place(&mut comm.alloc::<u8>(8)?, Op::Sum),
            "stream"
        ));
    }
    // A first stream waits for its whole GPU, on which another thread's kernel must not be waiting.
    comm.exchange(&[])?;
    sums_rightly(comm)
}

fn overlap_and_overflow(comm: &Comm) -> Result<()> {
    let tensor = Tensor::new(&comm.stream(), DType::F32, &[0; 64]);
    let (front, mut middle, mut back) = (
        tensor.narrow(0, 8),
        tensor.narrow(4, 8),
        tensor.narrow(8, 8),
    );
    assert!(matches!(
        comm.all_reduce(&front, &mut middle, Op::Sum),
        Err(Error::Overlap { .. })
    ));
    let across_calls = nccl::group(|g| {
        g.on(comm)
            .all_reduce_in_place(&mut middle, Op::Sum)
            .and(g.on(comm).all_reduce_in_place(&mut back, Op::Sum))
    });
    assert!(matches!(
        across_calls,
        Err(Error::Overlap { call: "group", .. })
    ));
    assert!(matches!(
        comm.send_recv(&front, comm.rank(), &mut middle, comm.rank()),
        Err(Error::Overlap {
            call: "send_recv",
            ..
        })
    ));
    comm.all_reduce(&front, &mut back, Op::Sum)?;

    assert!(matches!(
        comm.all_reduce_in_place(&mut tensor.narrow(0, usize::MAX / 2), Op::Sum),
        Err(Error::Overflow { .. })
    ));
    assert!(matches!(
        comm.alloc::<f64>(usize::MAX / 4),
        Err(Error::Overflow { .. })
    ));
    assert!(matches!(
        comm.all_gather_uneven_in_place(&mut back, &vec![usize::MAX; comm.size()]),
        Err(Error::Overflow { .. } | Error::Length { .. })
    ));
    let Err(Error::Nccl(error)) = comm.alloc::<u8>(1 << 50) else {
        panic!("a petabyte was allocated")
    };
    assert_eq!(error.call, "ncclMemAlloc");
    sums_rightly(comm)
}

fn capturing_streams(comm: &Comm) -> Result<()> {
    let side = comm.context().new_stream()?;
    let (mut values, mut from_side) = (comm.alloc::<f32>(8)?, Buffer::<f32>::zeros(&side, 8)?);
    // Ordering after this write would take an event on the capturing stream.
    side.memset_zeros(&mut from_side)?;
    // Ranks that are threads must not capture while another synchronises their shared GPU.
    comm.exchange(&[])?;
    capturing(&side, || {
        assert!(matches!(
            comm.on(&side).all_reduce_in_place(&mut values, Op::Sum),
            Err(Error::Capturing { .. })
        ));
        assert!(matches!(
            comm.all_reduce_in_place(&mut from_side, Op::Sum),
            Err(Error::Capturing { .. })
        ));
    });
    comm.exchange(&[])?;
    comm.on(&side)
        .all_reduce(&from_side, &mut values, Op::Sum)?;
    sums_rightly(comm)
}
