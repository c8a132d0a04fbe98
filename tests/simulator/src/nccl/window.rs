//! Symmetric windows.

use super::comm::Comm;
use super::group::{self, Phase};
use super::registration::{self, Registration};
use super::teams::Team;
use super::{Error, Status};
use crate::env;
use crate::ffi::Out;
use crate::memory::{self, Origin, Span};
use crate::net::{Topic, append};

const ALIGNMENT: u64 = 4096;

/// `ncclWindow_vidmem` as words, with 32-bit fields in pairs.
pub type Descriptor = [u64; 9];

pub fn has_symmetric_support() -> bool {
    env::nccl_number("NCCL_WIN_ENABLE", 1) != 0 && env::nccl_number("NCCL_CUMEM_ENABLE", 1) != 0
}

/// Puts a window's descriptor in device memory. Only this rank's part of the flat range is real.
pub fn publish(comm: &Comm, address: u64) -> Result<(u64, Descriptor), Error> {
    let (lsa_rank, world_rank) = (Team::lsa(comm).rank as u64, comm.roster().rank as u64);
    let (flat_base, stride_in_4_gib) = (address - (lsa_rank << 32), 1);
    let descriptor = [
        0,
        flat_base,
        lsa_rank | world_rank << 32,
        stride_in_4_gib,
        0,
        0,
        0,
        0,
        0,
    ];
    let len = size_of::<Descriptor>();
    let handle =
        memory::allocate(Origin::NcclInternal, comm.context.device, len).ok_or(Error::CUDA)?;
    Span::new("a window's descriptor", handle, len).write(&append(Vec::new(), &descriptor));
    Ok((handle, descriptor))
}

/// The final barrier. NCCL compares nothing there and would go on to corrupt memory.
pub async fn agree<const N: usize>(
    comm: &Comm,
    topic: Topic,
    what: &str,
    mine: [u64; N],
) -> Status {
    let each = comm
        .abortable(
            comm.mailbox
                .all_gather(&comm.roster().addresses, topic.lane(0), mine),
        )
        .await?;
    if let Some(rank) = each.iter().position(|theirs| *theirs != each[0]) {
        misuse!(
            "ranks disagree on {what}: rank 0 has {:?} and rank {rank} has {:?}",
            each[0],
            each[rank]
        );
    }
    Ok(())
}

async fn register(comm: &Comm, span: Span, flags: i32) -> Result<usize, Error> {
    if !has_symmetric_support() {
        // The "window" is then a host pointer, or null.
        return Ok(if registration::is_enabled() {
            registration::register(comm, span, true)
        } else {
            0
        });
    }
    let (base, reserved, origin) = {
        let allocation = span.allocation();
        (allocation.base, allocation.reserved, allocation.origin)
    };
    let offset = span.address - base;
    if !offset.is_multiple_of(ALIGNMENT) {
        return Err(warned!(
            INVALID_ARGUMENT,
            "Window address must be suitably aligned."
        ));
    }
    if origin != Origin::NcclAllocator {
        return Err(warned!(
            CUDA,
            "Cuda failure 1 'invalid argument': a window needs virtual memory"
        ));
    }
    if comm.state.lock().device.gin_is_broken() {
        return Err(warned!(
            INTERNAL,
            "GIN is marked as enabled but was never connected"
        ));
    }
    let overlapping = registration::covering(comm, [span; 2])
        .iter()
        .any(|other| other.is_window);
    require!(
        !overlapping,
        "ncclCommWindowRegister: {span:x?} overlaps another window"
    );
    let shape = [span.len as u64, offset, reserved as u64, flags as u64];
    agree(
        comm,
        Topic::Window,
        "a window's size, offset, allocation size or flags",
        shape,
    )
    .await?;
    let (handle, registration) = (
        publish(comm, span.address)?.0 as usize,
        Registration::pin(comm, span, true),
    );
    comm.state.lock().registrations.insert(handle, registration);
    comm.state.lock().device.descriptors.insert(handle as u64);
    Ok(handle)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: usize,
    address: u64,
    len: usize,
    out: Out<usize>,
    flags: i32,
) -> Status {
    group::call(|group| {
        let comm = group.enter("ncclCommWindowRegister", comm)?;
        if address == 0 || len == 0 || !(has_symmetric_support() || registration::is_enabled()) {
            return Ok(());
        }
        comm.ensure_ready()?;
        group.defer(Phase::Window, Some(&comm.abort.clone()), async move {
            let window = register(
                &comm,
                Span::new("ncclCommWindowRegister", address, len),
                flags,
            )
            .await;
            out.set(window.unwrap_or(0));
            window.map(drop)
        });
        Ok(())
    })
}

/// Local, and immediate even in a group.
#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: usize, window: usize) -> Status {
    if window != 0 {
        let comm = Comm::entered("ncclCommWindowDeregister", comm)?;
        registration::deregister("ncclCommWindowDeregister", &comm, window, true);
        comm.state.lock().device.free_descriptor(window as u64);
    }
    Ok(())
}
