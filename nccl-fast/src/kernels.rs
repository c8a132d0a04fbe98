//! Loading the kernels, and queueing one.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;

use nccl::cudarc::driver::sys::{self, CUfunction_attribute, CUlaunchAttributeID};
use nccl::cudarc::driver::{DriverError, result};
use nccl::kernel_rt::{self as rt, Aligned, Image, Module};
use nccl::{Comm, Result};

use crate::NEW;
use crate::abi::{Conversion, Job, List};
use crate::shape::Shape;

static MODULE: Module = Module {
    file: "nccl-fast",
    gdaki: false,
    images: &[Image {
        nccl: 0,
        code: &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/fast.fatbin"))),
    }],
};

/// A kernel whose one parameter is a `P`.
pub struct Kernel<P> {
    function: usize,
    /// It waits for the stream's previous kernel itself, and so may be started before that has ended.
    starts_early: bool,
    parameter: PhantomData<fn(P)>,
}

pub struct Kernels {
    pub lines_copy: Kernel<Job>,
    pub lines_sum: Kernel<Job>,
    pub bulk_copy: Kernel<Job>,
    pub bulk_sum: Kernel<Job>,
    pub list: Kernel<List>,
    pub bucket: Kernel<Job>,
    pub norm: Kernel<Job>,
    pub widen: Kernel<Conversion>,
    pub narrow: Kernel<Conversion>,
    pub pause: Kernel<u64>,
}

impl Kernels {
    pub fn load(comm: &Comm) -> Result<Self> {
        Ok(Self {
            lines_copy: Kernel::load(comm, c"fast_lines_copy")?.starting_early()?,
            lines_sum: Kernel::load(comm, c"fast_lines_sum")?.starting_early()?,
            bulk_copy: Kernel::load(comm, c"fast_bulk_copy")?.starting_early()?,
            bulk_sum: Kernel::load(comm, c"fast_bulk_sum")?.starting_early()?,
            list: Kernel::load(comm, c"fast_list")?.starting_early()?,
            bucket: Kernel::load(comm, c"fast_bucket")?.starting_early()?,
            norm: Kernel::load(comm, c"fast_norm")?,
            widen: Kernel::load(comm, c"fast_widen")?,
            narrow: Kernel::load(comm, c"fast_narrow")?,
            pause: Kernel::load(comm, c"fast_pause")?,
        })
    }
}

impl<P> Kernel<P> {
    fn load(comm: &Comm, symbol: &CStr) -> Result<Self> {
        Ok(Self {
            // SAFETY: nvcc made the image.
            function: unsafe { rt::function(NEW, comm, &MODULE, symbol) }? as usize,
            starts_early: false,
            parameter: PhantomData,
        })
    }

    /// Only code for compute capability 9.0 has the wait, and only CUDA 12.3 can capture such a launch.
    fn starting_early(mut self) -> Result<Self> {
        let (attribute, mut driver) = (CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION, 0);
        // SAFETY: the function is loaded, and the driver writes the one number.
        let compiled_for = unsafe {
            sys::cuDriverGetVersion(&mut driver).result()?;
            result::function::get_function_attribute(self.function as _, attribute)?
        };
        self.starts_early = compiled_for >= 90 && driver >= 12030;
        Ok(self)
    }

    /// # Safety
    ///
    /// The stream's context is current, and all that the kernel touches for `parameter` and this
    /// shape is leased on the stream.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        Shape { grid, block }: Shape,
        parameter: &P,
    ) -> Result<(), DriverError> {
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let (function, grid, block) = (
            self.function as _,
            (grid.0, grid.1, 1),
            (block.0, block.1, 1),
        );
        if !self.starts_early {
            // SAFETY: the caller's promise; the driver copies the parameter.
            return unsafe {
                result::launch_kernel(function, grid, block, 0, stream, &mut parameters)
            };
        }
        // SAFETY: as above, and zeros are a valid attribute.
        unsafe {
            let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
            early.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: grid.0,
                gridDimY: grid.1,
                gridDimZ: 1,
                blockDimX: block.0,
                blockDimY: block.1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: stream,
                attrs: &mut early,
                numAttrs: 1,
            };
            sys::cuLaunchKernelEx(
                &config,
                function,
                parameters.as_mut_ptr(),
                std::ptr::null_mut(),
            )
            .result()
        }
    }
}
