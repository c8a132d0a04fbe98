//! Graphs: one stream's work, kept to be queued again.

use super::queue::{Kind, Stream};
use super::{Error, Status};
use crate::ffi::Out;
use crate::handles::Handles;
use std::sync::Arc;

static GRAPHS: Handles<Vec<Node>> = Handles::new("graph");

/// Queues its work on the stream that it is given.
pub type Node = Arc<dyn Fn(&Arc<Stream>) -> Status + Send + Sync>;

impl Stream {
    pub fn is_capturing(&self) -> bool {
        self.capture.lock().is_some()
    }

    /// Gives `node` this stream now or, if it is being captured, the stream of each launch.
    pub fn run_or_capture(self: &Arc<Self>, node: Node) -> Status {
        if let Some(nodes) = &mut *self.capture.lock() {
            nodes.push(node);
            return Ok(());
        }
        node(self)
    }

    /// Like `enqueue`, for work that a graph can hold.
    pub fn enqueue_capturable(
        self: &Arc<Self>,
        run: impl Fn() + Clone + Send + Sync + 'static,
    ) -> Status {
        self.run_or_capture(Arc::new(move |stream| {
            stream.enqueue(run.clone()).map(drop)
        }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, _mode: u32) -> Status {
    let stream = Stream::resolve("cuStreamBeginCapture", stream);
    if stream.kind == Kind::Legacy {
        return Err(Error::STREAM_CAPTURE_UNSUPPORTED);
    }
    if stream.is_capturing() {
        return Err(Error::ILLEGAL_STATE);
    }
    *stream.capture.lock() = Some(Vec::new());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    let nodes = Stream::resolve("cuStreamEndCapture", stream)
        .capture
        .lock()
        .take();
    graph.set(GRAPHS.add(Arc::new(nodes.ok_or(Error::ILLEGAL_STATE)?)));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, out: Out<u32>) -> Status {
    out.set(
        Stream::resolve("cuStreamIsCapturing", stream)
            .is_capturing()
            .into(),
    );
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<usize>,
    graph: usize,
    _flags: u64,
) -> Status {
    executable.set(GRAPHS.add(GRAPHS.get(graph)));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: usize, stream: usize) -> Status {
    GRAPHS.get(executable);
    Stream::resolve("cuGraphUpload", stream).refuse_capture()
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> Status {
    let stream = Stream::resolve("cuGraphLaunch", stream);
    let nodes = GRAPHS.get(executable);
    nodes
        .iter()
        .try_for_each(|node| stream.run_or_capture(node.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> Status {
    GRAPHS.remove(graph);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: usize) -> Status {
    cuGraphDestroy(executable)
}
