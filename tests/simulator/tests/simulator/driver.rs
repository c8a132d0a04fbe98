//! The CUDA driver, through cudarc.

use crate::harness::*;
use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, LaunchConfig};
use cudarc::nvrtc::Ptx;

#[test]
fn devices_follow_the_environment() {
    passes(
        &[
            ("NCCL_SIM_DEVICES", "4"),
            ("CUDA_VISIBLE_DEVICES", "3, 1,4,0"),
        ],
        || {
            assert_eq!(CudaContext::device_count().unwrap(), 2);
            let [first, second] = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap());
            assert_ne!(first.uuid().unwrap().bytes, second.uuid().unwrap().bytes);
            assert_eq!(first.compute_capability().unwrap(), (9, 0));
            assert_eq!(
                CudaContext::new(2).unwrap_err().0,
                CUresult::CUDA_ERROR_INVALID_DEVICE
            );
        },
    );
}

#[test]
fn memory_starts_as_junk_and_is_accounted_for() {
    passes(&[], || {
        let stream = stream_on(0);
        let free = || stream.context().mem_get_info().unwrap().0;
        let before = free();
        // SAFETY: any bits are an `i32`.
        let buffer = unsafe { stream.alloc::<i32>(2) }.unwrap();
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [JUNK; 2]);
        assert_eq!((before - free(), live(c"allocation")), (8, 1));
        assert_eq!(
            stream.alloc_zeros::<u8>(1 << 50).unwrap_err().0,
            CUresult::CUDA_ERROR_OUT_OF_MEMORY
        );
        drop(buffer);
        stream.synchronize().unwrap();
        assert_eq!(
            (free(), live(c"allocation"), live(c"event")),
            (before, 0, 0)
        );
    });
}

#[test]
fn streams_run_behind_the_host_and_in_order() {
    passes(&[], || {
        let (held, other) = (stream_on(0), stream_on(0));
        // SAFETY: both are written before they are read.
        let [mut gate, mut result] =
            [(); 2].map(|()| unsafe { held.context().alloc_pinned::<u32>(1) }.unwrap());
        gate.as_mut_slice().unwrap()[0] = 0;
        let gate = gate.as_mut_ptr().unwrap();
        // SAFETY: the gate outlives the wait.
        unsafe { sys::cuStreamWaitValue32_v2(held.cu_stream(), gate as u64, 1, 0) }
            .result()
            .unwrap();
        let buffer = held.clone_htod(&[7_u32]).unwrap();
        other.join(&held).unwrap();
        other.memcpy_dtoh(&buffer, &mut result).unwrap();
        let done = other.record_event(None).unwrap();
        pause();
        assert!(!done.is_complete());
        // SAFETY: the gate is live pinned memory.
        unsafe { gate.write_volatile(1) };
        assert_eq!(result.as_slice().unwrap(), [7]);
    });
}

#[test]
fn capture_is_visible_and_kernels_do_not_run() {
    passes(&[], || {
        let stream = stream_on(0);
        stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .unwrap();
        assert_eq!(
            stream.capture_status().unwrap(),
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE
        );
        // SAFETY: the stream is live.
        unsafe { cudarc::driver::result::stream::end_capture(stream.cu_stream()) }.unwrap();
        let kernel = stream
            .context()
            .load_module(Ptx::from_src(""))
            .unwrap()
            .load_function("kernel")
            .unwrap();
        assert_eq!(
            kernel
                .occupancy_max_active_blocks_per_multiprocessor(512, 0, None)
                .unwrap(),
            4
        );
        // SAFETY: the kernel cannot run.
        let error = unsafe {
            stream
                .launch_builder(&kernel)
                .launch(LaunchConfig::for_num_elems(1))
        }
        .unwrap_err();
        assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_NOT_SUPPORTED");
    });
}

#[test]
fn a_pitched_copy_skips_the_gaps() {
    passes(&[], || {
        let stream = stream_on(0);
        let from = stream.clone_htod(&[1_u8, 2, 3, 4, 5, 6]).unwrap();
        let mut to = [0_u8; 4];
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 1,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: std::ptr::null(),
            srcDevice: address(&from),
            srcArray: std::ptr::null_mut(),
            srcPitch: 3,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: to.as_mut_ptr().cast(),
            dstDevice: 0,
            dstArray: std::ptr::null_mut(),
            dstPitch: 2,
            WidthInBytes: 2,
            Height: 2,
        };
        // SAFETY: both buffers hold the rows, and a copy to pageable memory ends before it returns.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()) }
            .result()
            .unwrap();
        assert_eq!(to, [2, 3, 5, 6]);
    });
}
