//! The kinds of GPU memory that operations take, and how each is ordered across streams.

mod allocation;
mod as_dtype;
mod buffer;
mod cudarc_slices;
mod facts;
mod foreign;
mod interop;
mod kept;
mod lease;
mod part;
mod tracker;
mod view;

pub(crate) use allocation::{Allocation, Tie};
pub use as_dtype::AsDType;
pub use buffer::{Buffer, Local, SplitError};
pub use facts::Facts;
pub use foreign::DeviceMemory;
pub use interop::KernelArg;
pub(crate) use kept::Kept;
pub(crate) use lease::{Hold, Lease, Readable, Shape, Usage, Writable, byte_size, require_aligned};
pub use view::{View, ViewMut};

use crate::ElementType;

/// What an operation does to a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads.
    Read,
    /// It writes, and may read.
    Write,
}

/// GPU memory that an operation can read: a cudarc slice or view, a [`Buffer`] or a view of one,
/// or any [`DeviceMemory`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not GPU memory that NCCL can read",
    note = "use a cudarc slice or view or an `nccl::Buffer`, or implement `nccl::DeviceMemory`"
)]
pub trait Source: Readable {
    /// The type of its elements, or [`Dynamic`](crate::Dynamic).
    type Element: ElementType;
}

/// GPU memory that an operation can write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not GPU memory that NCCL can write",
    note = "use a cudarc slice or mutable view or an `nccl::Buffer`, or implement `nccl::DeviceMemory`"
)]
pub trait Target: Source + Writable {}

impl<M: Source + Writable> Target for M {}
