//! A framework's tensors in miniature, with an allocator that learns when streams are done with them.

use std::sync::{Arc, Mutex};

use nccl::cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, result};
use nccl::{Access, DType, DeviceMemory, Dynamic};

struct Block {
    memory: CudaSlice<u8>,
    address: u64,
    /// The end of each use, with what it did.
    uses: Mutex<Vec<(CudaEvent, Access)>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        for (event, _) in self.uses.lock().unwrap().iter() {
            self.memory.stream().wait(event).unwrap();
        }
    }
}

/// A handle to GPU memory. Clones and ranges share it, which the borrow checker cannot see.
#[derive(Clone)]
pub struct Tensor {
    block: Arc<Block>,
    /// The type of its elements.
    pub dtype: DType,
    /// Where it starts in its block, in bytes.
    pub offset: usize,
    /// The number of its elements.
    pub len: usize,
    /// The GPU that it claims to be on.
    pub device: usize,
}

impl Tensor {
    /// A tensor that holds `bytes`.
    pub fn new(stream: &Arc<CudaStream>, dtype: DType, bytes: &[u8]) -> Self {
        let memory = stream.clone_htod(bytes).unwrap();
        let address = memory.device_ptr(stream).0;
        let uses = Mutex::new(vec![(stream.record_event(None).unwrap(), Access::Write)]);
        let device = stream.context().ordinal();
        Self {
            block: Arc::new(Block {
                memory,
                address,
                uses,
            }),
            dtype,
            offset: 0,
            len: bytes.len() / dtype.size(),
            device,
        }
    }

    /// `len` of its elements from `start` on.
    pub fn narrow(&self, start: usize, len: usize) -> Self {
        Self {
            offset: self.offset + start * self.dtype.size(),
            len,
            ..self.clone()
        }
    }

    /// All the bytes of its block, once every use has ended.
    pub fn block_bytes(&self) -> Vec<u8> {
        let stream = self.block.memory.stream();
        self.acquire(stream, Access::Read).unwrap();
        let mut bytes = vec![0; self.block.memory.len()];
        // SAFETY: the block is that long, and a copy to pageable memory has finished when it returns.
        unsafe { result::memcpy_dtoh_async(&mut bytes, self.block.address, stream.cu_stream()) }
            .unwrap();
        bytes
    }

    /// For each release so far, what the use did and whether its stream has finished it.
    pub fn releases(&self) -> Vec<(Access, bool)> {
        self.block.uses.lock().unwrap()[1..]
            .iter()
            .map(|(event, access)| (*access, event.is_complete()))
            .collect()
    }
}

// SAFETY: tests keep a tensor within its block, or expect it to be refused; a block is freed only
// after the events of all its releases.
unsafe impl DeviceMemory for Tensor {
    type Element = Dynamic;

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn address(&self) -> u64 {
        self.block.address + self.offset as u64
    }

    fn len(&self) -> usize {
        self.len
    }

    fn device(&self) -> usize {
        self.device
    }

    fn acquire(&self, stream: &Arc<CudaStream>, _: Access) -> nccl::Result<()> {
        Ok(self
            .block
            .uses
            .lock()
            .unwrap()
            .iter()
            .try_for_each(|(event, _)| stream.wait(event))?)
    }

    fn release(&self, stream: &Arc<CudaStream>, access: Access) {
        self.block
            .uses
            .lock()
            .unwrap()
            .push((stream.record_event(None).unwrap(), access));
    }
}
