//! The virtual memory calls that give an allocation a second address.
//!
//! Only NCCL's allocator makes virtual memory here. A handle is its address, and holds nothing.

use super::{Error, Status};
use crate::ffi::{In, Out};
use crate::memory::{self, Origin};

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<u64>, address: u64) -> Status {
    let allocation =
        memory::find(address).filter(|allocation| allocation.origin == Origin::NcclAllocator);
    handle.set(allocation.ok_or(Error::INVALID_VALUE)?.base);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(_handle: u64) -> Status {
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    out: Out<u64>,
    len: usize,
    _alignment: usize,
    _hint: u64,
    _flags: u64,
) -> Status {
    out.set(memory::device_addresses(len));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(_address: u64, _len: usize) -> Status {
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(
    address: u64,
    len: usize,
    offset: usize,
    handle: u64,
    _flags: u64,
) -> Status {
    let whole = memory::find(handle).filter(|found| (offset, len) == (0, found.reserved));
    memory::map_again(address, whole.ok_or(Error::INVALID_VALUE)?);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(
    address: u64,
    _len: usize,
    access: In<[i32; 3]>,
    _count: usize,
) -> Status {
    let device = memory::find(address).ok_or(Error::INVALID_VALUE)?.device;
    let read_and_write = Some([1, device as i32, 3]);
    (access.get() == read_and_write)
        .then_some(())
        .ok_or(Error::NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, _len: usize) -> Status {
    memory::free(Origin::Mapping, address);
    Ok(())
}
