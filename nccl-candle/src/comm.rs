//! Making a comm for a candle device, waiting for it and reading its results.

use std::fmt;
use std::sync::Arc;

use candle_core::{CudaDevice, Device, Result, Tensor};
use nccl::cudarc::driver::CudaStream;
use nccl::{Comm, Config, OnStream};
use nccl_fast::{Fast, Options};

use crate::error::from_nccl;
use crate::storage::{view, with_element};
use crate::{Backward, Error};

/// One rank's end of a communicator, for the tensors of one candle [`Device`].
///
/// Clones are cheap and share the comm, so each layer of a model can hold one. Collectives queue
/// their work and return: [`wait`](Self::wait) and [`to_cpu`](Self::to_cpu) say whether it succeeded.
#[derive(Clone)]
pub struct TensorComm {
    shared: Arc<Shared>,
    fast: Option<Fast>,
    pub(crate) backward: Option<Backward>,
}

struct Shared {
    comm: Comm,
    device: Device,
    cuda: CudaDevice,
    stream: Arc<CudaStream>,
}

/// The settings that make a comm fit `device`. Add your own, pass them to any of [`Comm`]'s
/// constructors, and give the result to [`TensorComm::new`].
pub fn config(device: &Device) -> Result<Config> {
    Ok(Config::new().context(cuda(device)?.cuda_stream().context().clone()))
}

fn cuda(device: &Device) -> Result<&CudaDevice> {
    match device {
        Device::Cuda(cuda) => Ok(cuda),
        _ => Err(Error::NotCuda(device.location()).into()),
    }
}

impl TensorComm {
    /// Picks this rank's GPU and joins the job that started this process, as [`Comm::from_env`]
    /// does. Make the tensors on its [`device`](Self::device), which has one stream for all threads.
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        let visible = nccl::device_count().map_err(from_nccl)?;
        let placement = nccl_host::Placement::from_env().map_err(from_nccl)?;
        let device = Device::new_cuda_with_stream(placement.device(visible))?;
        let comm = Comm::from_env_with(&config(&device)?).map_err(from_nccl)?;
        Self::new(comm, &device)
    }

    /// Takes a comm that was made with this device's [`config`], or split, shrunk or recovered from
    /// one that was.
    ///
    /// Prefer a device of `Device::new_cuda_with_stream`. One of `Device::new_cuda` has a stream for
    /// each thread, and a thread that has used it must call [`wait`](Self::wait) before it ends:
    /// CUDA's driver can hang a thread that ends while its stream waits for another's work.
    pub fn new(comm: Comm, device: &Device) -> Result<Self> {
        let cuda = cuda(device)?.clone();
        let stream = cuda.cuda_stream();
        if !Arc::ptr_eq(stream.context(), comm.context()) {
            return Err(Error::OtherContext.into());
        }
        Ok(Self {
            shared: Arc::new(Shared {
                comm,
                device: device.clone(),
                cuda,
                stream,
            }),
            fast: None,
            backward: None,
        })
    }

    /// The same comm, with [`nccl_fast`]'s kernels for all-reduce, all-gather, reduce-scatter and
    /// all-to-all wherever they can run, and NCCL's elsewhere. All ranks must call it.
    #[track_caller]
    pub fn with_low_latency(&self, options: Options) -> Result<Self> {
        Ok(Self {
            fast: Some(Fast::with(self.nccl(), options).map_err(from_nccl)?),
            ..self.clone()
        })
    }

    /// The same comm, whose collectives pass gradients back as `backward` says.
    #[must_use]
    pub fn with_backward(&self, backward: Backward) -> Self {
        Self {
            backward: Some(backward),
            ..self.clone()
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.nccl().rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.nccl().size()
    }

    /// The device that the tensors must be on.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The comm underneath, to split, recover or abort, or for memory that is no tensor.
    pub fn nccl(&self) -> &Comm {
        &self.shared.comm
    }

    /// What [`with_low_latency`](Self::with_low_latency) made, which says whose kernels run.
    pub fn fast(&self) -> Option<&Fast> {
        self.fast.as_ref()
    }

    /// Waits for candle's work on this thread and the comm's on all threads. `Ok` means that it has
    /// finished, that every peer made matching calls and that none failed.
    pub fn wait(&self) -> Result<()> {
        self.nccl().wait().map_err(from_nccl)?;
        self.place().wait().map_err(from_nccl)
    }

    /// Returns once all ranks have called it and their earlier work on this thread has finished.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.place().barrier().map_err(from_nccl)
    }

    /// Copies a tensor to the CPU, without its gradient.
    ///
    /// It returns the comm's failure where candle's `to_vec1`, `to_scalar` and `to_device`, which
    /// know nothing of peers, would block or give garbage.
    pub fn to_cpu(&self, tensor: &Tensor) -> Result<Tensor> {
        const CALL: &str = "to_cpu";
        self.require_device(CALL, tensor)?;
        if !tensor.is_contiguous() {
            // candle's copy uploads the strides, which can block behind a stuck collective.
            self.wait()?;
        }
        let tensor = tensor.contiguous()?;
        let (storage, layout) = tensor.storage_and_layout();
        with_element!(CALL, tensor.dtype(), T => {
            let values = self.place().download(&view::<T>(CALL, &storage, layout)?);
            Tensor::from_vec(values.map_err(from_nccl)?, tensor.shape(), &Device::Cpu)
        })
    }

    pub(crate) fn cuda(&self) -> &CudaDevice {
        &self.shared.cuda
    }

    pub(crate) fn stream(&self) -> &Arc<CudaStream> {
        &self.shared.stream
    }

    pub(crate) fn place(&self) -> OnStream<'_> {
        self.nccl().on(self.stream())
    }

    pub(crate) fn require_device(&self, call: &'static str, tensor: &Tensor) -> Result<()> {
        let name = |device: &Device| format!("{device:?} at {:?}", device.location());
        if tensor.device().same_device(self.device()) {
            return Ok(());
        }
        Err(Error::Device {
            call,
            expected: name(self.device()),
            actual: name(tensor.device()),
        }
        .into())
    }
}

impl fmt::Debug for TensorComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorComm")
            .field("comm", self.nccl())
            .field("device", self.device())
            .field("low_latency", &self.fast.is_some())
            .field("backward", &self.backward)
            .finish()
    }
}
