//! Enough of cuBLAS and cuRAND for candle to link, and to open a device on the simulator.
//!
//! Handles can be made and freed. Whatever would compute something returns an error.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

const SUCCESS: c_int = 0;
const CUBLAS_STATUS_NOT_SUPPORTED: c_int = 15;
const CUDA_ERROR_NOT_SUPPORTED: c_int = 801;

/// Exports functions that only return `$status`. C's calling convention lets them leave their
/// arguments out.
macro_rules! returning {
    ($status:expr => $($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            $status
        }
    )*};
}

returning!(SUCCESS => cublasSetStream_v2, cublasDestroy_v2);
returning!(SUCCESS => curandSetStream, curandSetPseudoRandomGeneratorSeed, curandDestroyGenerator);
returning!(CUBLAS_STATUS_NOT_SUPPORTED => cublasDgemmStridedBatched, cublasGemmStridedBatchedEx);
// Linking needs it, and the simulator leaves it out.
returning!(CUDA_ERROR_NOT_SUPPORTED => cuLaunchKernelEx);

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: &mut MaybeUninit<*mut c_void>) -> c_int {
    handle.write(std::ptr::dangling_mut());
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(handle: &mut MaybeUninit<*mut c_void>, _kind: c_int) -> c_int {
    cublasCreate_v2(handle)
}
