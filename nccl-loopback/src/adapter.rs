//! What the network and GIN halves share: instances, the one adapter, and its listeners.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use crate::abi::{HOST_MEMORY, Handle, Logger, OFFLOAD_NONE, Properties, Status};
use crate::error::{Result, entry, set_logger};
use crate::registry::{Registry, unique_handle};
use crate::socket::{Address, Listener};

pub const NAME: &CStr = c"Loopback";

/// NCCL reads a message's size into an `int`.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// As NCCL's own sockets describe `lo`, so that NCCL picks the same algorithms for both.
pub const PROPERTIES: Properties = Properties {
    name: c"loopback".as_ptr(),
    pci_path: ptr::null(),
    guid: 0,
    memory_kinds: HOST_MEMORY,
    registration_is_global: 0,
    force_flush: 0,
    speed: 10_000,
    port: 0,
    latency: 0.0,
    max_connections: 65_536,
    max_receives: 1,
    offload: OFFLOAD_NONE,
    offload_version: 0,
    fused_count: 1,
    fused: [0; 4],
    max_message_bytes: MAX_MESSAGE_BYTES,
    max_collective_bytes: MAX_MESSAGE_BYTES,
    max_multi_request: 1,
};

pub static LISTENERS: Registry<Listener> = Registry::new();

/// Writes an entry point's result.
///
/// # Safety
/// `out` is writable.
pub unsafe fn answer<T>(out: *mut T, body: impl FnOnce() -> Result<T>) -> Status {
    entry(|| {
        let value = body()?;
        // SAFETY: the caller's promise.
        unsafe { out.write(value) };
        Ok(())
    })
}

pub unsafe extern "C" fn init(instance: *mut Handle, _id: u64, logger: Option<Logger>) -> Status {
    set_logger(logger);
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(instance, || Ok(unique_handle())) }
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(count, || Ok(1)) }
}

pub unsafe extern "C" fn listen(
    instance: Handle,
    _device: c_int,
    address: *mut c_void,
    listener: *mut Handle,
) -> Status {
    let open = || {
        let (listener, name) = Listener::open()?;
        // SAFETY: NCCL gives an address more room than ours needs.
        unsafe { address.cast::<Address>().write(name) };
        Ok(LISTENERS.insert(instance, listener))
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(listener, open) }
}

pub extern "C" fn close_listen(listener: Handle) -> Status {
    entry(|| LISTENERS.remove(listener))
}

/// Closes the listeners and the `others` that NCCL left open in an instance.
pub fn finalize<T>(instance: Handle, others: &Registry<T>) -> Status {
    entry(|| {
        LISTENERS.remove_all_of(instance);
        others.remove_all_of(instance);
        Ok(())
    })
}
