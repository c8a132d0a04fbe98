//! Making a used devcomm of NCCL 2.28 as good as new.
//!
//! That release's `ncclDevCommDestroy` drops the wrong entry from the comm's table of windows, and
//! hands the signals on without zeroing them. So a devcomm is destroyed only with its comm. Until
//! then a retired one serves the next equal order.

use cudarc::driver::{CudaStream, result};
use nccl_sys::device::v2_28::ncclDevComm;
use nccl_sys::ncclNetDeviceType;

use crate::{Error, Result, cuda};

const CELL_BYTES: u64 = size_of::<u64>() as u64;

/// Where a GIN context's struct keeps the addresses of its counters and its signals.
fn table_offsets(backend: u8) -> Result<[u64; 2]> {
    match ncclNetDeviceType(backend.into()) {
        // `ncclGinProxyGpuCtx_t`: `counters` and `signals`.
        ncclNetDeviceType::NCCL_NET_DEVICE_GIN_PROXY => Ok([32, 40]),
        // `ncclGinGdakiGPUContext`: `counters_table.buffer` and `signals_table.buffer`.
        ncclNetDeviceType::NCCL_NET_DEVICE_GIN_GDAKI => Ok([16, 40]),
        _ => Err(Error::unsupported(
            "dev_comm",
            format!("GIN backend {backend} is unknown"),
        )),
    }
}

/// Queues the zeroing of the devcomm's resource buffers, signals and counters.
///
/// # Safety
///
/// The devcomm exists, no rank uses it, and nothing that can get stuck is queued on `stream`.
pub(super) unsafe fn zero(raw: &ncclDevComm, stream: &CudaStream) -> Result<()> {
    cuda::bind(stream.context())?;
    let clear = |address: u64, bytes: u64| match bytes {
        0 => Ok(()),
        // SAFETY: each range below is one that NCCL allocated for this devcomm.
        _ => unsafe { result::memset_d8_async(address, 0, bytes as usize, stream.cu_stream()) },
    };
    let contexts = usize::from(raw.ginContextCount);
    let window = &raw.resourceWindow_inlined;
    let start =
        window.lsaFlatBase as u64 + ((window.lsaRank as u64 * u64::from(window.stride4G)) << 32);
    // The signals' shadows are the last thing in the window.
    let end =
        raw.ginSignalShadows as u64 + contexts as u64 * raw.ginSignalCount as u64 * CELL_BYTES;
    clear(start, end - start)?;

    let cells = [
        (raw.ginCounterBase, raw.ginCounterCount),
        (raw.ginSignalBase, raw.ginSignalCount),
    ];
    for (&backend, &context) in raw.ginTypes.iter().zip(&raw.ginHandles).take(contexts) {
        for (offset, (first, count)) in table_offsets(backend)?.into_iter().zip(cells) {
            let mut table = [0_u64];
            // SAFETY: the context's struct has a pointer there, and a copy to pageable memory has
            // finished when it returns.
            unsafe {
                result::memcpy_dtoh_async(&mut table, context as u64 + offset, stream.cu_stream())
            }?;
            clear(
                table[0] + u64::from(first) * CELL_BYTES,
                count as u64 * CELL_BYTES,
            )?;
        }
    }
    Ok(())
}
