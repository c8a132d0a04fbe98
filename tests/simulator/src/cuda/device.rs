//! Devices and their attributes.

use super::{Error, Status};
use crate::ffi::Out;
use crate::{env, memory};
use std::sync::OnceLock;

pub const MULTIPROCESSORS: i32 = 132;
pub const THREADS_PER_MULTIPROCESSOR: i32 = 2048;
pub const SHARED_BYTES_PER_MULTIPROCESSOR: i32 = 228 << 10;

/// The machine's number for each visible device; set by `cuInit`.
static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();

fn uuid(physical: usize) -> [u8; 16] {
    let mut uuid = *b"....simulatedgpu";
    uuid[..4].copy_from_slice(&(physical as u32 + 1).to_le_bytes());
    for (at, byte) in env::host_name().bytes().enumerate() {
        uuid[4 + at % 12] ^= byte;
    }
    uuid
}

/// Reads `CUDA_VISIBLE_DEVICES`, which ends at its first entry that names no device.
fn visible() -> Vec<usize> {
    let installed = 0..env::setting("NCCL_SIM_DEVICES", 8);
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        return installed.collect();
    };
    let named = |entry: &str| {
        installed
            .clone()
            .find(|&physical| match entry.strip_prefix("GPU-") {
                Some(prefix) => format!("{:032x}", u128::from_be_bytes(uuid(physical)))
                    .starts_with(&prefix.replace('-', "")),
                None => entry.parse() == Ok(physical),
            })
    };
    list.split(',').map(str::trim).map_while(named).collect()
}

/// The machine's number for a device ordinal.
pub fn physical(ordinal: i32) -> Result<usize, Error> {
    let visible = VISIBLE.get().ok_or(Error::NOT_INITIALIZED)?;
    visible
        .get(ordinal as usize)
        .copied()
        .ok_or(Error::INVALID_DEVICE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> Status {
    if VISIBLE.get_or_init(visible).is_empty() {
        Err(Error::NO_DEVICE)
    } else {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    version.set(13000);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    count.set(VISIBLE.get().ok_or(Error::NOT_INITIALIZED)?.len() as i32);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    physical(ordinal).map(|_| device.set(ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<u8>, room: i32, device: i32) -> Status {
    physical(device).map(|_| name.set_text("Simulated GPU", room as usize))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(id: Out<u8>, room: i32, device: i32) -> Status {
    physical(device)
        .map(|physical| id.set_text(&format!("0000:{:02X}:00.0", physical + 1), room as usize))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) -> Status {
    physical(device).map(|physical| out.set(uuid(physical)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) -> Status {
    cuDeviceGetUuid_v2(out, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Status {
    physical(device).map(|_| bytes.set(*memory::CAPACITY))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Status {
    can.set((physical(device)? != physical(peer)?).into());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Status {
    let physical = physical(device)?;
    value.set(match attribute {
        1..=3 => 1024,    // threads in a block, and along its x and y
        4 => 64,          // along its z
        5 => i32::MAX,    // blocks along a grid's x
        6 | 7 => 65535,   // along its y and z
        8 => 48 << 10,    // shared memory of a block
        9 => 64 << 10,    // constant memory
        10 => 32,         // warp size
        12 | 82 => 65536, // registers of a block, of a multiprocessor
        13 => 1_980_000,  // clock, kHz
        16 => MULTIPROCESSORS,
        33 => physical as i32 + 1, // PCI bus
        39 => THREADS_PER_MULTIPROCESSOR,
        75 => 9, // compute capability, major
        81 => SHARED_BYTES_PER_MULTIPROCESSOR,
        97 => 227 << 10, // shared memory of a block that opts in
        106 => 32,       // blocks on a multiprocessor
        // Mapped host memory, concurrent kernels, unified addresses, stream priorities, host
        // pointers on the device, cooperative launch, virtual memory, memory pools, clusters.
        19 | 31 | 41 | 78 | 91 | 95 | 102 | 115 | 120 => 1,
        _ => 0,
    });
    Ok(())
}
