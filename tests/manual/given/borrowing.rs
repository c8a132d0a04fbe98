use nccl::cudarc::driver::{CudaContext, sys::CUstream};
let (raw_comm, raw_stream, device): (nccl::sys::ncclComm_t, CUstream, usize) = given();
let mut tensor: Buffer<f32> = given();
