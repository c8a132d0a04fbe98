//! Gradients through collectives.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DeviceLocation, Layout, Result, Shape, Storage, Tensor,
};
use nccl::Op;

use crate::launch::Collective;
use crate::{Error, TensorComm};

/// What the ranks do with a result that is equal on all of them.
///
/// The gradient of an all-reduce or an all-gather depends on this, and the wrong choice trains the
/// wrong model without a sign. So backward through either is an error until
/// [`TensorComm::with_backward`] has made the choice.
///
/// | Forward | `Replicated` | `Summed` |
/// |---|---|---|
/// | `all_reduce` | The gradient as it is | `all_reduce` |
/// | `all_gather` | This rank's part of it | `reduce_scatter` |
///
/// `reduce_scatter`, `all_to_all`, `all_to_all_uneven`, `send_recv` and `fan_out` have one gradient,
/// and need no choice. Reductions must be [`Op::Sum`] or [`Op::Avg`]. `broadcast` has none.
///
/// Most of these gradients are collectives, so all ranks must run backward through the same calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backward {
    /// All go on to compute the same thing, so each gets the whole gradient by itself. This is the
    /// end of a tensor-parallel block.
    Replicated,
    /// Each computes a part of its own, or a loss of its own, and the true loss is the sum of those.
    /// Examples are gathered weights in sharded data parallelism, and a synchronised batch norm.
    Summed,
}

/// A collective in candle's graph.
struct Node {
    comm: TensorComm,
    collective: Collective,
    /// The collective is queued beforehand, where the line that called it is still known.
    result: Mutex<Option<(CudaStorage, Shape)>>,
}

impl TensorComm {
    /// Makes a tensor of `result` that backward can follow to `input`.
    pub(crate) fn join_graph(
        &self,
        collective: Collective,
        input: &Tensor,
        result: CudaStorage,
        shape: Shape,
    ) -> Result<Tensor> {
        if !input.track_op() {
            return Ok(Tensor::from((Storage::Cuda(result), shape)));
        }
        input.apply_op1(Node {
            comm: self.clone(),
            collective,
            result: Mutex::new(Some((result, shape))),
        })
    }
}

impl Node {
    fn choice(&self) -> Result<Backward> {
        let call = self.name();
        Ok(self.comm.backward.ok_or(Error::Ambiguous { call })?)
    }

    /// The derivative of a reduction by one rank's value, applied to `gradient`.
    fn scaled(&self, op: Op, gradient: &Tensor) -> Result<Tensor> {
        match op {
            Op::Sum => Ok(gradient.clone()),
            Op::Avg => gradient / self.comm.size() as f64,
            _ => Err(self.unsupported(", except with `Op::Sum` or `Op::Avg`")),
        }
    }

    fn unsupported(&self, detail: &'static str) -> candle_core::Error {
        let call = self.name();
        Error::NoGradient { call, detail }.into()
    }
}

impl CustomOp1 for Node {
    fn name(&self) -> &'static str {
        self.collective.name()
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Err(Error::NotCuda(DeviceLocation::Cpu).into())
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let result = self.result.lock().ok().and_then(|mut result| result.take());
        Ok(result.expect("a node is applied once"))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        // The choice was about the result, so it must not carry over to second derivatives.
        let mut comm = self.comm.clone();
        comm.backward = None;
        match self.collective.clone() {
            Collective::AllReduce(op) => {
                let gradient = self.scaled(op, gradient)?;
                match self.choice()? {
                    Backward::Replicated => Ok(gradient),
                    Backward::Summed => comm.all_reduce(&gradient, Op::Sum),
                }
            }
            Collective::AllGather => match self.choice()? {
                Backward::Replicated => gradient.get(comm.rank()),
                Backward::Summed => comm.run(Collective::ReduceScatter(Op::Sum), gradient),
            },
            Collective::ReduceScatter(op) => {
                comm.run(Collective::AllGather, &self.scaled(op, gradient)?)
            }
            Collective::AllToAll => comm.run(Collective::AllToAll, gradient),
            Collective::AllToAllUneven { send, recv } => {
                comm.all_to_all_uneven(gradient, &recv, &send)
            }
            Collective::SendRecv { to, from } => comm.send_recv(gradient, from, to),
            Collective::FanOut => comm.all_reduce(gradient, Op::Sum),
            Collective::Broadcast { .. } => Err(self.unsupported("; `detach` its input")),
        }
        .map(Some)
    }
}
