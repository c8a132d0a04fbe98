//! The network that carries collectives and send/recv, between buffers in host memory.
//!
//! NCCL's proxy service thread opens and closes connections; its progress thread posts and tests.

mod connection;

use std::ffi::{c_int, c_void};
use std::ptr;

use self::connection::{Connection, Direction};
use crate::abi::{HOST_MEMORY, Handle, Logger, MAX_REQUESTS, Net, Properties, Status};
use crate::adapter::{self, LISTENERS, answer};
use crate::error::{Error, Result, entry};
use crate::registry::{Registry, handle};
use crate::socket::{Address, Socket};

/// The table that NCCL looks up as `ncclNetPlugin_v11`.
#[unsafe(export_name = "ncclNetPlugin_v11")]
pub static NET_PLUGIN: Net = Net {
    name: adapter::NAME.as_ptr(),
    init,
    devices: adapter::devices,
    get_properties,
    listen: adapter::listen,
    connect,
    accept,
    register,
    register_dma_buf: None,
    deregister,
    send,
    receive,
    flush: None,
    test,
    close_send: close,
    close_receive: close,
    close_listen: adapter::close_listen,
    get_device_region: None,
    receive_consumed: None,
    make_virtual_device: None,
    finalize,
    set_attributes: None,
};

static CONNECTIONS: Registry<Connection> = Registry::new();

unsafe extern "C" fn init(
    instance: *mut Handle,
    comm_id: u64,
    _config: *mut c_void,
    logger: Option<Logger>,
    _profiler: *mut c_void,
) -> Status {
    // SAFETY: NCCL passes a place for the result.
    unsafe { adapter::init(instance, comm_id, logger) }
}

unsafe extern "C" fn get_properties(_device: c_int, out: *mut Properties) -> Status {
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(out, || Ok(adapter::PROPERTIES)) }
}

fn adopt(instance: Handle, socket: Option<Socket>, direction: Direction) -> Handle {
    socket.map_or(ptr::null_mut(), |socket| {
        CONNECTIONS.insert(instance, Connection::new(socket, direction))
    })
}

unsafe extern "C" fn connect(
    instance: Handle,
    _device: c_int,
    address: *const c_void,
    sender: *mut Handle,
    _offload: *mut Handle,
) -> Status {
    // SAFETY: NCCL passes a whole address.
    let address = unsafe { &*address.cast::<Address>() };
    let open = || Ok(adopt(instance, Socket::connect(address)?, Direction::Send));
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(sender, open) }
}

unsafe extern "C" fn accept(listener: Handle, receiver: *mut Handle, _: *mut Handle) -> Status {
    let open = || {
        let instance = LISTENERS.instance_of(listener)?;
        let socket = LISTENERS.with(listener, |listener| listener.accept())?;
        Ok(adopt(instance, socket, Direction::Receive))
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(receiver, open) }
}

unsafe extern "C" fn register(
    _connection: Handle,
    _data: *mut c_void,
    _bytes: usize,
    kind: c_int,
    region: *mut Handle,
) -> Status {
    let check = || match kind {
        HOST_MEMORY => Ok(ptr::null_mut()),
        _ => Err(Error::invalid("messages must be in host memory")),
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(region, check) }
}

extern "C" fn deregister(_connection: Handle, _region: Handle) -> Status {
    Status::Success
}

/// A request's handle is its connection's, followed by its slot.
///
/// # Safety
/// As for [`Connection::post`].
unsafe fn post(key: Handle, direction: Direction, data: *mut u8, bytes: usize) -> Result<Handle> {
    // SAFETY: the caller's promise.
    let slot = CONNECTIONS.with(key, |it| unsafe { it.post(direction, data, bytes) })?;
    Ok(handle(
        slot.map_or(0, |slot| key.addr() * MAX_REQUESTS + slot),
    ))
}

unsafe extern "C" fn send(
    sender: Handle,
    data: *const c_void,
    bytes: usize,
    _tag: c_int,
    _region: Handle,
    _profiler: Handle,
    request: *mut Handle,
) -> Status {
    let data = data.cast_mut().cast();
    // SAFETY: NCCL keeps the buffer until the request ends, and passes a place for the result.
    unsafe { answer(request, || post(sender, Direction::Send, data, bytes)) }
}

unsafe extern "C" fn receive(
    receiver: Handle,
    buffers: c_int,
    data: *const *mut c_void,
    bytes: *const usize,
    _tags: *const c_int,
    _regions: *const Handle,
    _profilers: *const Handle,
    request: *mut Handle,
) -> Status {
    let start = || {
        if buffers != 1 {
            let message = format!("a receive takes one buffer, not {buffers}");
            return Err(Error::invalid(message));
        }
        // SAFETY: both arrays hold one entry, and NCCL keeps the buffer until the request ends.
        unsafe { post(receiver, Direction::Receive, data.read().cast(), *bytes) }
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(request, start) }
}

unsafe extern "C" fn test(request: Handle, done: *mut c_int, bytes: *mut c_int) -> Status {
    let (key, slot) = (request.addr() / MAX_REQUESTS, request.addr() % MAX_REQUESTS);
    let poll = || {
        let moved = CONNECTIONS.with(handle(key), |connection| connection.test(slot))?;
        // SAFETY: NCCL passes null or a place for the size.
        if let (Some(moved), Some(bytes)) = (moved, unsafe { bytes.as_mut() }) {
            *bytes = moved as c_int;
        }
        Ok(moved.is_some().into())
    };
    // SAFETY: NCCL passes a place for the result.
    unsafe { answer(done, poll) }
}

extern "C" fn close(connection: Handle) -> Status {
    entry(|| CONNECTIONS.remove(connection))
}

extern "C" fn finalize(instance: Handle) -> Status {
    adapter::finalize(instance, &CONNECTIONS)
}
