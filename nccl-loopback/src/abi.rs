//! Version 11 of NCCL's network and GIN plugin interface, as NCCL 2.28.7 and 2.28.9 call it.
//!
//! All entry points share one contract: pointers to results are writable, an address is
//! [`ADDRESS_BYTES`] long, a message's buffer stays valid until its request completes or its
//! connection closes, and registered memory stays valid until it is deregistered.

use std::ffi::{c_char, c_int, c_ulong, c_void};

/// What every entry point returns.
#[doc(alias = "ncclResult_t")]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The call worked.
    Success = 0,
    /// A CUDA driver call failed.
    CudaError = 1,
    /// A system call failed.
    SystemError = 2,
    /// The plugin has a bug.
    InternalError = 3,
    /// An argument is out of range.
    InvalidArgument = 4,
    /// The ranks disagree, or the plugin does not offer what was asked.
    InvalidUsage = 5,
    /// The peer has gone.
    RemoteError = 6,
}

/// An object of the plugin, opaque to NCCL.
pub type Handle = *mut c_void;

/// NCCL's log: level, subsystem, file, line, and a `printf` format with its arguments.
#[doc(alias = "ncclDebugLogger_t")]
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The room that NCCL gives a listener's address.
#[doc(alias = "NCCL_NET_HANDLE_MAXSIZE")]
pub const ADDRESS_BYTES: usize = 128;
/// The most requests that NCCL keeps open on a connection.
#[doc(alias = "NCCL_NET_MAX_REQUESTS")]
pub const MAX_REQUESTS: usize = 32;
/// Memory that the CPU can address.
#[doc(alias = "NCCL_PTR_HOST")]
pub const HOST_MEMORY: c_int = 1;
/// Memory on the GPU.
#[doc(alias = "NCCL_PTR_CUDA")]
pub const DEVICE_MEMORY: c_int = 2;
/// Add one to a signal.
#[doc(alias = "NCCL_NET_SIGNAL_OP_INC")]
pub const SIGNAL_INCREMENT: u32 = 1;
/// Add the given value to a signal.
#[doc(alias = "NCCL_NET_SIGNAL_OP_ADD")]
pub const SIGNAL_ADD: u32 = 2;
/// An adapter that only the host drives.
#[doc(alias = "NCCL_NET_DEVICE_HOST")]
pub const OFFLOAD_NONE: c_int = 0;
/// An adapter that kernels reach through NCCL's GIN proxy thread.
#[doc(alias = "NCCL_NET_DEVICE_GIN_PROXY")]
pub const OFFLOAD_GIN_PROXY: c_int = 2;

/// What an adapter can do.
#[doc(alias = "ncclNetProperties_v11_t")]
#[repr(C)]
#[derive(Debug)]
pub struct Properties {
    /// The name for logs.
    pub name: *const c_char,
    /// The adapter's place in sysfs; null attaches it to the CPU.
    pub pci_path: *const c_char,
    /// Tells chips apart.
    pub guid: u64,
    /// A mask of [`HOST_MEMORY`] and [`DEVICE_MEMORY`].
    pub memory_kinds: c_int,
    /// Whether one registration serves all connections.
    pub registration_is_global: c_int,
    /// Whether every receive needs a flush.
    pub force_flush: c_int,
    /// Megabits a second.
    pub speed: c_int,
    /// The port on the chip.
    pub port: c_int,
    /// Microseconds; zero leaves NCCL's estimate.
    pub latency: f32,
    /// The most connections.
    pub max_connections: c_int,
    /// The most buffers in one receive. For GIN, the queue's depth in units of [`MAX_REQUESTS`].
    pub max_receives: c_int,
    /// [`OFFLOAD_NONE`] or [`OFFLOAD_GIN_PROXY`].
    pub offload: c_int,
    /// The version of the offload's device code.
    pub offload_version: c_int,
    /// How many entries of `fused` count.
    pub fused_count: c_int,
    /// The physical adapters behind this one.
    pub fused: [c_int; 4],
    /// The largest message.
    pub max_message_bytes: usize,
    /// The largest collective that the network itself performs.
    pub max_collective_bytes: usize,
    /// The most requests that can be posted as one.
    pub max_multi_request: c_int,
}

/// An entry that NCCL checks for null, or never calls on this kind of adapter.
pub type Absent = Option<unsafe extern "C" fn()>;
/// Releases the object behind a handle.
pub type Close = extern "C" fn(Handle) -> Status;
/// Counts the adapters.
pub type Devices = unsafe extern "C" fn(count: *mut c_int) -> Status;
/// Describes an adapter.
pub type GetProperties = unsafe extern "C" fn(device: c_int, out: *mut Properties) -> Status;
/// Opens a listener and writes its address.
pub type Listen = unsafe extern "C" fn(
    instance: Handle,
    device: c_int,
    address: *mut c_void,
    listener: *mut Handle,
) -> Status;

/// The network's entry points.
#[doc(alias = "ncclNet_v11_t")]
#[repr(C)]
pub struct Net {
    /// The network's name.
    pub name: *const c_char,
    /// Starts an instance for one communicator.
    pub init: unsafe extern "C" fn(
        instance: *mut Handle,
        comm_id: u64,
        config: *mut c_void,
        logger: Option<Logger>,
        profiler: *mut c_void,
    ) -> Status,
    /// See [`Devices`].
    pub devices: Devices,
    /// See [`GetProperties`].
    pub get_properties: GetProperties,
    /// See [`Listen`].
    pub listen: Listen,
    /// Opens the sending end, or writes null to be called again.
    pub connect: unsafe extern "C" fn(
        instance: Handle,
        device: c_int,
        address: *const c_void,
        sender: *mut Handle,
        offload: *mut Handle,
    ) -> Status,
    /// Opens the receiving end, or writes null to be called again.
    pub accept: unsafe extern "C" fn(
        listener: Handle,
        receiver: *mut Handle,
        offload: *mut Handle,
    ) -> Status,
    /// Registers a buffer.
    pub register: unsafe extern "C" fn(
        connection: Handle,
        data: *mut c_void,
        bytes: usize,
        kind: c_int,
        region: *mut Handle,
    ) -> Status,
    /// Registers a DMA-BUF.
    pub register_dma_buf: Absent,
    /// Undoes `register`.
    pub deregister: extern "C" fn(connection: Handle, region: Handle) -> Status,
    /// Posts a send, or writes a null request to be called again.
    pub send: unsafe extern "C" fn(
        sender: Handle,
        data: *const c_void,
        bytes: usize,
        tag: c_int,
        region: Handle,
        profiler: Handle,
        request: *mut Handle,
    ) -> Status,
    /// Posts a receive, or writes a null request to be called again.
    pub receive: unsafe extern "C" fn(
        receiver: Handle,
        buffers: c_int,
        data: *const *mut c_void,
        bytes: *const usize,
        tags: *const c_int,
        regions: *const Handle,
        profilers: *const Handle,
        request: *mut Handle,
    ) -> Status,
    /// Makes data received into device memory visible.
    pub flush: Absent,
    /// Advances a request. One that is done is spent; `bytes` may be null.
    pub test: unsafe extern "C" fn(request: Handle, done: *mut c_int, bytes: *mut c_int) -> Status,
    /// Closes a sending end.
    pub close_send: Close,
    /// Closes a receiving end.
    pub close_receive: Close,
    /// Closes a listener.
    pub close_listen: Close,
    /// Hands a registration to device code.
    pub get_device_region: Absent,
    /// Reports that device code has consumed a receive.
    pub receive_consumed: Absent,
    /// Fuses adapters.
    pub make_virtual_device: Absent,
    /// Ends an instance.
    pub finalize: Close,
    /// Passes hints about the coming traffic.
    pub set_attributes: Absent,
}

/// GIN's entry points.
#[doc(alias = "ncclGin_v11_t")]
#[repr(C)]
pub struct Gin {
    /// The network's name.
    pub name: *const c_char,
    /// Starts an instance for one communicator.
    pub init:
        unsafe extern "C" fn(instance: *mut Handle, comm_id: u64, logger: Option<Logger>) -> Status,
    /// See [`Devices`].
    pub devices: Devices,
    /// See [`GetProperties`].
    pub get_properties: GetProperties,
    /// See [`Listen`].
    pub listen: Listen,
    /// Opens a context that reaches every rank, given each rank's address.
    pub connect: unsafe extern "C" fn(
        instance: Handle,
        addresses: *const *const c_void,
        ranks: c_int,
        rank: c_int,
        listener: Handle,
        context: *mut Handle,
    ) -> Status,
    /// Makes the device state of an adapter that kernels drive directly.
    pub create_device_context: Absent,
    /// Registers memory, in the same order on every rank.
    pub register: unsafe extern "C" fn(
        context: Handle,
        data: *mut c_void,
        bytes: usize,
        kind: c_int,
        flags: u64,
        region: *mut Handle,
        region_for_kernels: *mut Handle,
    ) -> Status,
    /// Registers a DMA-BUF.
    pub register_dma_buf: Absent,
    /// Undoes `register` on this rank.
    pub deregister: extern "C" fn(context: Handle, region: Handle) -> Status,
    /// Undoes `create_device_context`.
    pub destroy_device_context: Absent,
    /// Closes a context.
    pub close: Close,
    /// Closes a listener.
    pub close_listen: Close,
    /// Posts a put.
    pub put: unsafe extern "C" fn(
        context: Handle,
        source_offset: u64,
        source: Handle,
        bytes: usize,
        target_offset: u64,
        target: Handle,
        rank: u32,
        request: *mut Handle,
    ) -> Status,
    /// Posts a put followed by a signal. The regions of an empty put may be null.
    pub put_signal: unsafe extern "C" fn(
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
    ) -> Status,
    /// Says whether a put's source may be reused. NCCL ignores the status.
    pub test: unsafe extern "C" fn(context: Handle, request: Handle, done: *mut c_int) -> Status,
    /// Moves data. NCCL calls it once a rank in each sweep, and ignores the status.
    pub progress: extern "C" fn(context: Handle) -> Status,
    /// Reports errors of an adapter that kernels drive directly.
    pub query_last_error: Absent,
    /// Ends an instance.
    pub finalize: Close,
}

// SAFETY: a table never changes, and its name is a static string.
unsafe impl Sync for Net {}
// SAFETY: as above.
unsafe impl Sync for Gin {}

const _: () = {
    assert!(size_of::<Properties>() == 112);
    assert!(size_of::<Net>() == 22 * 8);
    assert!(size_of::<Gin>() == 19 * 8);
};
