//! Keeping the copies of a model equal while each rank trains on its own data.

use std::collections::{BTreeMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use nccl::Op;
use sha2::{Digest, Sha256};

use crate::error::from_nccl;
use crate::storage::with_element;
use crate::{Error, TensorComm};

/// A launch's inputs and results exist side by side, so this bounds the extra memory.
const LAUNCH_BYTES: usize = 256 << 20;
const LAUNCH_TENSORS: usize = 256;

/// Averages the gradients of a model that every rank holds.
///
/// ```no_run
/// # use candle_nn::Optimizer;
/// # fn train(comm: nccl_candle::TensorComm, variables: candle_nn::VarMap,
/// #     mut optimizer: candle_nn::SGD, loss: candle_core::Tensor) -> candle_core::Result<()> {
/// let named = variables.data().lock().unwrap().clone();
/// let replicas = nccl_candle::DataParallel::new(&comm, named)?;
/// // In each step:
/// optimizer.step(&replicas.backward(&loss)?)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct DataParallel {
    comm: TensorComm,
    /// By type and then by name, which is the same order on all ranks.
    parameters: Vec<Parameter>,
    /// Of the parameters' descriptions. Ranks that confuse two models differ in it.
    fingerprint: [u8; 32],
}

#[derive(Debug)]
struct Parameter {
    name: String,
    variable: Var,
}

impl Parameter {
    fn describe(&self) -> String {
        format!("`{}` ({})", self.name, describe(&self.variable))
    }

    fn bytes(&self) -> usize {
        self.variable.elem_count() * self.variable.dtype().size_in_bytes()
    }
}

fn describe(tensor: &Tensor) -> String {
    format!("{:?} x {}", tensor.dims(), tensor.dtype().as_str())
}

impl DataParallel {
    /// Checks that all ranks have the same parameters, and gives them the values of the first rank
    /// that is no [newcomer](nccl::Comm::newcomers): as a rule, rank 0. All ranks must call it.
    ///
    /// Parameters are matched by name and may come in any order: that of `VarMap::all_vars` differs
    /// from one process to the next. One that has several names is averaged once.
    #[track_caller]
    pub fn new(
        comm: &TensorComm,
        parameters: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<Self> {
        const CALL: &str = "DataParallel::new";
        let mut named = BTreeMap::new();
        for (name, variable) in parameters {
            let name = name.into();
            comm.require_writable(CALL, &variable)?;
            if named.insert(name.clone(), variable).is_some() {
                return Err(Error::DuplicateName(name).into());
            }
        }
        let mut seen = HashSet::new();
        let mut parameters: Vec<_> = named
            .into_iter()
            .filter(|(_, variable)| seen.insert(variable.id()))
            .map(|(name, variable)| Parameter { name, variable })
            .collect();
        parameters.sort_by_key(|parameter| parameter.variable.dtype().as_str());
        let replicas = Self {
            comm: comm.clone(),
            fingerprint: agree(comm, &parameters)?,
            parameters,
        };
        let is_veteran = |rank: &usize| !comm.nccl().newcomers().contains(rank);
        replicas.broadcast((0..comm.size()).find(is_veteran).unwrap_or(0))?;
        Ok(replicas)
    }

    /// Gives all ranks the root's values of the parameters, as after it has loaded a checkpoint.
    pub fn broadcast(&self, root: usize) -> Result<()> {
        self.parameters
            .iter()
            .try_for_each(|parameter| self.comm.broadcast_in_place(&parameter.variable, root))
    }

    /// `loss.backward()`, then [`average`](Self::average).
    #[track_caller]
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let mut gradients = loss.backward()?;
        self.average(&mut gradients)?;
        Ok(gradients)
    }

    /// Replaces each parameter's gradient with its mean over all ranks. All ranks must call it.
    ///
    /// A rank that has no gradient for a parameter counts as zero. Where no rank has one there is
    /// still none, so optimisers leave that parameter alone, as in one process. To learn which is
    /// which, it waits until all ranks have called it, though not for their GPUs.
    #[track_caller]
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        let mut rest = &self.used_anywhere(gradients)?[..];
        while !rest.is_empty() {
            let launch;
            (launch, rest) = rest.split_at(launch_len(rest));
            self.average_together(launch, gradients)?;
        }
        Ok(())
    }

    #[track_caller]
    fn used_anywhere(&self, gradients: &GradStore) -> Result<Vec<&Parameter>> {
        let mut used = vec![0_u8; self.parameters.len().div_ceil(8)];
        for (index, parameter) in self.parameters.iter().enumerate() {
            let variable = &parameter.variable;
            let Some(gradient) = gradients.get(variable) else {
                continue;
            };
            self.comm.require_device("average", gradient)?;
            if (gradient.shape(), gradient.dtype()) != (variable.shape(), variable.dtype()) {
                let (parameter, actual) = (parameter.describe(), describe(gradient));
                return Err(Error::Gradient { parameter, actual }.into());
            }
            used[index / 8] |= 1 << (index % 8);
        }
        let message = [&self.fingerprint[..], &used].concat();
        let messages = self.comm.nccl().exchange(&message).map_err(from_nccl)?;
        for (rank, message) in messages.iter().enumerate() {
            let theirs = message.strip_prefix(&self.fingerprint);
            for (used, theirs) in used
                .iter_mut()
                .zip(theirs.ok_or(Error::OutOfStep { rank })?)
            {
                *used |= theirs;
            }
        }
        let parameters = self.parameters.iter().enumerate();
        Ok(parameters
            .filter(|(index, _)| used[index / 8] & (1 << (index % 8)) != 0)
            .map(|(_, parameter)| parameter)
            .collect())
    }

    fn average_together(&self, parameters: &[&Parameter], gradients: &mut GradStore) -> Result<()> {
        const CALL: &str = "average";
        let mine = parameters
            .iter()
            .map(|parameter| match gradients.get(&parameter.variable) {
                Some(gradient) => gradient.detach().contiguous(),
                None => parameter.variable.zeros_like(),
            })
            .collect::<Result<Vec<_>>>()?;
        let means = with_element!(CALL, mine[0].dtype(), T => {
            self.comm.all_reduce_together::<T>(CALL, &mine, Op::Avg)
        })?;
        for (parameter, mean) in parameters.iter().zip(means) {
            gradients.insert(&parameter.variable, mean);
        }
        Ok(())
    }
}

/// How many of the first parameters go into one launch: at least one.
fn launch_len(parameters: &[&Parameter]) -> usize {
    let dtype = parameters[0].variable.dtype();
    let mut bytes = 0;
    let fits = |parameter: &&&Parameter| {
        bytes += parameter.bytes();
        bytes <= LAUNCH_BYTES && parameter.variable.dtype() == dtype
    };
    let launch = parameters.iter().take(LAUNCH_TENSORS).take_while(fits);
    launch.count().max(1)
}

/// The fingerprint of the parameters, or on every rank an error that shows where ranks differ.
#[track_caller]
fn agree(comm: &TensorComm, parameters: &[Parameter]) -> Result<[u8; 32]> {
    let exchange = |bytes: &[u8]| comm.nccl().exchange(bytes).map_err(from_nccl);
    let descriptions: Vec<_> = parameters.iter().map(Parameter::describe).collect();
    let fingerprint: [u8; 32] = Sha256::digest(descriptions.join("\n")).into();
    let all = exchange(&fingerprint)?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else {
        return Ok(fingerprint);
    };
    // Whole lists from all ranks could pass the limit of an exchange, so they go one by one.
    const END: &[u8] = b"no more";
    let mine = descriptions.iter().map(String::as_bytes);
    for description in mine.chain(std::iter::repeat(END)) {
        let all = exchange(description)?;
        if all[0] != all[rank] || all[0] == END {
            let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]).into());
            return Err(Error::Parameters { first, rank, other }.into());
        }
    }
    unreachable!("`repeat` has no end")
}
