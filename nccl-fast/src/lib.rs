//! Low-latency collectives and gradient buckets for the [`nccl`] crate.
//!
//! ```no_run
//! use nccl::{Comm, Op};
//! use nccl_fast::Fast;
//!
//! let comm = Comm::from_env()?;
//! let fast = Fast::new(&comm)?;
//! println!("{}", fast.choices());
//! let mut values = comm.upload(&[comm.rank() as f32; 1024])?;
//! fast.all_reduce_in_place(&mut values, Op::Sum)?;
//! println!("{}", comm.download(&values)?[0]);
//! # Ok::<(), nccl::Error>(())
//! ```
//!
//! A [`Fast`] has the comm's calls for small all-reduces, all-gathers, reduce-scatters and
//! all-to-alls, and runs them with kernels of its own where 2 to 8 ranks can reach each other's
//! memory. Elsewhere it uses NCCL, and says why. [`Buckets`] all-reduce gradients during a backward pass.
//!
//! Building needs nvcc, which `nccl fetch --nvcc` gets, and no GPU.

mod abi;
mod buckets;
mod calls;
mod choices;
mod engine;
mod fallback;
mod fused;
mod kernels;
#[allow(dead_code, reason = "the build script uses the rest")]
mod limits;
mod options;
mod setup;
mod shape;
mod tune;
mod verify;
mod work;

use std::fmt;
use std::sync::Arc;

use nccl::cudarc::driver::CudaStream;
use nccl::{Comm, OnStream, Result};

pub use buckets::Buckets;
pub use calls::FastOn;
pub use choices::{Algorithm, Choices};
pub use options::Options;

const NEW: &str = "Fast::new";

/// A comm's low-latency collectives.
///
/// They are the comm's work like any other: all ranks make the same calls in the same order, and the
/// comm's waits, deadline and comparison of calls cover them. Calls on one `Fast` run one after
/// another, whatever their streams. NCCL's kernels on another stream can run beside them, and the GPU
/// must then have room for both. It keeps the comm alive, and its clones are the same `Fast`.
#[derive(Clone)]
pub struct Fast(Arc<Shared>);

struct Shared {
    /// Or why they cannot run on some rank.
    kernels: Result<Arc<kernels::Kernels>, String>,
    engine: Option<engine::Engine>,
    widening: Option<fallback::Widening>,
    choices: Choices,
    /// For buckets.
    side: Arc<CudaStream>,
    comm: Comm,
}

impl Fast {
    /// Checks this crate's kernels on the comm, times them against NCCL, and has the ranks agree on
    /// which to use at each size. All ranks must call it. It first waits for the comm's work.
    #[track_caller]
    pub fn new(comm: &Comm) -> Result<Self> {
        Self::with(comm, Options::new())
    }

    /// Like [`new`](Self::new), with other settings.
    #[track_caller]
    pub fn with(comm: &Comm, options: Options) -> Result<Self> {
        setup::make(comm, options)
    }

    /// The comm that it was made from.
    #[inline]
    pub fn comm(&self) -> &Comm {
        &self.0.comm
    }

    /// What it uses for each collective, and why.
    pub fn choices(&self) -> &Choices {
        &self.0.choices
    }

    /// The same calls on another stream, as `fast.on(comm.on(&stream))`, or in a graph's capture.
    #[inline]
    pub fn on<'a>(&'a self, place: OnStream<'a>) -> FastOn<'a> {
        FastOn {
            fast: self,
            place,
            forced: None,
        }
    }

    fn side(&self) -> OnStream<'_> {
        self.comm().on(&self.0.side)
    }
}

impl fmt::Debug for Fast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fast")
            .field("comm", self.comm())
            .field("why_nccl", &self.choices().why_nccl())
            .finish_non_exhaustive()
    }
}
