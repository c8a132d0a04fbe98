//! One launch: its parameters, and the leases of its memory.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::Location;

use cudarc::driver::result;
use nccl_host::CallKind;
use smallvec::SmallVec;

use super::Grid;
use super::abi::{RawExtras, RawSlice, RawSpan};
use super::function::Kernel;
use crate::comm::Attendance;
use crate::enqueue::launch_kernel;
use crate::memory::{Lease, Shape, Usage, Writable, byte_size, require_aligned};
use crate::symmetric::{RawDevComm, WindowHandle};
use crate::{
    DevComm, LowLatency, Multimem, Resource, Result, Source, Target, Team, WindowSource,
    WindowTarget,
};

/// The most that any built-in type of CUDA's asks for.
const MOST_ALIGNMENT: usize = 32;

/// Room for a kernel's parameters.
pub struct Scratch<const WORDS: usize>([MaybeUninit<u128>; WORDS]);

impl<const WORDS: usize> Default for Scratch<WORDS> {
    /// All zeros, which is what a parameter gets that the kernel never uses.
    #[inline]
    fn default() -> Self {
        Self([MaybeUninit::new(0); WORDS])
    }
}

/// The C++ type that memory is passed as.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    /// `nccl_rs::Span<T>`.
    Span,
    /// `nccl_rs::Slice<T>`.
    Slice,
    /// `ncclSymPtr<T>`.
    SymPtr,
    /// `ncclWindow_t`.
    Window,
    /// `T*`.
    Pointer,
}

/// A launch whose arguments are being filled in.
///
/// Each `unsafe` method needs `slot` to be an argument of the kernel's of the type that it writes.
pub struct Call<'a> {
    kernel: &'a Kernel,
    grid: Grid<'a>,
    usage: Usage<'a>,
    scratch: &'a mut [MaybeUninit<u128>],
    leases: SmallVec<[Lease<'a>; 6]>,
    attendance: Option<Attendance<'a>>,
}

/// Something that a comm or a devcomm hands out for kernels.
pub trait Handle: Copy {
    /// Its C++ form.
    type Raw: Copy;

    /// That form, or why this launch cannot have it.
    fn raw(self, dev: &DevComm, blocks: u32) -> Result<Self::Raw, String>;
}

impl Kernel {
    /// Checks the grid and the stream, and begins a launch.
    #[inline]
    pub fn call<'a, const WORDS: usize>(
        &'a self,
        grid: Grid<'a>,
        scratch: &'a mut Scratch<WORDS>,
    ) -> Result<Call<'a>> {
        let comm = self.dev.comm();
        let attendance = Some(comm.core.attend());
        let usage = Usage::new(
            self.name,
            &comm.core,
            grid.stream.unwrap_or(comm.stream_ref()),
        )?;
        self.check(&grid)?;
        Ok(Call {
            kernel: self,
            grid,
            usage,
            scratch: &mut scratch.0,
            leases: SmallVec::new(),
            attendance,
        })
    }
}

#[allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "the type's documentation covers them all"
)]
impl<'a> Call<'a> {
    #[inline]
    fn put<T: Copy>(&mut self, slot: usize, skip: usize, value: T) {
        let offset = self.kernel.frame.slots[slot] + skip;
        assert!(offset + size_of::<T>() <= size_of_val(self.scratch));
        // SAFETY: the range was just checked, and the scratch space may hold any bytes.
        unsafe {
            self.scratch
                .as_mut_ptr()
                .byte_add(offset)
                .cast::<T>()
                .write_unaligned(value)
        }
    }

    #[inline]
    pub unsafe fn value<T: Copy>(&mut self, slot: usize, value: T) {
        self.put(slot, 0, value);
    }

    #[inline]
    pub unsafe fn comm(&mut self, slot: usize) {
        self.put(slot, 0, self.kernel.extras);
        self.put_comm(slot, size_of::<RawExtras>());
    }

    #[inline]
    pub unsafe fn bare_comm(&mut self, slot: usize) {
        self.put_comm(slot, 0);
    }

    #[inline]
    fn put_comm(&mut self, slot: usize, skip: usize) {
        match &self.kernel.dev.parts().made.raw {
            RawDevComm::V2_28(raw) => self.put(slot, skip, *raw),
            RawDevComm::V2_32(raw) => self.put(slot, skip, *raw),
        }
    }

    #[inline]
    pub unsafe fn handle(
        &mut self,
        slot: usize,
        argument: &'static str,
        handle: impl Handle,
    ) -> Result<()> {
        let raw = handle.raw(&self.kernel.dev, self.grid.blocks());
        self.put(
            slot,
            0,
            raw.map_err(|reason| self.kernel.refuse(format!("`{argument}` {reason}")))?,
        );
        Ok(())
    }

    #[inline]
    pub unsafe fn read(&mut self, argument: Argument, memory: &'a impl Source) -> Result<()> {
        self.memory(
            argument,
            memory.nccl_shape(),
            None,
            memory.nccl_read(self.usage, argument.name)?,
        )
    }

    #[inline]
    pub unsafe fn write(&mut self, argument: Argument, memory: &'a mut impl Target) -> Result<()> {
        self.memory(
            argument,
            memory.nccl_shape(),
            None,
            memory.nccl_write(self.usage, argument.name)?,
        )
    }

    #[inline]
    pub unsafe fn read_window(
        &mut self,
        argument: Argument,
        memory: &'a impl WindowSource,
    ) -> Result<()> {
        let window = memory.nccl_window(self.usage);
        self.memory(
            argument,
            memory.nccl_shape(),
            window,
            memory.nccl_read(self.usage, argument.name)?,
        )
    }

    #[inline]
    pub unsafe fn write_window(
        &mut self,
        argument: Argument,
        memory: &'a mut impl WindowTarget,
    ) -> Result<()> {
        let window = memory.nccl_window(self.usage);
        self.memory(
            argument,
            memory.nccl_shape(),
            window,
            memory.nccl_write(self.usage, argument.name)?,
        )
    }

    #[inline(always)]
    fn memory(
        &mut self,
        argument: Argument,
        shape: Shape,
        window: Option<WindowHandle>,
        lease: Lease<'a>,
    ) -> Result<()> {
        let Argument {
            slot,
            name,
            form,
            element_size,
        } = argument;
        let (call, address) = (self.kernel.name, lease.address);
        self.leases.push(lease);
        // The compiler does not say how a struct is aligned, but that divides its size.
        let alignment = MOST_ALIGNMENT.min(1 << element_size.trailing_zeros());
        require_aligned(call, name, address, alignment)?;
        let size = (byte_size(call, name, shape.len, shape.dtype.size())? / element_size) as u64;
        let local = RawSlice {
            data: address,
            size,
            reporter: self.kernel.extras.patience.reporter,
        };
        match (form, window) {
            (Form::Pointer, _) => self.put(slot, 0, address),
            (Form::Slice, _) => self.put(slot, 0, local),
            (_, None) => {
                return Err(self
                    .kernel
                    .refuse(format!("`{name}` lies in a window of another comm")));
            }
            (Form::Window, Some(WindowHandle { raw, offset: 0, .. })) => self.put(slot, 0, raw),
            (Form::Window, Some(WindowHandle { offset, .. })) => {
                let reason = format!(
                    "`{name}` is an ncclWindow_t, so it must start where its window does, not {offset} bytes in"
                );
                return Err(self.kernel.refuse(reason));
            }
            (Form::SymPtr, Some(WindowHandle { raw, offset, .. })) => {
                self.put(slot, 0, [raw, offset])
            }
            (
                Form::Span,
                Some(WindowHandle {
                    raw: window,
                    offset,
                    first,
                    stride_4g,
                }),
            ) => {
                let lsa = self.kernel.dev.parts().lsa;
                let (lsa_rank, lsa_size) = (lsa.rank() as u32, lsa.size() as u32);
                self.put(
                    slot,
                    0,
                    RawSpan {
                        local,
                        window,
                        offset,
                        first,
                        stride_4g,
                        lsa_rank,
                        lsa_size,
                    },
                );
            }
        }
        Ok(())
    }

    /// Every slot must have been filled, and the kernel must be sound for these arguments.
    #[inline]
    #[track_caller]
    pub unsafe fn launch(&mut self) -> Result<()> {
        let (kernel, usage, config) = (self.kernel, self.usage, self.grid.config);
        let scratch = self.scratch.as_mut_ptr();
        let starts = kernel.frame.parameters.iter();
        let mut parameters: SmallVec<[*mut c_void; 32]> = starts
            .map(|&start| scratch.wrapping_byte_add(start).cast())
            .collect();
        let mut order = kernel.dev.order();
        let in_order = order.nccl_write(usage, "dev")?;
        let call = nccl_host::Call::bare(CallKind::Kernel, 0, Location::caller());
        let launched = launch_kernel(usage, &call, || {
            let (grid, block, stream) =
                (config.grid_dim, config.block_dim, usage.stream.cu_stream());
            // SAFETY: the caller's promise. The driver copies the parameters, and the leases keep the
            // memory and the devcomm until the stream has run the kernel.
            unsafe {
                result::launch_kernel(
                    kernel.function(),
                    grid,
                    block,
                    config.shared_mem_bytes,
                    stream,
                    &mut parameters,
                )
            }
        });
        drop(in_order);
        self.leases.clear();
        self.attendance
            .take()
            .into_iter()
            .fold(launched, |result, attendance| attendance.end(result))
    }
}

/// A kernel's parameter that takes memory.
#[derive(Clone, Copy, Debug)]
pub struct Argument {
    /// Its index in the frame's slots.
    pub slot: usize,
    /// Its name in the launcher.
    pub name: &'static str,
    /// Its C++ type.
    pub form: Form,
    /// The size of that type's `T`.
    pub element_size: usize,
}

#[inline]
fn require_owner(owner: &DevComm, dev: &DevComm) -> Result<(), String> {
    if std::ptr::eq(owner.parts(), dev.parts()) {
        Ok(())
    } else {
        Err("belongs to another devcomm".to_owned())
    }
}

impl Handle for Resource<'_> {
    type Raw = [u64; 2];

    #[inline]
    fn raw(self, dev: &DevComm, _: u32) -> Result<Self::Raw, String> {
        require_owner(self.dev, dev).map(|()| [self.bytes as u64, self.handle.into()])
    }
}

impl Handle for Multimem<'_> {
    type Raw = u64;

    #[inline]
    fn raw(self, dev: &DevComm, _: u32) -> Result<Self::Raw, String> {
        require_owner(self.dev, dev).map(|()| self.base)
    }
}

impl Handle for LowLatency<'_> {
    type Raw = [u32; 2];

    #[inline]
    fn raw(self, dev: &DevComm, blocks: u32) -> Result<Self::Raw, String> {
        if blocks > self.blocks {
            return Err(format!(
                "has room for {} blocks, but the grid has {blocks}",
                self.blocks
            ));
        }
        require_owner(self.dev, dev).map(|()| [self.handle, self.slots])
    }
}

impl Handle for Team {
    type Raw = Self;

    /// Another comm's team, or another rank's, could name ranks that this comm lacks.
    #[inline]
    fn raw(self, dev: &DevComm, _: u32) -> Result<Self, String> {
        let (rank, size) = (dev.comm().rank(), dev.comm().size());
        let (below, above) = (
            self.rank() * self.stride(),
            (self.size() - 1 - self.rank()) * self.stride(),
        );
        if below <= rank && rank + above < size {
            Ok(self)
        } else {
            Err(format!("is no team of rank {rank} of {size}"))
        }
    }
}
