//! What a launch hands the driver, and what it keeps alive. Only for the simulator, one rank a process.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use nccl::sys::ncclDevComm;
use nccl::{Comm, Grid, Requirements};
use nccl_tests::gpu::{eventually, simulated_objects, stall};
use nccl_tests::kernels::{bare, gin};

use crate::failures::unrelated;
use crate::{Case, fails_with, named};

pub const CASES: &[Case] = named![
    parameters_are_laid_out_as_nvcc_has_them,
    a_kernels_report_fails_the_comm,
    queued_launches_survive_every_drop_order,
    launches_on_one_devcomm_are_ordered_across_streams,
];

/// The parameters of a launch that is under way.
struct Parameters(*const *const u8);

impl Parameters {
    /// # Safety
    ///
    /// The kernel's `index`th parameter has a `T` at `offset`.
    unsafe fn read<T>(&self, index: usize, offset: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            self.0
                .add(index)
                .read()
                .add(offset)
                .cast::<T>()
                .read_unaligned()
        }
    }
}

type Kernel = Box<dyn FnOnce(Parameters)>;

thread_local!(static NEXT: RefCell<Option<Kernel>> = const { RefCell::new(None) });

/// Lets launches succeed, and has the next one run `kernel`.
fn on_launch(kernel: impl FnOnce(Parameters) + 'static) {
    extern "C" fn hook(parameters: *const *const u8) {
        if let Some(kernel) = NEXT.take() {
            kernel(Parameters(parameters));
        }
    }
    NEXT.set(Some(Box::new(kernel)));
    // SAFETY: the simulator is loaded already, and exports this function with this signature.
    unsafe {
        let simulator = libloading::Library::new(nccl::sys::load().unwrap().path()).unwrap();
        simulator
            .get::<unsafe extern "C" fn(extern "C" fn(*const *const u8))>(b"ncclSimOnLaunch")
            .unwrap()(hook);
    }
}

fn requirements() -> Requirements {
    Requirements::new().barriers(1).gin_signals(3)
}

fn parameters_are_laid_out_as_nvcc_has_them(comm: &Comm) -> Result<()> {
    let (mut window, source, bias) = (
        comm.window::<u32>(10)?,
        comm.window::<f64>(4)?,
        comm.alloc::<f64>(1)?,
    );
    let dev = comm.dev_comm(requirements())?;
    let (rank, size, address, bias_address) = (
        comm.rank() as i32,
        comm.size() as i32,
        window.address(),
        bias.address(),
    );

    // SAFETY: these are the offsets in `nccl_rs::DevComm` and `nccl_rs::Span`.
    on_launch(move |parameters| unsafe {
        let raw: ncclDevComm = parameters.read(0, 56);
        assert_eq!(
            (raw.rank, raw.nRanks, parameters.read::<u32>(0, 32)),
            (rank, size, 3)
        );
        assert_eq!(parameters.read::<u32>(1, 0), 2);
        assert_eq!(parameters.read::<[u64; 2]>(2, 0), [address + 12, 5]);
        assert_eq!(parameters.read::<u64>(2, 48), 12);
    });
    gin::Blunder::load(&dev)?.launch(
        (1, 32),
        gin::Mistake::LONG_RANGE,
        &mut window.slice_mut(3..8)?,
    )?;
    assert!(NEXT.take().is_none());

    let (kernel, tuning) = (
        bare::Unchanged::load(&dev)?,
        bare::Tuning {
            weights: [1.0, 2.0],
            negate: true,
            ..Default::default()
        },
    );
    // SAFETY: these are the offsets in `Tuning`, `Job` and `ncclSymPtr`.
    on_launch(move |parameters| unsafe {
        assert_eq!(
            (
                parameters.read::<[f64; 2]>(0, 16),
                parameters.read::<u8>(0, 32)
            ),
            ([1.0, 2.0], 1)
        );
        assert_eq!(
            (
                parameters.read::<i32>(1, 0),
                parameters.read::<ncclDevComm>(1, 8).nRanks
            ),
            (7, size)
        );
        assert_eq!(
            (parameters.read::<u64>(2, 0), parameters.read::<u64>(3, 8)),
            (bias_address, 8)
        );
    });
    // SAFETY: nothing runs.
    unsafe {
        fails_with(
            kernel.launch(
                (1, 32),
                tuning,
                7,
                &mut window.slice_mut(1..)?,
                &bias,
                &source,
            ),
            "not 4 bytes in",
        );
        kernel.launch((1, 32), tuning, 7, &mut window, &bias, &source.slice(1..)?)?;
    }
    assert!(NEXT.take().is_none());
    Ok(comm.wait()?)
}

fn a_kernels_report_fails_the_comm(healthy: &Comm) -> Result<()> {
    let comm = unrelated(healthy, Duration::from_secs(120))?;
    let mut window = comm.window(1)?;
    let kernel = gin::Blunder::load(&comm.dev_comm(requirements())?)?;
    healthy.exchange(&[])?;
    // SAFETY: a devcomm starts with the address of its status, and then the kernel's number.
    on_launch(|parameters| unsafe {
        let status: *mut u32 = parameters.read(0, 0);
        status.add(3).write_volatile(parameters.read(0, 8));
        status.add(2).write_volatile(15);
    });
    let launched = kernel.launch((1, 32), gin::Mistake::REQUESTED, &mut window);
    fails_with(
        launched.and_then(|()| comm.wait()),
        "reported: thread 0 of block 0 in kernel `blunder` used GIN",
    );
    Ok(())
}

fn queued_launches_survive_every_drop_order(parent: &Comm) -> Result<()> {
    on_launch(drop);
    for order in 0..24 {
        let comm = parent.split(Some(0), 0)?.expect("it has a color");
        let (mut window, dev) = (comm.window(1)?, comm.dev_comm(requirements())?);
        let (kernel, side) = (gin::Blunder::load(&dev)?, comm.context().new_stream()?);
        stall(&side, 10);
        kernel.launch(
            Grid::new(1, 32).on(&side),
            gin::Mistake::REQUESTED,
            &mut window,
        )?;
        let (done, dev_comms) = (side.record_event(None)?, simulated_objects(c"devcomm"));

        let mut left: Vec<Box<dyn Send>> = vec![
            Box::new(comm),
            Box::new(window),
            Box::new(dev),
            Box::new(kernel),
        ];
        // Each rank takes another order.
        let mut choice = (order + 7 * parent.rank()) % 24;
        while !left.is_empty() {
            let count = left.len();
            left.remove(choice % count);
            choice /= count;
            assert!(simulated_objects(c"devcomm") >= dev_comms || done.is_complete());
        }
        eventually("the devcomm is destroyed", || {
            simulated_objects(c"devcomm") < dev_comms
        });
    }
    Ok(())
}

fn launches_on_one_devcomm_are_ordered_across_streams(comm: &Comm) -> Result<()> {
    on_launch(drop);
    let (mut first, mut second) = (comm.alloc(2)?, comm.alloc(2)?);
    let peek = gin::Peek::load(&comm.dev_comm(requirements())?)?;
    let (slow, fast) = (comm.context().new_stream()?, comm.context().new_stream()?);
    stall(&slow, 200);
    let stalled = slow.record_event(None)?;
    peek.launch(Grid::new(1, 1).on(&slow), &mut first)?;
    peek.launch(Grid::new(1, 1).on(&fast), &mut second)?;
    fast.synchronize()?;
    assert!(stalled.is_complete());
    Ok(comm.wait()?)
}
