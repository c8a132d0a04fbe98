//! The parameter types of `nccl_rs.cuh`, as a launch writes them.

/// `detail::Reporter`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Reporter {
    pub status: u64,
    pub kernel: u64,
    pub failed: u64,
}

/// `detail::Extras`, which `ncclDevComm` follows in a `DevComm`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawExtras {
    pub reporter: Reporter,
    pub timeout_ns: u64,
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
    assert!(size_of::<super::status::Status>() == 96);
};
