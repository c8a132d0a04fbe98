//! A framework's own memory as a buffer.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::lease::Release;
use super::{Access, Lease, Readable, Shape, Source, Usage, Writable};
use crate::{DType, ElementType, Error, Result};

/// GPU memory that a framework allocates, such as a tensor.
///
/// Each operation calls [`acquire`](Self::acquire), queues its work, and calls
/// [`release`](Self::release). Lengths, types, alignment, the GPU and overlap between arguments are
/// checked for you. A framework that keeps all its work on one stream can leave both empty.
/// The methods may run under the comm's lock, so they must not call the comm: that would panic.
///
/// # Safety
///
/// - While the value is borrowed, its methods keep giving the same answers, and `address` is the
///   start of `len` elements of `dtype` that GPU `device` may read and, through `&mut`, write.
/// - The memory is neither freed nor given to another owner until the work that was on a stream at
///   each `release` has finished, or is ordered before the next owner's.
/// - The memory is not registered with NCCL. Peers write straight into registered memory, which is
///   sound only with the checks that [`Buffer::register`](crate::Buffer::register) turns on.
pub unsafe trait DeviceMemory {
    /// The type of its elements, or [`Dynamic`](crate::Dynamic) if that is known only at run time.
    type Element: ElementType;

    /// The type of its elements. It must agree with a fixed `Element`.
    fn dtype(&self) -> DType;

    /// The device address of its first element.
    fn address(&self) -> u64;

    /// The number of elements.
    fn len(&self) -> usize;

    /// Whether it has no elements.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ordinal of the GPU that holds it.
    fn device(&self) -> usize;

    /// Makes `stream` wait for whatever work must come before this access.
    fn acquire(&self, stream: &Arc<CudaStream>, access: Access) -> Result<()>;

    /// Says that `stream` is done with the memory once the work now queued on it has finished. A
    /// caching allocator records an event here. It follows every successful `acquire`, even if the
    /// operation was then refused.
    fn release(&self, stream: &Arc<CudaStream>, access: Access);
}

/// `DeviceMemory::release` without the element type, so that a lease can hold any.
pub(super) trait Released {
    fn released(&self, stream: &Arc<CudaStream>, access: Access);
}

impl<M: DeviceMemory> Released for M {
    fn released(&self, stream: &Arc<CudaStream>, access: Access) {
        self.release(stream, access);
    }
}

#[inline(always)]
fn lease<'a, M: DeviceMemory>(
    memory: &'a M,
    usage: Usage<'a>,
    argument: &'static str,
    access: Access,
) -> Result<Lease<'a>> {
    let _attendance = usage.ready_to_borrow(argument)?;
    let call = usage.call;
    let (expected, actual) = (usage.core.context().ordinal(), memory.device());
    if expected != actual {
        return Err(Error::Device {
            call,
            argument,
            expected,
            actual,
        }
        .unlikely());
    }
    let actual = memory.dtype();
    if let Some(expected) = M::Element::FIXED.filter(|&fixed| fixed != actual) {
        return Err(Error::DType {
            call,
            argument,
            expected,
            actual,
        }
        .unlikely());
    }
    let address = memory.address();
    memory.acquire(usage.stream, access)?;
    Ok(Lease::new(
        address,
        Release::Foreign(memory, usage.stream, access),
    ))
}

#[diagnostic::do_not_recommend]
impl<M: DeviceMemory> Source for M {
    type Element = M::Element;
}

impl<M: DeviceMemory> Readable for M {
    #[inline]
    fn nccl_shape(&self) -> Shape {
        Shape::plain(self.dtype(), self.len())
    }

    #[inline]
    fn nccl_read<'a>(&'a self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
        lease(self, usage, argument, Access::Read)
    }
}

impl<M: DeviceMemory> Writable for M {
    #[inline]
    fn nccl_write<'a>(&'a mut self, usage: Usage<'a>, argument: &'static str) -> Result<Lease<'a>> {
        lease(self, usage, argument, Access::Write)
    }
}
