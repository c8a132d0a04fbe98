//! The calls that leave their input alone.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Shape, Storage, Tensor};
use nccl::Op;

use crate::error::from_nccl;
use crate::launch::Collective;
use crate::storage::{view, with_element};
use crate::{Error, TensorComm};

/// # Collectives
///
/// A contiguous tensor is read where it lies, at any offset; any other is copied first. The ranks'
/// types and numbers of elements are compared, but not their shapes. [`Backward`](crate::Backward)
/// lists the gradients.
impl TensorComm {
    /// Combines all ranks' tensors element by element.
    #[track_caller]
    #[doc(alias = "ncclAllReduce")]
    pub fn all_reduce(&self, tensor: &Tensor, op: Op) -> Result<Tensor> {
        self.run(Collective::AllReduce(op), tensor)
    }

    /// The root's tensor. Only the shape and type of the others' matter.
    #[track_caller]
    #[doc(alias = "ncclBroadcast")]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        self.run(Collective::Broadcast { root }, tensor)
    }

    /// Concatenates all ranks' tensors along `dim`, in rank order. That takes a copy unless all
    /// dimensions before `dim` are 1.
    #[track_caller]
    #[doc(alias = "ncclAllGather")]
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let dim = dim.to_index(tensor.shape(), "all_gather")?;
        join(&self.run(Collective::AllGather, tensor)?, dim)
    }

    /// Combines all ranks' tensors, cuts the result evenly along `dim`, and returns this rank's
    /// part. That takes a copy unless all dimensions before `dim` are 1.
    #[track_caller]
    #[doc(alias = "ncclReduceScatter")]
    pub fn reduce_scatter(&self, tensor: &Tensor, op: Op, dim: impl Dim) -> Result<Tensor> {
        let parts = self.cut("reduce_scatter", tensor, dim)?;
        self.run(Collective::ReduceScatter(op), &parts)
    }

    /// Cuts the tensor evenly along `cut`, sends part `i` to rank `i`, and concatenates what
    /// arrives along `join`. With both 0, nothing is copied.
    #[track_caller]
    #[doc(alias = "ncclAlltoAll")]
    pub fn all_to_all(&self, tensor: &Tensor, cut: impl Dim, join: impl Dim) -> Result<Tensor> {
        let dim = join.to_index(tensor.shape(), "all_to_all")?;
        let parts = self.cut("all_to_all", tensor, cut)?;
        self::join(&self.run(Collective::AllToAll, &parts)?, dim)
    }

    /// Sends `send_rows[i]` slices of the first dimension to rank `i`, and receives `recv_rows[i]`
    /// from it, both in rank order. [`Comm::exchange`](nccl::Comm::exchange) can share the counts.
    #[track_caller]
    #[doc(alias = "alltoallv")]
    pub fn all_to_all_uneven(
        &self,
        tensor: &Tensor,
        send_rows: &[usize],
        recv_rows: &[usize],
    ) -> Result<Tensor> {
        0.to_index(tensor.shape(), "all_to_all_uneven")?;
        let (send, recv) = (send_rows.to_vec(), recv_rows.to_vec());
        self.run(Collective::AllToAllUneven { send, recv }, tensor)
    }

    /// Sends the tensor to rank `to` while it receives one of the same shape from rank `from`, as
    /// each rank of a ring does.
    pub fn send_recv(&self, tensor: &Tensor, to: usize, from: usize) -> Result<Tensor> {
        self.run(Collective::SendRecv { to, from }, tensor)
    }

    /// Marks where a tensor that is equal on all ranks enters work that they divide, such as a
    /// column-parallel layer. The values stay as they are, and backward sums the ranks' gradients.
    pub fn fan_out(&self, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.track_op() {
            self.require_device("fan_out", tensor)?;
            return Ok(tensor.clone());
        }
        self.run(Collective::FanOut, tensor)
    }

    /// Sends the tensor to `peer`. The stream waits for it to be received, so ranks that send to
    /// each other need [`send_recv`](Self::send_recv).
    ///
    /// No gradient comes back, so a tensor that tracks them is refused.
    #[track_caller]
    #[doc(alias = "ncclSend")]
    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        const CALL: &str = "send";
        self.require_device(CALL, tensor)?;
        if tensor.track_op() {
            return Err(Error::Tracked { call: CALL }.into());
        }
        let tensor = tensor.contiguous()?;
        with_element!(CALL, tensor.dtype(), T => {
            let queued = {
                let (storage, layout) = tensor.storage_and_layout();
                self.place().send(&view::<T>(CALL, &storage, layout)?, peer)
            };
            queued.map_err(from_nccl).and(self.protect::<T>(CALL, &tensor))
        })
    }

    /// The tensor that `peer` sends.
    #[track_caller]
    #[doc(alias = "ncclRecv")]
    pub fn recv(&self, shape: impl Into<Shape>, dtype: DType, peer: usize) -> Result<Tensor> {
        const CALL: &str = "recv";
        let shape = shape.into();
        with_element!(CALL, dtype, T => {
            let mut result = self.room::<T>(CALL, &shape)?;
            self.place().recv(&mut result, peer).map_err(from_nccl)?;
            Ok(Tensor::from((Storage::Cuda(self.wrap(result)), shape)))
        })
    }

    /// Stacks the ranks' parts of `dim` along a new first dimension.
    fn cut(&self, call: &'static str, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let (shape, size) = (tensor.shape(), self.size());
        let dim = dim.to_index(shape, call)?;
        let mut dims = tensor.dims().to_vec();
        if !dims[dim].is_multiple_of(size) {
            let shape = shape.clone();
            return Err(Error::Indivisible {
                call,
                shape,
                dim,
                size,
            }
            .into());
        }
        dims[dim] /= size;
        dims.insert(dim, size);
        move_dim(&tensor.reshape(dims)?, dim, 0)
    }
}

/// Concatenates a stack of parts along their dimension `dim`.
fn join(parts: &Tensor, dim: usize) -> Result<Tensor> {
    let mut dims = parts.dims().to_vec();
    let count = dims.remove(0);
    dims[dim] *= count;
    move_dim(parts, 0, dim)?.reshape(dims)
}

fn move_dim(tensor: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let mut order: Vec<usize> = (0..tensor.rank()).filter(|&dim| dim != from).collect();
    order.insert(to, from);
    tensor.permute(order)
}
