//! Putting the GPU into the states that tests need.

use std::ffi::{CStr, c_char, c_void};
use std::time::{Duration, Instant};

use nccl::cudarc::driver::{CudaContext, CudaStream, result, sys};
use nccl::{Comm, Config};

/// The `ranks` ranks of a comm within this process, which take its GPUs in turn.
pub fn in_process(ranks: usize, config: &Config) -> nccl::Result<Vec<Comm>> {
    let gpus = nccl::device_count()?;
    let contexts: Result<Vec<_>, _> = (0..ranks)
        .map(|rank| CudaContext::new(rank % gpus))
        .collect();
    Comm::from_contexts(&contexts?, config)
}

/// Keeps `stream` busy for a while, so that work that is wrongly ordered overtakes what comes next.
pub fn stall(stream: &CudaStream, milliseconds: usize) {
    unsafe extern "C" fn sleep(milliseconds: *mut c_void) {
        std::thread::sleep(Duration::from_millis(milliseconds as u64));
    }
    stream.context().bind_to_thread().unwrap();
    // SAFETY: the argument is a number, not a pointer, and the function calls nothing of CUDA's.
    unsafe { result::stream::launch_host_function(stream.cu_stream(), sleep, milliseconds as _) }
        .unwrap();
}

/// Runs `during` while `stream` is being captured into a graph, which is then thrown away.
pub fn capturing<T>(stream: &CudaStream, during: impl FnOnce() -> T) -> T {
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
        .unwrap();
    let value = during();
    // SAFETY: the stream is alive and capturing, and nothing else has the graph.
    unsafe {
        result::stream::end_capture(stream.cu_stream())
            .and_then(|graph| result::graph::destroy(graph))
    }
    .unwrap();
    value
}

/// The bytes of GPU memory that are in use, by any process.
pub fn used_memory(context: &CudaContext) -> usize {
    let (free, total) = context.mem_get_info().unwrap();
    total - free
}

/// How many objects of `kind` the simulator holds for this process; `None` on the real library.
pub fn simulated_objects(kind: &CStr) -> Option<usize> {
    type Count = unsafe extern "C" fn(*const c_char) -> usize;
    // SAFETY: the library is loaded already, and the simulator's function has this signature.
    unsafe {
        let library = libloading::Library::new(nccl::sys::load().unwrap().path()).unwrap();
        library
            .get::<Count>(b"ncclSimLiveObjects")
            .ok()
            .map(|count| count(kind.as_ptr()))
    }
}

/// Whether this process has loaded the simulator.
pub fn is_simulated() -> bool {
    simulated_objects(c"comm").is_some()
}

/// Waits for something that a background thread brings about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never came true that {what}"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}
