//! Symmetric memory.

use std::ffi::{c_int, c_void};

use cudarc::driver::{CudaStream, result, sys};

use super::registry::{Object, Step, free};
use crate::library::call;
use crate::memory::{Allocation, Usage, byte_size};
use crate::{Buffer, Comm, DeviceMemory, Element, Error, Result, Source, Target, cuda};

const CALL: &str = "window";
pub(super) const NO_SYMMETRIC_MEMORY: &str = "this comm has no symmetric memory, which takes peer access \
    between each node's GPUs, CUDA's virtual memory management (NCCL_CUMEM_ENABLE), NCCL_WIN_ENABLE \
    and, across nodes from NCCL 2.29, GIN";

/// Marks a [`Buffer`], or a view of one, as lying in a window.
#[derive(Clone, Copy, Debug)]
pub enum Symmetric {}

/// A [`Buffer`] that every rank of a comm has, and that the peers' kernels can read and write.
///
/// It has all of a buffer's methods, and serves wherever one does. Its views and parts lie in the
/// window too, so kernels can take them.
///
/// A peer may write to it at any time, whatever is borrowed here: `&` and `&mut` order only this
/// rank's streams. That is sound because the host never holds a reference into it and every bit
/// pattern is an element. Use signals or barriers to order the ranks.
///
/// Dropping it only retires it: see [`Comm::reclaim`].
#[doc(alias = "ncclWindow_t")]
pub type Window<T> = Buffer<T, Symmetric>;

/// NCCL's handle of a window, and a byte offset into it.
#[derive(Clone, Copy, Default)]
pub struct WindowHandle {
    pub(crate) raw: u64,
    pub(crate) offset: u64,
    /// Where the LSA team's first rank has it, and how far apart the ranks are.
    pub(crate) first: u64,
    pub(crate) stride_4g: u32,
}

impl WindowHandle {
    /// Reads NCCL's descriptor on an idle stream, unless `raw` is none.
    fn read(raw: u64, stream: &CudaStream) -> Option<Self> {
        // Later releases only add fields at its end.
        let mut descriptor = [nccl_sys::ncclWindow_vidmem::default()];
        // SAFETY: a window in device memory is such a struct, and a copy to pageable memory has
        // finished when it returns.
        let copy =
            || unsafe { result::memcpy_dtoh_async(&mut descriptor, raw, stream.cu_stream()) }.ok();
        is_device_address(raw).then(copy)??;
        let [descriptor] = descriptor;
        Some(Self {
            raw,
            offset: 0,
            first: descriptor.lsaFlatBase as u64,
            stride_4g: descriptor.stride4G,
        })
    }
}

/// A [`Window`], or a view of one, that a kernel can read.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not lie in a window",
    note = "make one with `comm.window`; a kernel reaches peers only through windows"
)]
pub trait WindowSource: Source {
    /// Where it lies, unless it is another comm's.
    #[doc(hidden)]
    fn nccl_window(&self, usage: Usage<'_>) -> Option<WindowHandle>;
}

/// A [`Window`], or a mutable view of one, that a kernel can write.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a writable range of a window")]
pub trait WindowTarget: WindowSource + Target {}

impl<W: WindowSource + Target> WindowTarget for W {}

impl Comm {
    /// A [`Window`] of `len` zeros on each rank. All ranks must call it, with one type and length.
    ///
    /// It first waits for the comm's work. When it returns, every rank's window is ready.
    #[track_caller]
    #[doc(alias = "ncclCommWindowRegister")]
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        self.window_as(len).map(|(window, _)| window)
    }

    /// A window under any marker, and where the LSA team has it.
    #[track_caller]
    pub(crate) fn window_as<T: Element, K>(
        &self,
        len: usize,
    ) -> Result<(Buffer<T, K>, WindowHandle)> {
        Step::begin(self, CALL, &terms::<T>(self, len))?.new_window(len)
    }

    /// Like [`window`](Self::window), of a framework's own memory, which is dropped once the window
    /// has been reclaimed. Its contents are kept.
    ///
    /// The memory must come from `ncclMemAlloc` or `cuMemCreate` and start at a multiple of 4,096
    /// bytes into its allocation. That offset and the allocation's size must be equal on all ranks.
    ///
    /// # Safety
    ///
    /// Until `memory` is dropped, on some other thread: it keeps its address and stays allocated;
    /// and no part of its allocation is passed to a collective other than through a window.
    #[track_caller]
    pub unsafe fn window_from<T, M>(&self, memory: M) -> Result<Window<T>>
    where
        T: Element,
        M: DeviceMemory<Element = T> + Send + 'static,
    {
        let (address, len) = (memory.address(), memory.len());
        let site = self.inspect(&memory);
        let mut terms = terms::<T>(self, len);
        let (offset, size, sharer) = site.as_ref().map_or((0, 0, None), |site| {
            (address - site.base, site.bytes, site.sharer)
        });
        let placement = format!("offset {offset} of {size} bytes, shared with window {sharer:?}");
        terms.push(("the window's place in its allocation", placement));
        // A rank whose memory does not serve says so first, or the others would blame its placement.
        let site = Step::begin(self, CALL, &terms[..terms.len() - 1])?.agree(site)?;
        let step = Step::begin(self, CALL, &terms)?;
        let allocation =
            Allocation::adopt(self.context(), address, len * size_of::<T>(), move || {
                drop(memory)
            });
        let window = step.agree(Buffer::whole(allocation, len, self.stream_ref()))?;
        step.register(window, site.base).map(|(window, _)| window)
    }

    /// Checks a framework's memory, and orders the comm's stream after the work on it.
    fn inspect<M: DeviceMemory>(&self, memory: &M) -> Result<Site> {
        let lease = crate::memory::Readable::nccl_read(
            memory,
            Usage::new(CALL, &self.core, self.stream_ref())?,
            "memory",
        )?;
        let range = lease.address
            ..lease.address.saturating_add(byte_size(
                CALL,
                "memory",
                memory.len(),
                memory.dtype().size(),
            )? as u64);
        require_elements(memory.len())?;
        let (mut base, mut bytes, mut handle) = (0, 0, 0);
        // SAFETY: the driver checks the address and writes the results before it returns.
        let is_virtual = unsafe {
            sys::cuMemGetAddressRange_v2(&mut base, &mut bytes, range.start).result()?;
            sys::cuMemRetainAllocationHandle(&mut handle, base as _)
                .result()
                .is_ok()
                && sys::cuMemRelease(handle).result().is_ok()
        };
        if !is_virtual || range.end > base + bytes as u64 {
            return Err(Error::invalid(
                CALL,
                "`memory` must lie in one allocation from ncclMemAlloc or cuMemCreate",
            ));
        }
        let alignment = nccl_sys::NCCL_WIN_REQUIRED_ALIGNMENT as usize;
        if !(range.start - base).is_multiple_of(alignment as u64) {
            return Err(Error::Misaligned {
                call: CALL,
                argument: "memory",
                alignment,
                address: range.start,
            });
        }
        let mut sharer = None;
        for (id, object) in self.core.handle.symmetric.objects.lock().iter() {
            let Object::Window {
                memory: other,
                allocation,
                ..
            } = object
            else {
                continue;
            };
            if other.start < range.end && range.start < other.end {
                return Err(Error::invalid(
                    CALL,
                    format!(
                        "{range:#x?} overlaps the window at {other:#x?}, which has not been reclaimed"
                    ),
                ));
            }
            sharer = sharer.or((*allocation == base).then_some(id));
        }
        Ok(Site {
            base,
            bytes,
            sharer,
        })
    }
}

/// The allocation that a framework's memory lies in, and the oldest window that lies there too.
struct Site {
    base: u64,
    bytes: usize,
    sharer: Option<u32>,
}

fn terms<T: Element>(comm: &Comm, len: usize) -> Vec<(&'static str, String)> {
    vec![
        (
            "the window's length and type",
            format!("{len} of {}", T::DTYPE),
        ),
        (
            "`symmetric_kernels`",
            comm.core.uses_symmetric_kernels().to_string(),
        ),
    ]
}

/// NCCL turns an empty window into nothing, and reports success.
fn require_elements(len: usize) -> Result<()> {
    match len {
        0 => Err(Error::invalid(
            CALL,
            "a window must have at least 1 element, but has 0",
        )),
        _ => Ok(()),
    }
}

impl Step<'_> {
    #[track_caller]
    pub(super) fn new_window<T: Element, K>(
        &self,
        len: usize,
    ) -> Result<(Buffer<T, K>, WindowHandle)> {
        let window = self.agree(
            require_elements(len).and_then(|()| Buffer::allocate(self.comm.stream_ref(), len)),
        )?;
        let base = window.address();
        self.register(window, base)
    }

    fn register<T: Element, K>(
        &self,
        mut window: Buffer<T, K>,
        allocation: u64,
    ) -> Result<(Buffer<T, K>, WindowHandle)> {
        let core = &self.comm.core;
        // Peers may write as soon as NCCL's barrier has passed, so the zeroing must be over.
        self.wait()?;
        let (nccl, address, bytes) = (
            core.handle.nccl,
            window.address(),
            window.len() * size_of::<T>(),
        );
        // Without virtual memory there is none, and NCCL makes no window either.
        if let Some(twin) =
            self.agree(self.comm.twin(allocation, address..address + bytes as u64))?
        {
            window.tie(twin);
        }
        let flags = if core.uses_symmetric_kernels() {
            nccl_sys::NCCL_WIN_COLL_SYMMETRIC
        } else {
            nccl_sys::NCCL_WIN_DEFAULT
        };
        let stream = core.stream.clone();
        let registered = core.set_up(CALL, move |inside| {
            let mut raw = std::ptr::null_mut();
            // SAFETY: the comm is live and locked, and the memory is kept below even on an error.
            unsafe {
                call!(
                    nccl,
                    ncclCommWindowRegister(
                        inside.raw(),
                        address as _,
                        bytes,
                        &mut raw,
                        flags as c_int
                    )
                )
            }?;
            let raw = raw as u64;
            let handle = WindowHandle::read(raw, &stream);
            let object = Object::Window {
                handle: handle.unwrap_or(WindowHandle {
                    raw,
                    ..Default::default()
                }),
                memory: address..address + bytes as u64,
                allocation,
            };
            if let Some(handle) = handle {
                return Ok(Some((object, handle)));
            }
            // Without symmetric memory NCCL reports success, and gives null or a host pointer.
            // SAFETY: the comm made it, and nothing has used it.
            unsafe { free(nccl, inside.raw(), &object) }.map(|()| None)
        });
        match registered {
            Ok(Some((object, handle))) => {
                window.tie(Box::new(self.admit(object)));
                self.foresee_symmetric_kernels()?;
                Ok((window, handle))
            }
            Ok(None) => Err(Error::unsupported(CALL, NO_SYMMETRIC_MEMORY)),
            Err(error) => {
                window.tie(core.handle.tie_until_freed());
                Err(error)
            }
        }
    }
}

fn is_device_address(address: u64) -> bool {
    let _polling = cuda::Polling::begin();
    let mut kind = 0_u32;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    // SAFETY: the driver only looks the address up, and writes a 32-bit answer.
    let known =
        unsafe { sys::cuPointerGetAttribute((&raw mut kind).cast::<c_void>(), attribute, address) };
    known.result().is_ok() && kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32
}
