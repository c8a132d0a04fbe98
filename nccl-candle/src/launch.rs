//! Queueing a collective that reads tensors and fills new ones.

use std::collections::BTreeMap;

use candle_core::{CudaStorage, Result, Shape, Storage, Tensor};
use nccl::Op;
use nccl::cudarc::driver::{CudaSlice, CudaView};

use crate::TensorComm;
use crate::error::from_nccl;
use crate::storage::{Element, view, with_element};

/// An operation from one tensor to a new one. `n` is the number of ranks.
#[derive(Clone, Debug)]
pub(crate) enum Collective {
    AllReduce(Op),
    Broadcast {
        root: usize,
    },
    /// From `[..]` to `[n, ..]`.
    AllGather,
    /// From `[n, ..]` to `[..]`.
    ReduceScatter(Op),
    /// From `[n, ..]` to `[n, ..]`.
    AllToAll,
    /// The counts are of rows: slices along the first dimension.
    AllToAllUneven {
        send: Vec<usize>,
        recv: Vec<usize>,
    },
    SendRecv {
        to: usize,
        from: usize,
    },
    /// A copy, whose only purpose is its gradient.
    FanOut,
}

impl Collective {
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Broadcast { .. } => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::AllToAllUneven { .. } => "all_to_all_uneven",
            Self::SendRecv { .. } => "send_recv",
            Self::FanOut => "fan_out",
        }
    }

    fn result_shape(&self, input: &[usize], size: usize) -> Shape {
        match self {
            Self::AllGather => [&[size], input].concat().into(),
            Self::ReduceScatter(_) => input[1..].into(),
            Self::AllToAllUneven { recv, .. } => {
                let rows = recv.iter().copied().fold(0, usize::saturating_add);
                [&[rows], &input[1..]].concat().into()
            }
            _ => input.into(),
        }
    }
}

/// Makes a call that both a comm and its low-latency kernels have.
macro_rules! fastest {
    ($comm:expr, $method:ident($($argument:expr),*)) => {
        match $comm.fast() {
            Some(fast) => fast.on($comm.place()).$method($($argument),*),
            None => $comm.place().$method($($argument),*),
        }
    };
}
pub(crate) use fastest;

impl TensorComm {
    #[track_caller]
    pub(crate) fn run(&self, collective: Collective, input: &Tensor) -> Result<Tensor> {
        let call = collective.name();
        self.require_device(call, input)?;
        let shape = collective.result_shape(input.dims(), self.size());
        let result = with_element!(call, input.dtype(), T => {
            self.fill::<T>(&collective, &input.detach().contiguous()?, &shape)
        })?;
        self.join_graph(collective, input, result, shape)
    }

    #[track_caller]
    fn fill<T: Element>(
        &self,
        collective: &Collective,
        input: &Tensor,
        shape: &Shape,
    ) -> Result<CudaStorage> {
        let call = collective.name();
        let mut result = self.room::<T>(call, shape)?;
        let queued = {
            let (storage, layout) = input.storage_and_layout();
            let send = view(call, &storage, layout)?;
            self.queue(collective, &send, &mut result, input.dims())
        };
        // A call that reports a failure may have been queued all the same.
        let protected = self.protect::<T>(call, input);
        queued.map_err(from_nccl).and(protected)?;
        Ok(self.wrap(result))
    }

    #[track_caller]
    fn queue<T: Element>(
        &self,
        collective: &Collective,
        send: &CudaView<'_, T>,
        recv: &mut CudaSlice<T>,
        dims: &[usize],
    ) -> nccl::Result<()> {
        match collective {
            Collective::AllReduce(op) => fastest!(self, all_reduce(send, recv, *op)),
            Collective::Broadcast { root } => self.place().broadcast(send, recv, *root),
            Collective::AllGather => fastest!(self, all_gather(send, recv)),
            Collective::ReduceScatter(op) => fastest!(self, reduce_scatter(send, recv, *op)),
            Collective::AllToAll => fastest!(self, all_to_all(send, recv)),
            Collective::AllToAllUneven {
                send: sent,
                recv: received,
            } => {
                let row: usize = dims[1..].iter().product();
                let counts = |rows: &[usize]| -> Vec<usize> {
                    rows.iter().map(|rows| rows.saturating_mul(row)).collect()
                };
                self.place()
                    .all_to_all_uneven(send, &counts(sent), recv, &counts(received))
            }
            Collective::SendRecv { to, from } => self.place().send_recv(send, *to, recv, *from),
            Collective::FanOut => Ok(self.stream().memcpy_dtod(send, recv)?),
        }
    }

    /// All-reduces contiguous tensors of one type as one group, which NCCL fuses.
    pub(crate) fn all_reduce_together<T: Element>(
        &self,
        call: &'static str,
        inputs: &[Tensor],
        op: Op,
    ) -> Result<Vec<Tensor>> {
        let mut results = inputs
            .iter()
            .map(|input| self.room::<T>(call, input.shape()))
            .collect::<Result<Vec<_>>>()?;
        let queued = {
            // Tensors may share a storage, whose lock must not be taken twice.
            let key = |input: &Tensor| std::ptr::from_ref::<Storage>(&input.storage_and_layout().0);
            let keys: Vec<_> = inputs.iter().map(key).collect();
            let distinct: BTreeMap<_, _> = keys.iter().zip(inputs).collect();
            let locked: BTreeMap<_, _> = distinct
                .into_iter()
                .map(|(key, input)| (key, input.storage_and_layout().0))
                .collect();
            let views = keys
                .iter()
                .zip(inputs)
                .map(|(key, input)| view::<T>(call, &locked[key], input.layout()))
                .collect::<Result<Vec<_>>>()?;
            let mut pairs = views.iter().zip(&mut results);
            nccl::group(|g| {
                pairs.try_for_each(|(send, recv)| g.on(self.place()).all_reduce(send, recv, op))
            })
        };
        let protected = inputs
            .iter()
            .try_for_each(|input| self.protect::<T>(call, input));
        queued.map_err(from_nccl).and(protected)?;
        let tensor = |(result, input): (_, &Tensor)| {
            Tensor::from((Storage::Cuda(self.wrap(result)), input.shape()))
        };
        Ok(results.into_iter().zip(inputs).map(tensor).collect())
    }
}
