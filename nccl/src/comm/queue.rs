//! What a comm has launched and no wait has yet seen finish.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use nccl_host::Recorder;

use crate::guard::Guard;
use crate::{Result, cuda};

/// Beyond this many streams, the oldest is let go and an event stands in for it.
const KEPT_STREAMS: usize = 16;

pub(crate) struct Queue {
    pub recorder: Recorder,
    pub guard: Guard,
    /// A graph is being recorded. Ranks could not tell whether a call outside it matches one inside.
    pub is_capturing: bool,
    /// Counts launches, so that a wait can tell whether more came while it waited.
    launches: u64,
    /// The most recently used is last. A wait records events on them, so that a launch need not.
    streams: Vec<Arc<CudaStream>>,
    events: VecDeque<Arc<CudaEvent>>,
    spares: Spares,
}

/// The events of earlier waits. Making and destroying one holds up other threads' launches.
#[derive(Default)]
struct Spares(Vec<Arc<CudaEvent>>);

impl Spares {
    fn tail_of(&mut self, stream: &CudaStream) -> Result<Arc<CudaEvent>> {
        if let Some(unused) = self.0.iter().find(|event| Arc::strong_count(event) == 1) {
            cuda::record(unused, stream)?;
            return Ok(unused.clone());
        }
        let event = Arc::new(cuda::tail_of(stream)?);
        if self.0.len() < KEPT_STREAMS {
            self.0.push(event.clone());
        }
        Ok(event)
    }
}

impl Queue {
    pub(super) fn new(recorder: Recorder) -> Self {
        Self {
            recorder,
            guard: Guard::default(),
            is_capturing: false,
            launches: 0,
            streams: Vec::new(),
            events: VecDeque::new(),
            spares: Spares::default(),
        }
    }

    /// Notes that work has just been queued on `stream`.
    #[inline]
    pub fn launched_on(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        self.launches += 1;
        if self
            .streams
            .last()
            .is_some_and(|last| Arc::ptr_eq(last, stream))
        {
            return Ok(());
        }
        self.switch_to(stream)
    }

    #[cold]
    fn switch_to(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        // The thread that waits may not be this one, and could not reach this stream.
        if cuda::is_per_thread(stream) {
            return self.stand_in_for(stream);
        }
        self.streams
            .retain(|known| known.cu_stream() != stream.cu_stream());
        self.streams.push(stream.clone());
        if self.streams.len() > KEPT_STREAMS && cuda::prepare("launch", &self.streams[0]).is_ok() {
            let oldest = self.streams.remove(0);
            self.stand_in_for(&oldest)?;
        }
        Ok(())
    }

    fn stand_in_for(&mut self, stream: &CudaStream) -> Result<()> {
        while self
            .events
            .front()
            .is_some_and(|oldest| cuda::is_complete(oldest) == Ok(true))
        {
            self.events.pop_front();
        }
        self.events.push_back(Arc::new(cuda::tail_of(stream)?));
        Ok(())
    }

    pub(super) fn is_settled(&self) -> bool {
        self.streams.is_empty() && self.events.is_empty()
    }

    /// The end of all the work, and of whatever is on `also`.
    pub(super) fn tail(
        &mut self,
        call: &'static str,
        also: Option<&Arc<CudaStream>>,
    ) -> Result<Vec<Arc<CudaEvent>>> {
        let also = also.filter(|also| {
            self.streams
                .iter()
                .all(|known| known.cu_stream() != also.cu_stream())
        });
        let mut events: Vec<_> = self.events.iter().cloned().collect();
        for stream in self.streams.iter().chain(also) {
            cuda::prepare(call, stream)?;
            events.push(self.spares.tail_of(stream)?);
        }
        Ok(events)
    }

    /// The end of what is on `stream`, whose context must be current.
    pub(super) fn tail_of(&mut self, stream: &CudaStream) -> Result<Arc<CudaEvent>> {
        self.spares.tail_of(stream)
    }

    pub(super) fn launches(&self) -> u64 {
        self.launches
    }

    /// Forgets what a successful wait covered, and what else has finished, unless more has been
    /// launched since that wait began.
    pub(super) fn settle(&mut self, launches: u64, covered: impl Fn(&CudaStream) -> bool) {
        if self.launches == launches {
            let is_idle = |stream: &CudaStream| {
                cuda::prepare("wait", stream).is_ok() && cuda::is_idle(stream) == Ok(true)
            };
            self.streams
                .retain(|stream| !covered(stream) && !is_idle(stream));
            self.events
                .retain(|event| cuda::is_complete(event) != Ok(true));
        }
    }
}
