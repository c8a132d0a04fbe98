//! Lending a buffer to cudarc's copies and launches.

use std::sync::Arc;

use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg, SyncOnDrop};

use super::part::Span;
use super::{Access, Lease};
use crate::{Result, cuda};

/// A buffer as a pointer argument of a cudarc launch. Keep it until the kernel has been launched,
/// on the stream that it was made for.
///
/// ```no_run
/// # use nccl::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
/// # fn scale(comm: &nccl::Comm, function: &CudaFunction) -> nccl::Result<()> {
/// let stream = comm.stream();
/// let mut values = comm.alloc::<f32>(1024)?;
/// let pointer = values.arg_mut(&stream)?;
/// // SAFETY: the kernel takes one `float*` and touches 1,024 elements.
/// unsafe { stream.launch_builder(function).arg(&pointer).launch(LaunchConfig::for_num_elems(1024)) }?;
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct KernelArg<'a>(Lease<'a>);

// SAFETY: it pushes a device pointer, which the borrow keeps in place until the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, argument: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&argument.0.address)
    }
}

impl<'a> Span<'a> {
    /// # Safety
    ///
    /// For a write, the part is borrowed exclusively for `'a`.
    pub(super) unsafe fn kernel_arg(
        self,
        stream: &'a Arc<CudaStream>,
        access: Access,
    ) -> Result<KernelArg<'a>> {
        cuda::require_context(
            "arg",
            "stream",
            &self.part.allocation.context,
            stream.context(),
        )?;
        cuda::prepare("arg", stream)?;
        // SAFETY: the caller's promise.
        unsafe { self.lease_on("arg", stream, access) }.map(KernelArg)
    }

    /// # Safety
    ///
    /// As for [`kernel_arg`](Self::kernel_arg).
    pub(super) unsafe fn for_cudarc(
        self,
        stream: &'a CudaStream,
        access: Access,
    ) -> (u64, SyncOnDrop<'a>) {
        const CALL: &str = "device_ptr";
        // For a copy between GPUs cudarc names the source's stream, but queues on the destination's.
        if let Some(destination) = cuda::other_current_context(stream.context()) {
            self.part.allocation.outlive_context(destination);
        }
        // SAFETY: the caller's promise.
        let begun = cuda::prepare(CALL, stream)
            .and_then(|()| unsafe { self.part.tracker.begin(CALL, stream, None, access) });
        let guard = match begun {
            Ok(None) => SyncOnDrop::Record(None),
            Ok(Some(event)) if stream.context().is_managing_stream_synchronization() => {
                SyncOnDrop::Record(Some((event, stream)))
            }
            // cudarc's guard records nothing for such a context.
            Ok(Some(_)) => SyncOnDrop::Sync(Some(stream)),
            // The trait cannot refuse, and work that is not tracked could outlive the memory.
            Err(error) => {
                self.part.allocation.leak(error);
                SyncOnDrop::Record(None)
            }
        };
        (self.address, guard)
    }
}
