//! Tensors as cudarc's views, which the `nccl` crate already orders across streams and threads.

use candle_core::cuda::CudaDType;
use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Shape, Storage, Tensor};
use nccl::cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtrMut};

use crate::error::from_nccl;
use crate::{Error, TensorComm};

/// An element type of both candle and NCCL.
pub(crate) trait Element: nccl::Element + CudaDType {}

impl<T: nccl::Element + CudaDType> Element for T {}

/// Evaluates `$body` with `$T` standing for the element type `$dtype`.
macro_rules! with_element {
    ($call:expr, $dtype:expr, $T:ident => $body:expr) => {
        with_element!(@each $call, $dtype, $T, $body,
            U8: u8, U32: u32, I32: i32, I64: i64, F16: nccl::half::f16, BF16: nccl::half::bf16,
            F32: f32, F64: f64, F8E4M3: nccl::float8::F8E4M3)
    };
    (@each $call:expr, $dtype:expr, $T:ident, $body:expr, $($variant:ident: $rust:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $rust;
                $body
            })*
            dtype => Err($crate::Error::DType { call: $call, dtype }.into()),
        }
    };
}
pub(crate) use with_element;

/// The elements of a contiguous tensor. Its storage may hold more on both sides.
pub(crate) fn view<'a, T: Element>(
    call: &'static str,
    storage: &'a Storage,
    layout: &Layout,
) -> Result<CudaView<'a, T>> {
    let Storage::Cuda(storage) = storage else {
        return Err(Error::NotCuda(storage.device().location()).into());
    };
    let slice = storage.as_cuda_slice::<T>()?;
    Ok(slice.slice(span(call, layout, slice.len())?))
}

pub(crate) fn view_mut<'a, T: Element>(
    call: &'static str,
    storage: &'a mut CudaStorage,
    layout: &Layout,
) -> Result<CudaViewMut<'a, T>> {
    let slice = storage.as_cuda_slice_mut::<T>()?;
    Ok(slice.slice_mut(span(call, layout, slice.len())?))
}

fn span(call: &'static str, layout: &Layout, len: usize) -> Result<std::ops::Range<usize>> {
    let (start, end) = layout.contiguous_offsets().ok_or(Error::Strided { call })?;
    // An empty view's offset may lie past the end. `Tensor::from_storage` can give any shape.
    match end {
        _ if start == end => Ok(0..0),
        _ if end <= len => Ok(start..end),
        _ => Err(from_nccl(nccl::Error::Range {
            call,
            len,
            start,
            end,
        })),
    }
}

/// Runs `work` under the write lock of the tensor's storage, which candle lends in no other way.
pub(crate) fn write(
    call: &'static str,
    tensor: &Tensor,
    work: impl Fn(&mut CudaStorage, &Layout) -> Result<()>,
) -> Result<()> {
    struct Write<F>(&'static str, F);

    impl<F: Fn(&mut CudaStorage, &Layout) -> Result<()>> InplaceOp1 for Write<F> {
        fn name(&self) -> &'static str {
            self.0
        }

        fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
            Err(Error::NotCuda(candle_core::DeviceLocation::Cpu).into())
        }

        fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
            self.1(storage, layout)
        }
    }

    tensor.inplace_op1(&Write(call, work))
}

impl TensorComm {
    /// Keeps `input` from being freed or overwritten until the reads just queued are done.
    ///
    /// cudarc remembers only a slice's latest read. On the per-thread stream, another thread could
    /// read an input and drop it while the collective still waits for a peer. A write is not
    /// forgotten like that, so the reads are also recorded as one.
    pub(crate) fn protect<T: Element>(&self, call: &'static str, input: &Tensor) -> Result<()> {
        const PER_THREAD: usize = 2;
        let stream = self.stream();
        if stream.cu_stream() as usize != PER_THREAD || !self.cuda().is_event_tracking() {
            return Ok(());
        }
        write(call, input, |storage, _| {
            drop(storage.as_cuda_slice_mut::<T>()?.device_ptr_mut(stream));
            stream.context().check_err().map_err(from_nccl)
        })
    }

    /// Room for a result, which the caller must have a collective fill.
    pub(crate) fn room<T: Element>(
        &self,
        call: &'static str,
        shape: &Shape,
    ) -> Result<CudaSlice<T>> {
        let dims = shape.dims();
        dims.iter()
            .try_fold(size_of::<T>(), |bytes, &dim| bytes.checked_mul(dim))
            .ok_or(Error::Overflow { call })?;
        // SAFETY: every bit pattern is an `nccl::Element`, so even a failed call leaves values.
        unsafe { self.cuda().alloc(shape.elem_count()) }
    }

    pub(crate) fn wrap<T: Element>(&self, slice: CudaSlice<T>) -> CudaStorage {
        CudaStorage::wrap_cuda_slice(slice, self.cuda().clone())
    }
}
