//! Copies and fills.

use super::context::Context;
use super::queue::{LEGACY, Stream};
use super::{Error, Status};
use crate::ffi::{In, Out};
use crate::memory::{Span, is_known_to_driver};
use std::sync::mpsc;

/// Makes a call on the legacy default stream, and waits for it.
fn blocking(call: &str, enqueue: impl FnOnce(usize) -> Status) -> Status {
    let stream = Stream::resolve(call, LEGACY);
    enqueue(LEGACY).map(|()| stream.tail().wait())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) -> Status {
    let (to, from) = (
        Span::new("cuMemcpy", to, len),
        Span::new("cuMemcpy", from, len),
    );
    require!(
        to == from || !to.overlaps(from),
        "cuMemcpy: {to:x?} and {from:x?} overlap"
    );
    Stream::resolve("cuMemcpy", stream).enqueue_capturable(move || to.write(&from.read()))
}

/// Pageable memory is staged before the call returns; pinned memory is read when the copy runs.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: In<u8>, len: usize, stream: usize) -> Status {
    if len == 0 || is_known_to_driver(from.address()) {
        return cuMemcpyDtoDAsync_v2(to, from.address(), len, stream);
    }
    let (to, staged) = (Span::new("cuMemcpyHtoD", to, len), from.to_vec(len));
    Stream::resolve(to.user, stream)
        .enqueue(move || to.write(&staged))
        .map(drop)
}

/// A copy to pageable memory blocks until it has run.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: Out<u8>, from: u64, len: usize, stream: usize) -> Status {
    if len == 0 || is_known_to_driver(to.address()) {
        return cuMemcpyDtoDAsync_v2(to.address(), from, len, stream);
    }
    let from = Span::new("cuMemcpyDtoH", from, len);
    let (sender, staged) = mpsc::channel();
    Stream::resolve(from.user, stream)
        .enqueue(move || _ = sender.send(from.read()))?
        .wait();
    to.set_all(&staged.recv().expect("the copy has run"));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(to: Out<u8>, from: In<u8>, len: usize, stream: usize) -> Status {
    match is_known_to_driver(to.address()) {
        true => cuMemcpyHtoDAsync_v2(to.address(), from, len, stream),
        false => cuMemcpyDtoHAsync_v2(to, from.address(), len, stream),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: usize,
    from: u64,
    from_context: usize,
    len: usize,
    stream: usize,
) -> Status {
    for (address, context) in [(to, to_context), (from, from_context)] {
        Span::new("cuMemcpyPeer", address, len).check_on(Context::from_handle(context).device);
    }
    cuMemcpyDtoDAsync_v2(to, from, len, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) -> Status {
    cuMemcpyDtoDAsync_v2(to, from, len, LEGACY)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(to: u64, from: In<u8>, len: usize) -> Status {
    blocking("cuMemcpyHtoD", |stream| {
        cuMemcpyHtoDAsync_v2(to, from, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(to: Out<u8>, from: u64, len: usize) -> Status {
    blocking("cuMemcpyDtoH", |stream| {
        cuMemcpyDtoHAsync_v2(to, from, len, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy(to: Out<u8>, from: In<u8>, len: usize) -> Status {
    blocking("cuMemcpy", |stream| cuMemcpyAsync(to, from, len, stream))
}

/// One side of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Rows {
    x: usize,
    y: usize,
    memory_type: u32,
    host: Out<u8>,
    device: Out<u8>,
    _array: usize,
    pitch: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2D {
    from: Rows,
    to: Rows,
    width: usize,
    height: usize,
}

impl Rows {
    fn row(self, index: usize) -> Out<u8> {
        const HOST: u32 = 1;
        let start = if self.memory_type == HOST {
            self.host
        } else {
            self.device
        };
        start.at((self.y + index) * self.pitch + self.x)
    }
}

/// Each row takes a place in the launch queue.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpy2DAsync_v2(copy: In<Copy2D>, stream: usize) -> Status {
    let Copy2D {
        from,
        to,
        width,
        height,
    } = copy.get().ok_or(Error::INVALID_VALUE)?;
    if height > 1 && width > from.pitch.min(to.pitch) {
        return Err(Error::INVALID_VALUE);
    }
    (0..height).try_for_each(|index| {
        cuMemcpyAsync(to.row(index), from.row(index).as_input(), width, stream)
    })
}

fn fill<const N: usize>(address: u64, pattern: [u8; N], count: usize, stream: usize) -> Status {
    let span = Span::new("cuMemset", address, count.saturating_mul(N));
    let stream = Stream::resolve(span.user, stream);
    let device = stream.context.device;
    let run = move || {
        span.check_on(device);
        span.write(&pattern.repeat(count));
    };
    stream.enqueue_capturable(run)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, count: usize, stream: usize) -> Status {
    fill(address, [value], count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(address: u64, value: u32, count: usize, stream: usize) -> Status {
    fill(address, value.to_ne_bytes(), count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(address: u64, value: u8, count: usize) -> Status {
    cuMemsetD8Async(address, value, count, LEGACY)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(address: u64, value: u32, count: usize) -> Status {
    cuMemsetD32Async(address, value, count, LEGACY)
}
