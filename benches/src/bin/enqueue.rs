//! The host time of queueing one 1 KiB all-reduce: raw NCCL, cudarc and this crate, side by side.
//!
//! It uses one rank, so that no peer sets the pace. In place NCCL then queues nothing, which leaves
//! pure overhead; out of place it queues a copy. All sides take turns on one created stream,
//! and all call NCCL, as a comm with peers does.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::CudaStream;
use cudarc::nccl::{Id, ReduceOp};
use nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t};
use nccl::{Access, AsDType, Comm, Config, DType, DeviceMemory, Op};

const LEN: usize = 256;
/// Few enough that the GPU's launch queue never fills.
const CALLS: usize = 200;
const ROUNDS: usize = 301;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A tensor of a framework that keeps all its work on one stream.
struct Tensor {
    address: u64,
    device: usize,
}

// SAFETY: it points into a buffer of `LEN` floats that outlives the stream's work.
unsafe impl DeviceMemory for Tensor {
    type Element = f32;

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn address(&self) -> u64 {
        self.address
    }

    fn len(&self) -> usize {
        LEN
    }

    fn device(&self) -> usize {
        self.device
    }

    fn acquire(&self, _: &Arc<CudaStream>, _: Access) -> nccl::Result<()> {
        Ok(())
    }

    fn release(&self, _: &Arc<CudaStream>, _: Access) {}
}

/// One way of making the call, and the time that each round of it took.
struct Side<'a> {
    name: &'static str,
    baseline: &'static str,
    round: Box<dyn FnMut() -> Result<()> + 'a>,
    microseconds: Vec<f64>,
    allocations: usize,
}

fn side<'a>(
    name: &'static str,
    baseline: &'static str,
    mut call: impl FnMut() -> Result<()> + 'a,
) -> Side<'a> {
    let round = Box::new(move || (0..CALLS).try_for_each(|_| call()));
    Side {
        name,
        baseline,
        round,
        microseconds: Vec::new(),
        allocations: 0,
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn race(title: &str, stream: &CudaStream, mut sides: Vec<Side<'_>>) -> Result<()> {
    for side in &mut sides {
        (side.round)()?;
    }
    for round in 0..ROUNDS {
        for turn in 0..sides.len() {
            let at = (round + turn) % sides.len();
            let side = &mut sides[at];
            stream.synchronize()?;
            let (allocated, start) = (ALLOCATIONS.get(), Instant::now());
            (side.round)()?;
            let elapsed = start.elapsed();
            side.allocations += ALLOCATIONS.get() - allocated;
            side.microseconds
                .push(elapsed.as_secs_f64() * 1e6 / CALLS as f64);
        }
    }
    println!(
        "\n{title:<28} {:>8} {:>18} {:>12}",
        "µs", "over", "allocations"
    );
    for side in &sides {
        let baseline = sides
            .iter()
            .find(|other| other.name == side.baseline)
            .expect("it is one of the sides");
        let excess = median(
            side.microseconds
                .iter()
                .zip(&baseline.microseconds)
                .map(|(own, base)| own - base)
                .collect(),
        );
        let (name, time, allocations) = (
            side.name,
            median(side.microseconds.clone()),
            side.allocations,
        );
        println!(
            "{name:<28} {time:>8.3} {excess:>+10.3} {:<7} {allocations:>12}",
            side.baseline
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let comm = Comm::from_env_with(&Config::new().copy_when_alone(false))?;
    ensure!(comm.size() == 1, "this benchmark takes one rank");
    let (stream, library) = (comm.stream(), nccl::sys::load()?);
    let of_cudarc = |error| anyhow!("cudarc: {error:?}");
    let theirs = cudarc::nccl::Comm::from_rank(stream.clone(), 0, 1, Id::new().map_err(of_cudarc)?)
        .map_err(of_cudarc)?;
    let their_version = cudarc::nccl::result::get_nccl_version().map_err(of_cudarc)?;
    ensure!(
        their_version == library.version().code(),
        "cudarc has loaded NCCL {their_version}; put a link named libnccl.so to {} on LD_LIBRARY_PATH",
        library.path().display()
    );
    let mut raw_comm = std::ptr::null_mut();
    // SAFETY: NCCL reads one ordinal and writes one comm.
    let code = unsafe { library.ncclCommInitAll(&mut raw_comm, 1, &(comm.device() as i32)) };
    ensure!(code == ncclResult_t::ncclSuccess);
    println!(
        "NCCL {} on {}; medians of {ROUNDS} rounds of {CALLS} calls",
        library.version(),
        comm.context().name()?
    );

    // All sides but cudarc's slices share two buffers, since the driver's time depends on the memory.
    let (send, recv) = (comm.alloc::<f32>(LEN)?, comm.alloc::<f32>(LEN)?);
    let (from, to) = (send.address(), recv.address());
    let (recv, send_slice) = (RefCell::new(recv), stream.alloc_zeros::<f32>(LEN)?);
    let recv_slice = RefCell::new(stream.alloc_zeros::<f32>(LEN)?);
    let tensor = |address| Tensor {
        address,
        device: comm.device(),
    };
    let raw = |from: u64| {
        let (float, sum, stream) = (
            ncclDataType_t::ncclFloat32,
            ncclRedOp_t::ncclSum,
            stream.cu_stream().cast(),
        );
        // SAFETY: the comm is live, and both addresses have `LEN` floats that outlive the stream's work.
        let code =
            unsafe { library.ncclAllReduce(from as _, to as _, LEN, float, sum, raw_comm, stream) };
        ensure!(code == ncclResult_t::ncclSuccess);
        Ok(())
    };

    let in_place = vec![
        side("raw", "raw", || raw(to)),
        side("Buffer", "raw", || {
            Ok(comm.all_reduce_in_place(&mut *recv.borrow_mut(), Op::Sum)?)
        }),
        side("DeviceMemory", "raw", || {
            Ok(comm.all_reduce_in_place(&mut tensor(to), Op::Sum)?)
        }),
        side("Buffer, run-time type", "raw", || {
            Ok(comm.all_reduce_in_place(
                &mut AsDType::new_mut(&mut *recv.borrow_mut(), DType::F32)?,
                Op::Sum,
            )?)
        }),
        side("Buffer, in a group", "raw", || {
            let recv = &mut *recv.borrow_mut();
            Ok(nccl::group(|g| {
                g.on(&comm).all_reduce_in_place(recv, Op::Sum)
            })?)
        }),
        side("cudarc", "raw", || {
            theirs
                .all_reduce_in_place(&mut *recv_slice.borrow_mut(), &ReduceOp::Sum)
                .map(drop)
                .map_err(of_cudarc)
        }),
        side("CudaSlice", "cudarc", || {
            Ok(comm.all_reduce_in_place(&mut *recv_slice.borrow_mut(), Op::Sum)?)
        }),
    ];
    race("in place", &stream, in_place)?;
    let out_of_place = vec![
        side("raw", "raw", || raw(from)),
        side("raw, after a capture check", "raw", || {
            stream
                .capture_status()
                .map(drop)
                .map_err(Into::into)
                .and_then(|()| raw(from))
        }),
        side("Buffer", "raw", || {
            Ok(comm.all_reduce(&send, &mut *recv.borrow_mut(), Op::Sum)?)
        }),
        side("DeviceMemory", "raw", || {
            Ok(comm.all_reduce(&tensor(from), &mut tensor(to), Op::Sum)?)
        }),
        side("cudarc", "raw", || {
            theirs
                .all_reduce(&send_slice, &mut *recv_slice.borrow_mut(), &ReduceOp::Sum)
                .map(drop)
                .map_err(of_cudarc)
        }),
        side("CudaSlice", "cudarc", || {
            Ok(comm.all_reduce(&send_slice, &mut *recv_slice.borrow_mut(), Op::Sum)?)
        }),
    ];
    race("out of place", &stream, out_of_place)?;

    comm.wait()?;
    // SAFETY: the comm is live and idle.
    ensure!(unsafe { library.ncclCommDestroy(raw_comm) } == ncclResult_t::ncclSuccess);
    Ok(())
}
