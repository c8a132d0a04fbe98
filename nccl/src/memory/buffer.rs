//! GPU memory on NCCL's allocator.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DriverError, result};

use super::part::{Part, Span};
use super::{Allocation, Tie, byte_size};
use crate::{Comm, Element, Error, Result, cuda};

/// GPU memory on NCCL's allocator, which is the fastest kind to pass to a collective.
///
/// Its uses are ordered across streams, and dropping it frees the memory only after the work
/// queued on it. While it stays on one stream, that costs no driver call. cudarc's copies take it
/// as it is, and cudarc's launches through [`arg`](Self::arg) and [`arg_mut`](Self::arg_mut).
///
/// NCCL rounds each allocation up, usually to 2 MiB, and allocating is slow: make one large buffer
/// and [`split`](Self::split) it.
#[doc(alias = "ncclMemAlloc", alias = "ncclMemFree")]
pub struct Buffer<T, K = Local> {
    /// Shared only with the graphs that use it.
    part: Arc<Part>,
    address: u64,
    len: usize,
    element: PhantomData<(T, K)>,
}

/// Marks a [`Buffer`], or a view of one, as lying in no [`Window`](crate::Window).
#[derive(Clone, Copy, Debug)]
pub enum Local {}

impl<T: Element> Buffer<T> {
    /// Allocates `len` elements on the GPU of `stream`, and zeroes them on that stream.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        Self::allocate(stream, len)
    }

    /// Allocates a buffer on the GPU of `stream`, and copies `values` into it on that stream.
    pub fn from_host(stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        Self::filled(stream, values.len(), |address, _| {
            // SAFETY: the allocation is that long, and the driver stages pageable memory before it returns.
            unsafe { result::memcpy_htod_async(address, values, stream.cu_stream()) }
        })
    }

    /// Registers it with `comm`, so that NCCL can skip its staging copies. The buffer then keeps the
    /// comm alive. Register before splitting: the parts share the registration.
    ///
    /// All ranks of a call must pass registered buffers, or none. Peers write straight into them, which
    /// is safe for only one size of call on each connection. So the gain is for one kind and size of
    /// collective on each comm, and one size of transfer to each peer: the first of 64 KiB or more to be
    /// captured in a graph or to come about 32 times, and outside graphs 96 calls after that. It does
    /// nothing on a comm that shares its connections or uses CollNet, or where NCCL's allocator lacks
    /// CUDA's virtual memory, as under `NCCL_CUMEM_ENABLE=0`.
    #[doc(alias = "ncclCommRegister", alias = "ncclCommDeregister")]
    pub fn register(&mut self, comm: &Comm) -> Result<()> {
        comm.core.channel.require_peers("register")?;
        cuda::require_context(
            "register",
            "self",
            comm.context(),
            &self.part.allocation.context,
        )?;
        let part = self.part_mut("register")?;
        let allocation = Arc::get_mut(&mut part.allocation).ok_or_else(|| {
            Error::invalid("register", "the buffer has been split; register it first")
        })?;
        let registered = allocation
            .ties
            .iter()
            .any(|tie| tie.place(&comm.core, allocation.address).is_some());
        if registered {
            return Ok(());
        }
        let (address, bytes) = (allocation.address, allocation.bytes);
        if bytes > 0 {
            let Some(twin) = comm.twin(address, address..address + bytes as u64)? else {
                return Ok(());
            };
            self.tie(twin);
        }
        self.tie(comm.register_memory(address, bytes)?);
        Ok(())
    }
}

impl<T: Element, K> Buffer<T, K> {
    /// Zeros, under any marker.
    pub(crate) fn allocate(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        // SAFETY: the allocation is that long.
        Self::filled(stream, len, |address, bytes| unsafe {
            result::memset_d8_async(address, 0, bytes, stream.cu_stream())
        })
    }

    /// `fill` gets the address and the size, and queues the first write on `stream`.
    fn filled(
        stream: &Arc<CudaStream>,
        len: usize,
        fill: impl FnOnce(u64, usize) -> Result<(), DriverError>,
    ) -> Result<Self> {
        let bytes = byte_size("alloc", "len", len, size_of::<T>())?;
        cuda::prepare("alloc", stream)?;
        let allocation = Allocation::new(stream.context(), bytes)?;
        if bytes > 0 {
            fill(allocation.address, bytes)?;
        }
        Self::whole(allocation, len, stream)
    }

    /// The first `len` elements of `allocation`, whose last write is the work now on `home`.
    pub(crate) fn whole(
        allocation: Allocation,
        len: usize,
        home: &Arc<CudaStream>,
    ) -> Result<Self> {
        let address = allocation.address;
        Ok(Self {
            part: Part::new(Arc::new(allocation), home)?,
            address,
            len,
            element: PhantomData,
        })
    }

    /// Splits it into parts of the given lengths, which must add up to its own.
    ///
    /// Each part is tracked by itself, so that different streams can work on different parts at
    /// once. The memory is freed when the last part is dropped. An error gives the buffer back.
    pub fn split(mut self, lens: &[usize]) -> Result<Vec<Self>, SplitError<T, K>> {
        match self.parts(lens) {
            Ok(parts) => Ok(parts),
            Err(error) => Err(SplitError {
                buffer: Box::new(self),
                error,
            }),
        }
    }

    fn parts(&mut self, lens: &[usize]) -> Result<Vec<Self>> {
        let total = lens
            .iter()
            .fold(0_usize, |total, &len| total.saturating_add(len));
        if total != self.len {
            let reason = format!("`lens` must add up to {}, but adds up to {total}", self.len);
            return Err(Error::invalid("split", reason));
        }
        self.part_mut("split")?;
        // The parts start out with all earlier work ordered before the home stream's.
        let home = self.part.home.clone();
        drop(self.arg_mut(&home)?);
        let mut address = self.address;
        lens.iter()
            .map(|&len| {
                let part = Part::new(self.part.allocation.clone(), &home)?;
                let buffer = Self {
                    part,
                    address,
                    len,
                    element: PhantomData,
                };
                address += (len * size_of::<T>()) as u64;
                Ok(buffer)
            })
            .collect()
    }

    fn part_mut(&mut self, call: &'static str) -> Result<&mut Part> {
        Arc::get_mut(&mut self.part)
            .ok_or_else(|| Error::invalid(call, "a graph uses the buffer; drop the graph first"))
    }

    /// Adds a tie to a buffer that has not been split or captured.
    pub(crate) fn tie(&mut self, tie: Box<dyn Tie>) {
        let part = Arc::get_mut(&mut self.part).expect("no graph has it");
        part.is_tied = true;
        Arc::get_mut(&mut part.allocation)
            .expect("it has one part")
            .ties
            .push(tie);
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        Span {
            part: &self.part,
            address: self.address,
            len: self.len,
        }
    }
}

/// Why [`Buffer::split`] did nothing, with the buffer that it was given.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct SplitError<T, K = Local> {
    /// The buffer, as it was.
    pub buffer: Box<Buffer<T, K>>,
    /// What was wrong.
    pub error: Error,
}

impl<T, K> std::fmt::Debug for SplitError<T, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, K> From<SplitError<T, K>> for Error {
    fn from(refused: SplitError<T, K>) -> Self {
        refused.error
    }
}

impl Comm {
    /// A [`Buffer`] of `len` zeros on this comm's GPU and stream.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.core
            .attend()
            .end(Buffer::zeros(self.stream_ref(), len))
    }

    /// A [`Buffer`] on this comm's GPU and stream, holding a copy of `values`.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.core
            .attend()
            .end(Buffer::from_host(self.stream_ref(), values))
    }
}
