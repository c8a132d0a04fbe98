//! GIN's proxy backend: one-sided puts and signals between registered windows.
//!
//! The application's thread connects, registers and closes, while NCCL's GIN thread puts, tests
//! and makes progress.

mod context;
mod copier;
mod driver;
mod frame;
mod inbox;
mod outbox;
mod regions;
mod signals;

use std::ffi::{c_int, c_void};

use self::context::{Context, MAX_RANKS};
use self::frame::{Header, Signal};
use self::regions::{Memory, Place};
use crate::abi::{
    DEVICE_MEMORY, Gin, HOST_MEMORY, Handle, OFFLOAD_GIN_PROXY, Properties, SIGNAL_ADD,
    SIGNAL_INCREMENT, Status,
};
use crate::adapter::{self, LISTENERS, answer};
use crate::error::{Error, Result, entry, polled_entry};
use crate::registry::{Registry, handle};
use crate::socket::Address;

/// The table that NCCL looks up as `ncclGinPlugin_v11`.
#[unsafe(export_name = "ncclGinPlugin_v11")]
pub static GIN_PLUGIN: Gin = Gin {
    name: adapter::NAME.as_ptr(),
    init: adapter::init,
    devices: adapter::devices,
    get_properties,
    listen: adapter::listen,
    connect,
    create_device_context: None,
    register,
    register_dma_buf: None,
    deregister,
    destroy_device_context: None,
    close,
    close_listen: adapter::close_listen,
    put,
    put_signal,
    test,
    progress,
    query_last_error: None,
    finalize,
};

static CONTEXTS: Registry<Context> = Registry::new();

unsafe extern "C" fn get_properties(_device: c_int, out: *mut Properties) -> Status {
    let properties = Properties {
        memory_kinds: HOST_MEMORY | DEVICE_MEMORY,
        offload: OFFLOAD_GIN_PROXY,
        // Kernels get a queue of 256 puts to each rank, as on InfiniBand.
        max_receives: 8,
        ..adapter::PROPERTIES
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(out, || Ok(properties)) }
}

unsafe extern "C" fn connect(
    _instance: Handle,
    addresses: *const *const c_void,
    ranks: c_int,
    _rank: c_int,
    listener: Handle,
    context: *mut Handle,
) -> Status {
    let open = || {
        if !(1..=MAX_RANKS as c_int).contains(&ranks) {
            let message = format!("GIN takes 1 to {MAX_RANKS} ranks, not {ranks}");
            return Err(Error::invalid(message));
        }
        // SAFETY: NCCL passes a whole address for each rank.
        let read = |rank| unsafe { addresses.add(rank).read().cast::<Address>().read() };
        let addresses: Vec<_> = (0..ranks as usize).map(read).collect();
        // NCCL passes another instance here than to `listen`, and often a null one.
        let instance = LISTENERS.instance_of(listener)?;
        let listener = LISTENERS.with(listener, |listener| listener.try_clone())?;
        Ok(CONTEXTS.insert(instance, Context::connect(listener, &addresses)?))
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(context, open) }
}

unsafe extern "C" fn register(
    context: Handle,
    data: *mut c_void,
    bytes: usize,
    kind: c_int,
    _flags: u64,
    region: *mut Handle,
    region_for_kernels: *mut Handle,
) -> Status {
    let insert = || {
        let start = match kind {
            HOST_MEMORY => Memory::Host(data.expose_provenance()),
            DEVICE_MEMORY => Memory::Device(data.addr() as u64),
            _ => return Err(Error::invalid(format!("unknown kind of memory {kind}"))),
        };
        let number = CONTEXTS.with(context, |it| {
            // SAFETY: NCCL keeps the memory until it deregisters it.
            Ok(unsafe { it.register(start, bytes as u64) })
        })?;
        let region = handle(number as usize);
        // SAFETY: NCCL passes a place for the result.
        unsafe { region_for_kernels.write(region) };
        Ok(region)
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(region, insert) }
}

extern "C" fn deregister(context: Handle, region: Handle) -> Status {
    entry(|| CONTEXTS.with(context, |it| it.deregister(region.addr() as u64)))
}

fn place(region: Handle, offset: u64) -> Place {
    let region = region.addr() as u64;
    Place { region, offset }
}

/// A request's handle is its ticket, followed by its rank.
fn post(context: Handle, rank: u32, source: Place, put: Header) -> Result<Handle> {
    let ticket = CONTEXTS.with(context, |it| it.put(rank as usize, source, put))?;
    Ok(handle(ticket as usize * MAX_RANKS + rank as usize))
}

unsafe extern "C" fn put(
    context: Handle,
    source_offset: u64,
    source: Handle,
    bytes: usize,
    target_offset: u64,
    target: Handle,
    rank: u32,
    request: *mut Handle,
) -> Status {
    let put = Header {
        target: place(target, target_offset),
        bytes: bytes as u64,
        signal: None,
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe {
        answer(request, || {
            post(context, rank, place(source, source_offset), put)
        })
    }
}

unsafe extern "C" fn put_signal(
    context: Handle,
    source_offset: u64,
    source: Handle,
    bytes: usize,
    target_offset: u64,
    target: Handle,
    rank: u32,
    signal_offset: u64,
    signals: Handle,
    value: u64,
    operation: u32,
    request: *mut Handle,
) -> Status {
    let start = || {
        let addend = match operation {
            SIGNAL_INCREMENT => 1,
            SIGNAL_ADD => value,
            _ => {
                return Err(Error::invalid(format!(
                    "unknown signal operation {operation}"
                )));
            }
        };
        let put = Header {
            target: place(target, target_offset),
            bytes: bytes as u64,
            signal: Some(Signal {
                place: place(signals, signal_offset),
                addend,
            }),
        };
        post(context, rank, place(source, source_offset), put)
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(request, start) }
}

unsafe extern "C" fn test(context: Handle, request: Handle, done: *mut c_int) -> Status {
    let (ticket, rank) = (request.addr() / MAX_RANKS, request.addr() % MAX_RANKS);
    polled_entry(|| {
        let sent = CONTEXTS.with(context, |it| it.outbox(rank)?.has_sent(ticket as u64));
        // A put that failed is done too: NCCL ignores the error, and a flush would spin for ever.
        // SAFETY: NCCL passes a place for the result.
        unsafe { done.write((!matches!(sent, Ok(false))).into()) };
        sent.map(drop)
    })
}

extern "C" fn progress(context: Handle) -> Status {
    polled_entry(|| CONTEXTS.with(context, Context::progress))
}

extern "C" fn close(context: Handle) -> Status {
    entry(|| CONTEXTS.remove(context))
}

extern "C" fn finalize(instance: Handle) -> Status {
    adapter::finalize(instance, &CONTEXTS)
}
