//! Comms that this program makes by hand and lends to the crate, and the other way round.

use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::Result;
use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use nccl::{Cause, Comm, Config, Op, Requirements, Support, UniqueId};
use nccl_host::{Channel, Options, Placement};

use crate::{exercise, fails_with, torch};

const LEN: usize = 1000;

#[track_caller]
fn ok(result: ncclResult_t) {
    assert_eq!(result, ncclResult_t::ncclSuccess);
}

/// Stands for a framework: it has a comm and a stream that the crate knows nothing of.
struct Owner {
    raw: ncclComm_t,
    stream: Arc<CudaStream>,
    channel: Channel,
}

impl Owner {
    fn new() -> Result<Self> {
        let placement = Placement::from_env()?;
        let channel = Channel::from_placement(&placement, &Options::default())?;
        let nccl = nccl::sys::load()?;
        let stream = CudaContext::new(placement.device(nccl::device_count()?))?.new_stream()?;
        let (mut id, mut raw) = (ncclUniqueId::default(), ptr::null_mut());
        if channel.rank() == 0 {
            // SAFETY: `id` is valid for writes.
            ok(unsafe { nccl.ncclGetUniqueId(&mut id) });
        }
        let ids = channel.gather("id", &id.internal.to_vec())?;
        id.internal.copy_from_slice(&ids[0]);
        let (rank, size) = (channel.rank() as i32, channel.size() as i32);
        // SAFETY: `raw` is valid for writes, and the stream's context is current.
        ok(unsafe { nccl.ncclCommInitRank(&mut raw, size, id, rank) });
        Ok(Self {
            raw,
            stream,
            channel,
        })
    }

    fn lend(&self, config: &Config) -> nccl::Result<Comm> {
        // SAFETY: the comm is blocking, outlives the borrow and is used from this thread only.
        unsafe { Comm::borrow_raw(self.raw, &self.stream, config) }
    }

    fn ones(&self) -> Result<CudaSlice<f32>> {
        Ok(self.stream.clone_htod(&[1.0; LEN])?)
    }

    #[track_caller]
    fn assert_summed(&self, values: &CudaSlice<f32>) -> Result<()> {
        assert_eq!(
            self.stream.clone_dtoh(values)?,
            [self.channel.size() as f32; LEN]
        );
        Ok(())
    }

    fn sum_by_hand(&self) -> Result<()> {
        let values = self.ones()?;
        // SAFETY: the comm is live.
        unsafe { queue_sum(self.raw, &values, &self.stream) };
        self.assert_summed(&values)
    }

    fn end(self) -> Result<()> {
        self.sum_by_hand()?;
        self.channel.all_gather("end", &[])?;
        // SAFETY: the comm is live, and is not used again.
        ok(unsafe { nccl::sys::load()?.ncclCommDestroy(self.raw) });
        Ok(())
    }
}

/// # Safety
///
/// `raw` is live, and all its ranks make the same call.
unsafe fn queue_sum(raw: ncclComm_t, values: &CudaSlice<f32>, stream: &CudaStream) {
    let (address, _in_use) = values.device_ptr(stream);
    let (dtype, op) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
    let (nccl, stream) = (nccl::sys::load().unwrap(), stream.cu_stream().cast());
    // SAFETY: the caller's promise, and the slice is freed in the stream's order.
    ok(unsafe {
        nccl.ncclAllReduce(
            address as _,
            address as _,
            values.len(),
            dtype,
            op,
            raw,
            stream,
        )
    });
}

pub fn borrow() -> Result<()> {
    let owner = Owner::new()?;
    let environment: Vec<_> = std::env::vars_os().collect();
    let (rank, size) = (owner.channel.rank(), owner.channel.size());
    // SAFETY: null is refused.
    let null = unsafe { Comm::borrow_raw(ptr::null_mut(), &owner.stream, &Config::new()) };
    fails_with(null, "`raw` is null");

    if rank % 2 == 0 {
        let comm = owner.lend(&Config::new())?;
        assert_eq!(
            (comm.rank(), comm.size(), comm.is_borrowed()),
            (rank, size, true)
        );
        assert!(Arc::ptr_eq(&comm.stream(), &owner.stream));
        refuses_what_needs_peers(&comm)?;
        let mut values = owner.ones()?;
        comm.all_reduce_in_place(&mut values, Op::Sum)?;
        comm.wait()?;
        owner.assert_summed(&values)?;
    } else {
        owner.sum_by_hand()?;
    }

    for end in [Comm::abort, Comm::revoke] {
        let comm = owner.lend(&Config::new())?;
        pass_round(&comm)?;
        end(&comm);
        assert_eq!(comm.wait().unwrap_err().failure().unwrap().ranks(), [rank]);
        owner.sum_by_hand()?;
    }
    let comm = owner.lend(&Config::new())?;
    exercise(&comm)?;
    comm.barrier()?;
    comm.finalize()?;

    let (values, stream) = (owner.ones()?, &owner.stream);
    // SAFETY: the comm and the stream outlive the borrow, and the slice is on that stream.
    unsafe {
        let device = stream.context().ordinal();
        let comm = torch::rust_borrow(owner.raw, device, stream.cu_stream()).unwrap();
        assert!(torch::rust_all_reduce(
            &comm,
            values.device_ptr(stream).0,
            LEN
        ));
        torch::rust_give_back(Some(comm));
    }
    owner.assert_summed(&values)?;
    assert!(std::env::vars_os().eq(environment));
    owner.end()
}

fn pass_round(comm: &Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (mine, mut theirs) = (comm.upload(&[rank as u32])?, comm.alloc::<u32>(1)?);
    let previous = (rank + size - 1) % size;
    nccl::group(|group| {
        group.on(comm).send(&mine, (rank + 1) % size)?;
        group.on(comm).recv(&mut theirs, previous)
    })?;
    assert_eq!(comm.download(&theirs)?, [previous as u32]);
    Ok(())
}

fn refuses_what_needs_peers(comm: &Comm) -> Result<()> {
    let says = |call: &str| format!("{call}: this cannot work on a borrowed comm");
    fails_with(comm.split(Some(0), 0), &says("split"));
    fails_with(comm.shrink(&[]), &says("shrink"));
    fails_with(comm.recover(), &says("recover"));
    fails_with(comm.admit(), &says("admit"));
    fails_with(comm.grow(&UniqueId::new()?, 9), &says("grow"));
    fails_with(comm.exchange(&[]), &says("exchange"));
    fails_with(comm.window::<u8>(1), &says("window"));
    fails_with(comm.dev_comm(Requirements::new()), &says("dev_comm"));
    fails_with(comm.capabilities(), &says("capabilities"));
    fails_with(comm.alloc::<u8>(1)?.register(comm), &says("register"));
    fails_with(comm.capture((), |_, _| Ok(())), &says("capture"));
    Ok(comm.check()?)
}

pub fn overdue() -> Result<()> {
    const LIMIT: Duration = Duration::from_millis(500);
    let owner = Owner::new()?;
    // NCCL connects inside the first call, where nothing but the owner can interrupt it.
    owner.sum_by_hand()?;
    let mut values = owner.ones()?;
    if owner.channel.rank() == 1 {
        owner.channel.all_gather("late", &[])?;
        // SAFETY: the comm is live.
        unsafe { queue_sum(owner.raw, &values, &owner.stream) };
    } else {
        let comm = owner.lend(&Config::new().timeout(LIMIT))?;
        let unheeded = owner.lend(&Config::new().timeout(LIMIT))?;
        comm.all_reduce_in_place(&mut values, Op::Sum)?;
        // SAFETY: it does nothing with the handle. The stuck work now counts as this comm's too.
        unsafe { unheeded.with_raw(|_| ()) }?;
        let error = comm.wait().unwrap_err();
        assert_eq!(
            error.failure().unwrap().cause,
            Cause::TimedOut { limit: LIMIT }
        );
        fails_with(comm.check(), "a borrowed comm cannot tell for which rank");
        // A comm of our own would end the process now, since no call returns its failure.
        drop((comm, unheeded));
        thread::sleep(4 * LIMIT);
        owner.channel.all_gather("late", &[])?;
    }
    owner.assert_summed(&values)?;
    owner.end()
}

pub fn lend() -> Result<()> {
    let comm = Comm::from_env()?;
    let stream = comm.stream();
    let values = stream.clone_htod(&[1.0; LEN])?;
    // SAFETY: every rank queues the same sum, and nothing else.
    unsafe { comm.with_raw(|raw| queue_sum(raw, &values, &stream)) }?;
    assert_eq!(comm.download(&values)?, [comm.size() as f32; LEN]);

    // Ranks that pose as hosts have windows together only where there is GIN.
    let alone = comm.split(Some(comm.rank()), 0)?.unwrap();
    let window = alone.window::<u32>(LEN)?;
    let (whole, offset) = alone.raw_window(&window)?;
    assert!(!whole.is_null() && offset == 0);
    assert_eq!(alone.raw_window(&window.slice(3..)?)?, (whole, 12));
    fails_with(comm.raw_window(&window), "another comm's");

    match alone.capabilities()?.lsa {
        Support::Available => lend_dev_comm(&alone)?,
        Support::Missing(why) => fails_with(alone.dev_comm(Requirements::new()), &why),
    }

    alone.abort();
    // SAFETY: it does nothing with the handle.
    fails_with(
        unsafe { alone.with_raw::<()>(|_| panic!("the comm is gone")) },
        "aborted",
    );
    Ok(comm.barrier()?)
}

/// For a comm of one rank.
fn lend_dev_comm(comm: &Comm) -> Result<()> {
    let dev = comm.dev_comm(Requirements::new())?;
    // SAFETY: the devcomm is alive, and has the layout of the loaded release.
    let place = unsafe {
        use nccl::sys::device::{v2_28, v2_32};
        match v2_28::VERSIONS.contains(&nccl::version()?) {
            true => dev
                .as_raw()
                .cast::<v2_28::ncclDevComm>()
                .as_ref()
                .map(|it| (it.rank, it.nRanks)),
            false => dev
                .as_raw()
                .cast::<v2_32::ncclDevComm>()
                .as_ref()
                .map(|it| (it.rank, it.nRanks)),
        }
    };
    assert_eq!(place, Some((0, 1)));
    Ok(())
}
