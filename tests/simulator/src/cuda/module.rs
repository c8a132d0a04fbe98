//! Modules and kernels. Any image loads and has every name, but no kernel can run.

use super::context::Context;
use super::device::{MULTIPROCESSORS, SHARED_BYTES_PER_MULTIPROCESSOR, THREADS_PER_MULTIPROCESSOR};
use super::queue::Stream;
use super::{Error, Status};
use crate::ffi::{In, Out};
use crate::handles::{self, Handles};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

static MODULES: Handles<Module> = Handles::new("module");
static FUNCTIONS: Mutex<BTreeMap<usize, Function>> = Mutex::new(BTreeMap::new());

struct Module {
    context: &'static Context,
}

struct Function {
    module: usize,
    name: String,
    attributes: BTreeMap<u32, i32>,
}

fn with_function<T>(handle: usize, work: impl FnOnce(&mut Function) -> T) -> T {
    match FUNCTIONS.lock().get_mut(&handle) {
        Some(function) => work(function),
        None => misuse!("use of kernel {handle:#x}, whose module was unloaded or never loaded"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: Out<usize>, image: In<u8>) -> Status {
    image.get().ok_or(Error::INVALID_VALUE)?;
    out.set(MODULES.add(Arc::new(Module {
        context: Context::current("cuModuleLoadData"),
    })));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoad(out: Out<usize>, path: In<c_char>) -> Status {
    std::fs::File::open(path.text().ok_or(Error::INVALID_VALUE)?)
        .map_err(|_| Error::FILE_NOT_FOUND)?;
    out.set(MODULES.add(Arc::new(Module {
        context: Context::current("cuModuleLoad"),
    })));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: usize) -> Status {
    MODULES.remove(module);
    FUNCTIONS
        .lock()
        .retain(|_, function| function.module != module);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(out: Out<usize>, module: usize, name: In<c_char>) -> Status {
    MODULES.get(module);
    let name = name.text().ok_or(Error::INVALID_VALUE)?;
    // Threads in a block, registers, PTX and binary versions, dynamic shared memory.
    let attributes = [(0, 1024), (4, 32), (5, 90), (6, 90), (8, 48 << 10)].into();
    let handle = handles::fresh();
    FUNCTIONS.lock().insert(
        handle,
        Function {
            module,
            name,
            attributes,
        },
    );
    out.set(handle);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetGlobal_v2(
    _address: Out<u64>,
    _len: Out<usize>,
    module: usize,
    _name: In<c_char>,
) -> Status {
    MODULES.get(module);
    Err(Error::NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(out: Out<i32>, attribute: u32, function: usize) -> Status {
    out.set(with_function(function, |function| {
        function.attributes.get(&attribute).copied().unwrap_or(0)
    }));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: usize, attribute: u32, value: i32) -> Status {
    const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
    if attribute == MAX_DYNAMIC_SHARED_BYTES && value >= SHARED_BYTES_PER_MULTIPROCESSOR {
        return Err(Error::INVALID_VALUE);
    }
    with_function(function, |function| {
        function.attributes.insert(attribute, value)
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<i32>,
    function: usize,
    threads: i32,
    shared_bytes: usize,
) -> Status {
    with_function(function, |_| ());
    if threads <= 0 {
        return Err(Error::INVALID_VALUE);
    }
    let by_threads = if threads > 1024 {
        0
    } else {
        THREADS_PER_MULTIPROCESSOR as usize / (threads as usize).next_multiple_of(32)
    };
    let by_memory = SHARED_BYTES_PER_MULTIPROCESSOR as usize / shared_bytes.saturating_add(1024);
    blocks.set(by_threads.min(by_memory).min(32) as i32);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<i32>,
    function: usize,
    threads: i32,
    shared_bytes: usize,
    _flags: u32,
) -> Status {
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes)
}

/// Suggests the largest block allowed, and does not consult the callback.
#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    grid: Out<i32>,
    block: Out<i32>,
    function: usize,
    _callback: usize,
    shared_bytes: usize,
    limit: i32,
    _flags: u32,
) -> Status {
    let threads = if limit > 0 { limit.min(1024) } else { 1024 };
    cuOccupancyMaxActiveBlocksPerMultiprocessor(grid, function, threads, shared_bytes)?;
    grid.set(grid.as_input().to_vec(1)[0] * MULTIPROCESSORS);
    block.set(threads);
    Ok(())
}

/// Stands in for every kernel: it is called at the launch, with the array of parameters.
type LaunchHook = extern "C" fn(parameters: usize);

static LAUNCH_HOOK: Mutex<Option<LaunchHook>> = Mutex::new(None);

#[unsafe(no_mangle)]
extern "C" fn ncclSimOnLaunch(hook: Option<LaunchHook>) {
    *LAUNCH_HOOK.lock() = hook;
}

fn launch(function: usize, stream: usize, parameters: usize) -> Status {
    let stream = Stream::resolve("cuLaunchKernel", stream);
    with_function(function, |function| {
        require!(
            MODULES.get(function.module).context.handle == stream.context.handle,
            "wrong device or context: kernel {} is launched on another context's stream",
            function.name
        );
    });
    let hook = LAUNCH_HOOK.lock().ok_or(Error::NOT_SUPPORTED)?;
    hook(parameters);
    stream.enqueue_capturable(|| ())
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    function: usize,
    _grid_x: u32,
    _grid_y: u32,
    _grid_z: u32,
    _block_x: u32,
    _block_y: u32,
    _block_z: u32,
    _shared_bytes: u32,
    stream: usize,
    parameters: usize,
    _extra: usize,
) -> Status {
    launch(function, stream, parameters)
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchCooperativeKernel(
    function: usize,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    stream: usize,
    parameters: usize,
) -> Status {
    launch(function, stream, parameters)
}
