//! Graphs that own their buffers.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::capture::first_of;
use super::executable::{Executable, OpenStream};
use super::{Capture, Captured};
use crate::{Comm, OnStream, Result};

/// Collectives, groups and kernels that one call launches again and again, made by [`Comm::capture`].
///
/// It owns the buffers `B` and lends them out between replays. It also keeps its comms alive, and
/// every other `Buffer` or window that it uses.
#[doc(alias = "cudaGraph_t", alias = "cudaGraphExec_t")]
pub struct Graph<B> {
    // First, since NCCL frees no comm while one of its graphs exists.
    executable: Arc<Executable>,
    captured: Captured,
    stream: Arc<CudaStream>,
    buffers: B,
}

impl Comm {
    /// Records the calls that `record` makes on the stream that it is given, without running them.
    ///
    /// All ranks must capture together, each on a thread of its own, and the calls are compared
    /// once, here. They can use only `Buffer`s and windows. A launcher takes [`Grid::at`](crate::Grid::at).
    /// An error drops `buffers`, so pass `&mut` references to those that must survive one.
    ///
    /// ```no_run
    /// # let comm = nccl::Comm::from_env()?;
    /// let buffers = (comm.alloc::<f32>(1024)?, comm.alloc::<f32>(1024)?);
    /// let mut graph = comm.capture(buffers, |on, (input, sum)| {
    ///     on.all_reduce(input, sum, nccl::Op::Sum)
    /// })?;
    /// for step in 0..10 {
    ///     comm.stream().memcpy_htod(&[step as f32; 1024], &mut graph.buffers_mut().0)?;
    ///     graph.replay()?;
    ///     println!("{}", comm.download(&graph.buffers().1)?[0]);
    /// }
    /// # Ok::<(), nccl::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "cudaStreamBeginCapture")]
    pub fn capture<B>(
        &self,
        buffers: B,
        record: impl FnOnce(OnStream<'_>, &mut B) -> Result<()>,
    ) -> Result<Graph<B>> {
        capture([self], buffers, |[on], buffers| record(on, buffers))
    }
}

/// Like [`Comm::capture`], for several comms of one GPU. Their calls run in the order in which they
/// are made, and replays go on the first comm's stream.
#[track_caller]
pub fn capture<B, const N: usize>(
    comms: [&Comm; N],
    mut buffers: B,
    record: impl FnOnce([OnStream<'_>; N], &mut B) -> Result<()>,
) -> Result<Graph<B>> {
    let first = first_of(&comms)?;
    // Safe code never gets this stream, on which cudarc would capture memory that nothing keeps.
    let hidden = first.context().new_stream()?;
    let capture = Capture::open(&comms, Some(hidden.clone()))?;
    let open = OpenStream::begin(&hidden)?;
    record(comms.map(|comm| comm.on(&hidden)), &mut buffers)?;
    let executable = open.instantiate()?;
    for comm in comms {
        comm.core.handle.graphs.add(&executable);
    }
    Ok(Graph {
        captured: capture.finish()?,
        executable,
        stream: first.stream(),
        buffers,
    })
}

impl<B> Graph<B> {
    /// Queues the graph's work on the comm's stream. All ranks must replay their graphs in the same
    /// order. Waits and deadlines cover it as they do any call.
    #[track_caller]
    #[doc(alias = "cudaGraphLaunch")]
    pub fn replay(&mut self) -> Result<()> {
        self.launch(&self.stream)
    }

    /// Like [`replay`](Self::replay), on any stream of the comm's GPU.
    #[track_caller]
    pub fn replay_on(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        self.launch(stream)
    }

    #[track_caller]
    fn launch(&self, stream: &Arc<CudaStream>) -> Result<()> {
        // SAFETY: `captured` binds the context, and keeps all that the graph uses until it has run.
        self.captured
            .launch(stream, || unsafe { self.executable.launch(stream) })
    }

    /// The buffers. Work on them is ordered after the replays so far.
    pub fn buffers(&self) -> &B {
        &self.buffers
    }

    /// The buffers, to be written. The graph goes on using the memory that it captured, even if
    /// another buffer is put in its place.
    pub fn buffers_mut(&mut self) -> &mut B {
        &mut self.buffers
    }

    /// Destroys the graph and gives the buffers back. That works after a failure too.
    pub fn into_buffers(self) -> B {
        self.buffers
    }
}

impl<B> fmt::Debug for Graph<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.captured).finish()
    }
}
