//! Borrowed ranges of a buffer, and everything that buffers and views have in common.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::part::Span;
use super::{Access, Buffer, KernelArg, Lease, Local, Readable, Shape, Source, Usage, Writable};
use crate::symmetric::WindowHandle;
use crate::{Element, Result, Symmetric, WindowSource};

/// A range of a [`Buffer`], to be read. It is tracked together with the rest of that buffer.
#[derive(Clone, Copy)]
pub struct View<'a, T, K = Local> {
    span: Span<'a>,
    element: PhantomData<(&'a [T], K)>,
}

/// A range of a [`Buffer`], to be read or written. It is tracked together with the rest of that buffer.
pub struct ViewMut<'a, T, K = Local> {
    /// Stands for an exclusive borrow of the whole part.
    span: Span<'a>,
    element: PhantomData<(&'a mut [T], K)>,
}

impl<T, K> View<'_, T, K> {
    #[inline]
    fn span(&self) -> Span<'_> {
        self.span
    }
}

impl<T, K> ViewMut<'_, T, K> {
    #[inline]
    fn span(&self) -> Span<'_> {
        self.span
    }
}

macro_rules! readable {
    ($($name:literal: $memory:ty),*) => {$(
        impl<T: Element, K> $memory {
            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.span().len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device address of its first element. Work queued on it by hand is not tracked.
            pub fn address(&self) -> u64 {
                self.span().address
            }

            /// A range of it.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, K>> {
                Ok(View { span: self.span().slice::<T>(range)?, element: PhantomData })
            }

            /// Its bytes as elements of another type.
            pub fn cast<U: Element>(&self) -> Result<View<'_, U, K>> {
                Ok(View { span: self.span().cast::<T, U>()?, element: PhantomData })
            }

            /// An argument for a cudarc launch on `stream` that reads it.
            pub fn arg<'s>(&'s self, stream: &'s Arc<CudaStream>) -> Result<KernelArg<'s>> {
                // SAFETY: this is no write.
                unsafe { self.span().kernel_arg(stream, Access::Read) }
            }
        }

        impl<T: Element, K> fmt::Debug for $memory {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>[{}] at {:#x}", $name, T::DTYPE, self.len(), self.address())
            }
        }

        impl<T: Element, K> Source for $memory {
            type Element = T;
        }

        impl<T: Element, K> Readable for $memory {
            #[inline]
            fn nccl_shape(&self) -> Shape {
                let is_tied = self.span().part.is_tied;
                Shape { dtype: T::DTYPE, len: self.len(), is_tied }
            }

            #[inline(always)]
            fn nccl_read<'s>(&'s self, usage: Usage<'s>, argument: &'static str) -> Result<Lease<'s>> {
                // SAFETY: this is no write.
                unsafe { self.span().lease(usage, argument, Access::Read) }
            }
        }

        impl<T: Element, K> DeviceSlice<T> for $memory {
            fn len(&self) -> usize {
                self.span().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.span().part.home
            }
        }

        impl<T: Element, K> DevicePtr<T> for $memory {
            fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                // SAFETY: this is no write.
                unsafe { self.span().for_cudarc(stream, Access::Read) }
            }
        }
    )*};
}

macro_rules! writable {
    ($($memory:ty),*) => {$(
        impl<T: Element, K> $memory {
            /// A range of it, to be written.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T, K>> {
                Ok(ViewMut { span: self.span().slice::<T>(range)?, element: PhantomData })
            }

            /// Its bytes as elements of another type, to be written.
            pub fn cast_mut<U: Element>(&mut self) -> Result<ViewMut<'_, U, K>> {
                Ok(ViewMut { span: self.span().cast::<T, U>()?, element: PhantomData })
            }

            /// An argument for a cudarc launch on `stream` that writes it.
            pub fn arg_mut<'s>(&'s mut self, stream: &'s Arc<CudaStream>) -> Result<KernelArg<'s>> {
                // SAFETY: `&mut self` is exclusive.
                unsafe { self.span().kernel_arg(stream, Access::Write) }
            }
        }

        impl<T: Element, K> Writable for $memory {
            #[inline(always)]
            fn nccl_write<'s>(&'s mut self, usage: Usage<'s>, argument: &'static str) -> Result<Lease<'s>> {
                // SAFETY: `&mut self` is exclusive.
                unsafe { self.span().lease(usage, argument, Access::Write) }
            }
        }

        impl<T: Element, K> DevicePtrMut<T> for $memory {
            fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                // SAFETY: `&mut self` is exclusive.
                unsafe { self.span().for_cudarc(stream, Access::Write) }
            }
        }
    )*};
}

macro_rules! in_window {
    ($($memory:ty),*) => {$(
        impl<T: Element> WindowSource for $memory {
            #[inline]
            fn nccl_window(&self, usage: Usage<'_>) -> Option<WindowHandle> {
                let Span { part, address, .. } = self.span();
                part.allocation.ties.iter().find_map(|tie| tie.window(usage.core, address))
            }
        }
    )*};
}

in_window!(Buffer<T, Symmetric>, View<'_, T, Symmetric>, ViewMut<'_, T, Symmetric>);
readable!("Buffer": Buffer<T, K>, "View": View<'_, T, K>, "ViewMut": ViewMut<'_, T, K>);
writable!(Buffer<T, K>, ViewMut<'_, T, K>);
