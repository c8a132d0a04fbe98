//! Allocating, freeing and asking about memory.

use super::context::Context;
use super::queue::Stream;
use super::{Error, Status};
use crate::ffi::Out;
use crate::memory::{self, Origin};

fn allocate(out: Out<u64>, origin: Origin, context: &Context, len: usize) -> Status {
    out.set(memory::allocate(origin, context.device, len).ok_or(Error::OUT_OF_MEMORY)?);
    Ok(())
}

/// The driver's plain frees wait for the whole context, so a stuck kernel blocks them.
fn synchronize_and_free(call: &str, origin: Origin, base: u64) -> Status {
    if base != 0 {
        Context::current(call).synchronize();
        memory::free(origin, base);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, len: usize) -> Status {
    if len == 0 {
        return Err(Error::INVALID_VALUE);
    }
    allocate(out, Origin::Driver, Context::current("cuMemAlloc"), len)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(base: u64) -> Status {
    synchronize_and_free("cuMemFree", Origin::Driver, base)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<u64>, len: usize, stream: usize) -> Status {
    let stream = Stream::resolve("cuMemAllocAsync", stream);
    stream.refuse_capture()?;
    allocate(out, Origin::Driver, stream.context, len)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(base: u64, stream: usize) -> Status {
    Stream::resolve("cuMemFreeAsync", stream)
        .enqueue(move || memory::free(Origin::Driver, base))
        .map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<u64>, len: usize, _flags: u32) -> Status {
    allocate(out, Origin::Pinned, Context::current("cuMemHostAlloc"), len)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(out: Out<u64>, len: usize) -> Status {
    cuMemHostAlloc(out, len, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(base: u64) -> Status {
    synchronize_and_free("cuMemFreeHost", Origin::Pinned, base)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(out: Out<u64>, host: u64, _flags: u32) -> Status {
    Context::current("cuMemHostGetDevicePointer");
    memory::find(host)
        .filter(|found| found.origin == Origin::Pinned)
        .ok_or(Error::INVALID_VALUE)?;
    out.set(host);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    free.set(*memory::CAPACITY - memory::used(Context::current("cuMemGetInfo").device));
    total.set(*memory::CAPACITY);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<u64>, len: Out<usize>, address: u64) -> Status {
    Context::current("cuMemGetAddressRange");
    let allocation = memory::find(address).ok_or(Error::NOT_FOUND)?;
    base.set_unless_null(allocation.base);
    len.set_unless_null(allocation.reserved);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: Out<u8>, attribute: u32, address: u64) -> Status {
    let allocation = memory::find(address).ok_or(Error::INVALID_VALUE)?;
    let pinned = allocation.origin == Origin::Pinned;
    let (narrow, wide) = (out.at::<u32>(0), out.at::<u64>(0));
    match attribute {
        1 => wide.set(Context::of_runtime(allocation.device).handle as u64), // context
        2 => narrow.set(if pinned { 1 } else { 2 }),                         // memory type
        3 => wide.set(address),                                              // device pointer
        4 if pinned => wide.set(address),                                    // host pointer
        4 => return Err(Error::INVALID_VALUE),
        7 | 11 => wide.set(allocation.base), // buffer id, start of the range
        8 => narrow.set(0),                  // is managed
        9 => narrow.set(allocation.device as u32), // device ordinal
        12 => wide.set(allocation.reserved as u64), // size of the range
        _ => return Err(Error::NOT_SUPPORTED),
    }
    Ok(())
}
