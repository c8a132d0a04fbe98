//! The driver's stream functions.

use super::context::Context;
use super::queue::{Kind, Mark, STREAMS, Stream};
use super::{Error, Status};
use crate::ffi::Out;
use crate::memory::Span;
use std::cell::Cell;
use std::time::Duration;

const NON_BLOCKING: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<usize>, flags: u32) -> Status {
    let kind = if flags & NON_BLOCKING == 0 {
        Kind::Blocking
    } else {
        Kind::NonBlocking
    };
    out.set(STREAMS.add(Stream::new(Context::current("cuStreamCreate"), kind)));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(out: Out<usize>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(out, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    STREAMS.remove(stream).close();
    Ok(())
}

/// All that the stream's next work would wait for.
fn outstanding(call: &str, stream: usize) -> Result<Vec<Mark>, Error> {
    let stream = Stream::resolve(call, stream);
    stream.refuse_capture()?;
    let mut marks = if stream.kind == Kind::Legacy {
        stream.implicit_waits()
    } else {
        Vec::new()
    };
    marks.push(stream.tail());
    Ok(marks)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    outstanding("cuStreamSynchronize", stream).map(|marks| marks.iter().for_each(Mark::wait))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: usize) -> Status {
    let idle = outstanding("cuStreamQuery", stream)?
        .iter()
        .all(Mark::is_reached);
    idle.then_some(()).ok_or(Error::NOT_READY)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: usize, out: Out<usize>) -> Status {
    out.set(Stream::resolve("cuStreamGetCtx", stream).context.handle);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: usize, out: Out<u64>) -> Status {
    out.set(Stream::resolve("cuStreamGetId", stream).id as u64);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetFlags(stream: usize, out: Out<u32>) -> Status {
    out.set((Stream::resolve("cuStreamGetFlags", stream).kind == Kind::NonBlocking).into());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: usize,
    function: Option<extern "C" fn(usize)>,
    data: usize,
) -> Status {
    let function = function.ok_or(Error::INVALID_VALUE)?;
    Stream::resolve("cuLaunchHostFunc", stream)
        .enqueue(move || function(data))
        .map(drop)
}

fn word(call: &'static str, address: u64, len: usize) -> Span {
    require!(
        address.is_multiple_of(len as u64),
        "{call}: {address:#x} is misaligned"
    );
    Span::new(call, address, len)
}

fn write_value<const N: usize>(stream: usize, address: u64, value: [u8; N]) -> Status {
    let word = word("cuStreamWriteValue", address, N);
    Stream::resolve(word.user, stream)
        .enqueue(move || word.write(&value))
        .map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32_v2(
    stream: usize,
    address: u64,
    value: u32,
    _flags: u32,
) -> Status {
    write_value(stream, address, value.to_ne_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue64_v2(
    stream: usize,
    address: u64,
    value: u64,
    _flags: u32,
) -> Status {
    write_value(stream, address, value.to_ne_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(
    stream: usize,
    address: u64,
    value: u32,
    flags: u32,
) -> Status {
    let word = word("cuStreamWaitValue32", address, 4);
    let is_met = move |found: u32| match flags & 3 {
        0 => found.wrapping_sub(value) as i32 >= 0,
        1 => found == value,
        2 => found & value != 0,
        _ => found | value != u32::MAX,
    };
    // The host writes mapped memory without telling anyone, so this wait alone must poll.
    let poll = move || {
        let mut pause = Duration::from_micros(50);
        while !is_met(u32::from_ne_bytes(
            word.read().try_into().expect("a word has 4 bytes"),
        )) {
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(5));
        }
    };
    Stream::resolve(word.user, stream).enqueue(poll).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32(stream: usize, address: u64, value: u32, flags: u32) -> Status {
    cuStreamWriteValue32_v2(stream, address, value, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32(stream: usize, address: u64, value: u32, flags: u32) -> Status {
    cuStreamWaitValue32_v2(stream, address, value, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Out<u32>) -> Status {
    thread_local!(static MODE: Cell<u32> = const { Cell::new(0) });
    mode.set(MODE.replace(mode.as_input().get().ok_or(Error::INVALID_VALUE)?));
    Ok(())
}
