//! Events.

use super::context::Context;
use super::queue::{Mark, Stream};
use super::{Error, Status};
use crate::ffi::Out;
use crate::handles::Handles;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

const DISABLE_TIMING: u32 = 2;

static EVENTS: Handles<Event> = Handles::new("event");

struct Event {
    context: &'static Context,
    timed: bool,
    latest: Mutex<Option<(Mark, Arc<OnceLock<Instant>>)>>,
}

fn latest_mark(event: usize) -> Option<Mark> {
    EVENTS
        .get(event)
        .latest
        .lock()
        .as_ref()
        .map(|(mark, _)| mark.clone())
}

fn time(event: usize) -> Result<Instant, Error> {
    let event = EVENTS.get(event);
    let latest = event.latest.lock();
    let (_, time) = latest
        .as_ref()
        .filter(|_| event.timed)
        .ok_or(Error::INVALID_HANDLE)?;
    time.get().copied().ok_or(Error::NOT_READY)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<usize>, flags: u32) -> Status {
    let context = Context::current("cuEventCreate");
    out.set(EVENTS.add(Arc::new(Event {
        context,
        timed: flags & DISABLE_TIMING == 0,
        latest: Mutex::new(None),
    })));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    EVENTS.remove(event);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    let (event, stream) = (EVENTS.get(event), Stream::resolve("cuEventRecord", stream));
    require!(
        event.context.handle == stream.context.handle,
        "cuEventRecord: wrong device or context: an event of device {} on a stream of device {}",
        event.context.device,
        stream.context.device
    );
    let time = Arc::new(OnceLock::new());
    let stamp = time.clone();
    let mark = stream.enqueue(move || _ = stamp.set(Instant::now()))?;
    *event.latest.lock() = Some((mark, time));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecordWithFlags(event: usize, stream: usize, _flags: u32) -> Status {
    cuEventRecord(event, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> Status {
    let stream = Stream::resolve("cuStreamWaitEvent", stream);
    match latest_mark(event) {
        Some(mark) if !mark.is_reached() => stream.enqueue_after(vec![mark], || ()).map(drop),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Status {
    latest_mark(event)
        .is_none_or(|mark| mark.is_reached())
        .then_some(())
        .ok_or(Error::NOT_READY)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Status {
    latest_mark(event).iter().for_each(Mark::wait);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    let (start, end) = (time(start)?, time(end)?);
    // One of the two differences saturates to zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    cuEventElapsedTime_v2(milliseconds, start, end)
}
