// Helpers for kernels that `nccl-device` builds and the `nccl` crate launches.
//
// A call that can fail returns false, on every thread of its group, and the first failure reaches
// the host as a Rust error. All of NCCL's own device API is included too.
#pragma once

#include <nccl_device.h>

#include "nccl_rs/barrier.cuh"
#include "nccl_rs/comm.cuh"
#include "nccl_rs/gin.cuh"
#include "nccl_rs/group.cuh"
#include "nccl_rs/low_latency.cuh"
#include "nccl_rs/span.cuh"
#include "nccl_rs/timer.cuh"

// Compiles one instance of a kernel template, which then gets a launcher.
#define NCCL_RS_INSTANTIATE(...) template __global__ decltype(__VA_ARGS__) __VA_ARGS__
