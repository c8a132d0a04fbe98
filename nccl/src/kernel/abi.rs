//! The parameter types of `nccl_rs.cuh`, as a launch writes them.

use std::time::Duration;

use super::status;
use crate::DevComm;

/// A kernel's waits end this much before the host's, so that its more exact report comes first.
const HEAD_START: Duration = Duration::from_secs(1);

/// `detail::Reporter`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Reporter {
    pub status: u64,
    pub kernel: u64,
    pub failed: u64,
}

/// `detail::Patience`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Patience {
    pub(super) reporter: Reporter,
    timeout_ns: u64,
}

impl Patience {
    /// For the waits of the kernel called `name`, on `dev`.
    pub fn new(dev: &DevComm, name: &'static str) -> Self {
        let (timeout, block) = (dev.comm().timeout(), &dev.parts().status);
        Self {
            reporter: Reporter {
                status: block.device_address,
                kernel: status::kernel_number(name).into(),
                failed: block.failed_address,
            },
            timeout_ns: (timeout - HEAD_START.min(timeout / 4))
                .as_nanos()
                .try_into()
                .unwrap_or(u64::MAX),
        }
    }
}

/// `detail::Extras`, which `ncclDevComm` follows in a `DevComm`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawExtras {
    pub patience: Patience,
    pub signals: u32,
    pub counters: u32,
    pub rail_barriers: u32,
    pub world_barriers: u32,
    pub world_barrier_state: u32,
}

/// `Slice<T>`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawSlice {
    pub data: u64,
    pub size: u64,
    pub reporter: Reporter,
}

/// `Span<T>`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawSpan {
    pub local: RawSlice,
    pub window: u64,
    pub offset: u64,
    pub first: u64,
    pub stride_4g: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
}

// The headers assert the same sizes.
const _: () = {
    assert!(size_of::<RawExtras>() == 56);
    assert!(size_of::<RawSlice>() == 40);
    assert!(size_of::<RawSpan>() == 80);
    assert!(size_of::<status::Status>() == 96);
};
