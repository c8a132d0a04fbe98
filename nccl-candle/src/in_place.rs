//! The calls that overwrite a tensor.

use candle_core::{Result, Tensor};
use nccl::Op;

use crate::error::from_nccl;
use crate::launch::fastest;
use crate::storage::{view_mut, with_element, write};
use crate::{Error, TensorComm};

/// # In place
///
/// These allocate nothing. The tensor must be contiguous, and every tensor that shares those
/// elements changes with it, as with [`Var::set`](candle_core::Var::set). A variable may be
/// overwritten, but a result that was computed from one may not: backward would not know.
impl TensorComm {
    /// An [`all_reduce`](Self::all_reduce) whose result replaces its input.
    pub fn all_reduce_in_place(&self, tensor: &Tensor, op: Op) -> Result<()> {
        const CALL: &str = "all_reduce_in_place";
        self.require_writable(CALL, tensor)?;
        write(CALL, tensor, |storage, layout| {
            with_element!(CALL, tensor.dtype(), T => {
                let mut values = view_mut::<T>(CALL, storage, layout)?;
                fastest!(self, all_reduce_in_place(&mut values, op)).map_err(from_nccl)
            })
        })
    }

    /// Overwrites the other ranks' tensors with the root's.
    #[doc(alias = "ncclBcast")]
    pub fn broadcast_in_place(&self, tensor: &Tensor, root: usize) -> Result<()> {
        const CALL: &str = "broadcast_in_place";
        self.require_writable(CALL, tensor)?;
        write(CALL, tensor, |storage, layout| {
            with_element!(CALL, tensor.dtype(), T => {
                let mut values = view_mut::<T>(CALL, storage, layout)?;
                self.place().broadcast_in_place(&mut values, root).map_err(from_nccl)
            })
        })
    }

    pub(crate) fn require_writable(&self, call: &'static str, tensor: &Tensor) -> Result<()> {
        self.require_device(call, tensor)?;
        if tensor.track_op() && !tensor.is_variable() {
            return Err(Error::Tracked { call }.into());
        }
        if !tensor.is_contiguous() {
            return Err(Error::Strided { call }.into());
        }
        Ok(())
    }
}
