//! Beginning and ending a capture, on all ranks alike.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl_host::{Call, CallKind};

use super::Captured;
use super::recording::{Member, Recording};
use crate::enqueue::enter_all;
use crate::memory::Kept;
use crate::{Comm, Error, Result, cuda, quirks};

pub(super) const CALL: &str = "capture";

/// Lets this thread's calls go into a CUDA graph that a framework captures by itself.
/// [`Comm::capture`] is the safe way, for graphs of nothing but collectives and launchers.
///
/// ```no_run
/// # use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
/// # let comm = nccl::Comm::from_env()?;
/// # let (stream, mut values) = (comm.stream(), comm.alloc::<f32>(8)?);
/// // SAFETY: the graph is launched through `captured`, and dropped before it.
/// let capture = unsafe { nccl::Capture::begin(&[&comm]) }?;
/// stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
/// comm.all_reduce_in_place(&mut values, nccl::Op::Sum)?;
/// let graph = stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?.unwrap();
/// let captured = capture.finish()?;
///
/// captured.replay(&stream, || graph.launch())?;
/// comm.wait()?;
/// drop(graph);
/// # Ok::<(), nccl::Error>(())
/// ```
#[must_use = "the graph may be launched only through what `finish` gives"]
pub struct Capture {
    /// The recording belongs to the thread.
    not_send: PhantomData<*const ()>,
}

impl Capture {
    /// Until [`finish`](Self::finish), this thread's calls on `comms` may go on capturing streams,
    /// with any kind of memory, and their other calls are refused. All their ranks must do likewise.
    ///
    /// # Safety
    ///
    /// - The calls go into one graph, which is launched only through [`Captured::replay`].
    /// - Memory other than `Buffer`s and windows stays allocated, and is not used by work that is
    ///   unordered with a replay, until the last replay has finished.
    ///
    /// Destroy the graph before the [`Captured`], and as soon as a comm fails: NCCL frees no comm
    /// while a graph of it exists.
    #[track_caller]
    pub unsafe fn begin(comms: &[&Comm]) -> Result<Self> {
        Self::open(comms, None)
    }

    #[track_caller]
    pub(super) fn open(comms: &[&Comm], own_stream: Option<Arc<CudaStream>>) -> Result<Self> {
        let site = Location::caller();
        let first = first_of(comms)?;
        if Recording::is_open() {
            return Err(Error::invalid(CALL, "this thread is in a capture already"));
        }
        let mut comms = comms.to_vec();
        comms.sort_unstable_by_key(|comm| comm.core.handle.lock_order());
        comms.dedup_by_key(|comm| Arc::as_ptr(&comm.core));
        for comm in &comms {
            comm.core.channel.require_peers(CALL)?;
            cuda::require_context(CALL, "comms", first.context(), comm.context())?;
            comm.core.handle.graphs.expect_one();
        }
        let cores: Vec<_> = comms.iter().map(|comm| &*comm.core).collect();
        let mut members = Vec::new();
        enter_all(&cores, |entered| {
            if entered.iter().any(|(_, inside)| inside.is_capturing) {
                return Err(Error::invalid(CALL, "another thread is capturing the comm"));
            }
            for (comm, (core, inside)) in comms.iter().zip(entered) {
                let number = core.handle.graphs.next_number();
                inside.is_capturing = true;
                inside
                    .recorder
                    .record(&Call::bare(CallKind::Capture, number, site));
                members.push(Member {
                    comm: comm.share(),
                    number,
                });
            }
            Ok(())
        })?;
        let buffers = Vec::new();
        Recording {
            members,
            buffers,
            site,
            own_stream,
        }
        .open();
        Ok(Self {
            not_send: PhantomData,
        })
    }

    /// Waits until the peers have captured matching calls.
    #[track_caller]
    pub fn finish(self) -> Result<Captured> {
        std::mem::forget(self);
        let Recording {
            members, buffers, ..
        } = close().expect("it is open");
        for Member { comm, .. } in &members {
            let mark = comm.core.enter()?.recorder.mark();
            comm.core.await_agreement(CALL, mark)?;
        }
        Ok(Captured::new(members, buffers))
    }
}

pub(super) fn first_of<'a>(comms: &[&'a Comm]) -> Result<&'a Comm> {
    let none = || Error::invalid(CALL, "it needs at least one comm");
    comms.first().copied().ok_or_else(none)
}

fn close() -> Option<Recording> {
    let mut recording = Recording::close()?;
    Kept::merge(&mut recording.buffers);
    for member in &recording.members {
        let handle = &member.comm.core.handle;
        let mut inside = handle.enter();
        inside.is_capturing = false;
        // Or a peer's later call would pass for the match of one that this rank has only captured.
        inside.recorder.record(&Call::bare(
            CallKind::Capture,
            member.number,
            recording.site,
        ));
        drop(inside);
        if quirks::registers_in_graphs() {
            // Only the comm's end is sure to undo NCCL's own registrations.
            recording
                .buffers
                .iter()
                .for_each(|buffer| buffer.outlive(handle));
        }
    }
    Some(recording)
}

/// Gives the capture up. Peers that finish theirs get an error, unless all give up at the same call.
impl Drop for Capture {
    fn drop(&mut self) {
        close();
    }
}
