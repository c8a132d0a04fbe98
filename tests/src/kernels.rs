//! The launchers of `tests/kernels`.

nccl::include_kernels!(
    /// Kernels that use none of our helpers.
    pub unsafe mod bare
);
nccl::include_kernels!(
    /// A kernel for NCCL 2.28 alone.
    pub unsafe mod for_2_28
);
nccl::include_kernels!(
    /// A kernel for NCCL 2.32 alone.
    pub unsafe mod for_2_32
);
nccl::include_kernels!(
    /// Puts, signals and counters.
    pub unsafe mod gin
);
nccl::include_kernels!(
    /// Loads and stores between ranks.
    pub unsafe mod lsa
);
nccl::include_kernels!(
    /// Never launched: compiling it checks its structs' layouts against nvcc's.
    unsafe mod signatures
);
