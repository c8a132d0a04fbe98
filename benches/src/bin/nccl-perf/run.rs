//! Calls that are queued and completed again and again, one by one or from a graph.

use anyhow::Result;
use nccl::{Comm, OnStream};

use crate::ranks::apart;

/// Queues that many units of work, and then waits once. A unit is a call, or the replay of a graph.
pub type Run<'a> = Box<dyn FnMut(usize) -> Result<()> + 'a>;

#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    Eager,
    /// From a graph of this many calls.
    Graph(usize),
}

impl Launch {
    pub fn calls_in_a_unit(self) -> usize {
        match self {
            Self::Eager => 1,
            Self::Graph(calls) => calls,
        }
    }
}

/// A run through this crate. `queue` queues a given number of calls on `buffers`.
///
/// All ranks call this together, and it makes a first call, in which NCCL connects them.
pub fn ours<'a, S: 'a>(
    comm: &'a Comm,
    launch: Launch,
    mut buffers: S,
    queue: impl Fn(OnStream<'_>, &mut S, usize) -> nccl::Result<()> + 'a,
) -> Result<Run<'a>> {
    apart(comm, || Ok(queue(comm.into(), &mut buffers, 1)?))?;
    let Launch::Graph(calls) = launch else {
        return Ok(Box::new(move |calls| {
            queue(comm.into(), &mut buffers, calls)?;
            Ok(comm.wait()?)
        }));
    };
    let mut graph = apart(comm, || {
        Ok(comm.capture(buffers, |on, buffers| queue(on, buffers, calls))?)
    })?;
    Ok(Box::new(move |replays| {
        (0..replays).try_for_each(|_| graph.replay())?;
        Ok(comm.wait()?)
    }))
}
