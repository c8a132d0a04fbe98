//! A stand-in for `libcuda.so.1`, compiled on its own by `gpu.rs`.
//!
//! Device memory is host memory at an address that the CPU cannot use. Work is queued and runs a
//! piece at a time, so that using a copy's result too early gives wrong data.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

const DEVICE_TAG: usize = 1 << 62;
const INVALID_VALUE: i32 = 1;
const NO_CONTEXT: i32 = 201;
const NOT_READY: i32 = 600;

type Stream = VecDeque<Box<dyn FnOnce()>>;

static LIVE_OBJECTS: AtomicI64 = AtomicI64::new(0);

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static STREAMS: RefCell<Vec<*mut Stream>> = const { RefCell::new(Vec::new()) };
    static BROKEN: Cell<bool> = const { Cell::new(false) };
    static WAITS: Cell<i64> = const { Cell::new(0) };
}

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result { unsafe { $body } }
    )*};
}

fn in_context(call: impl FnOnce()) -> i32 {
    if CONTEXTS.with_borrow(Vec::is_empty) {
        return NO_CONTEXT;
    }
    call();
    0
}

fn count(objects: i64) {
    LIVE_OBJECTS.fetch_add(objects, Relaxed);
}

unsafe fn enqueue(stream: *mut Stream, device: usize, work: impl FnOnce(*mut u8) + 'static) -> i32 {
    if BROKEN.get() || device & DEVICE_TAG == 0 {
        return INVALID_VALUE;
    }
    let memory = (device ^ DEVICE_TAG) as *mut u8;
    in_context(|| unsafe { (*stream).push_back(Box::new(move || work(memory))) })
}

unsafe extern "C" {
    fn malloc(bytes: usize) -> *mut u8;
    fn free(memory: *mut u8);
}

export! {
    fn fake_live_objects() -> i64 { LIVE_OBJECTS.load(Relaxed) }
    fn fake_step() -> i64 {
        let next = |stream: &*mut Stream| (**stream).pop_front();
        STREAMS.with_borrow(|it| it.iter().filter_map(next).map(|work| work()).count() as i64)
    }
    fn fake_waits() -> i64 { WAITS.get() }
    fn fake_break_copies() -> i64 { BROKEN.replace(true).into() }

    fn cuCtxGetDevice(device: *mut i32) -> i32 { *device = 0; 0 }
    fn cuCtxCreate_v2(context: *mut usize, _flags: u32, _device: i32) -> i32 {
        count(1);
        *context = 1;
        cuCtxPushCurrent_v2(1)
    }
    fn cuCtxDestroy_v2(_context: usize) -> i32 { count(-1); 0 }
    fn cuCtxPushCurrent_v2(context: usize) -> i32 { CONTEXTS.with_borrow_mut(|it| it.push(context)); 0 }
    fn cuCtxPopCurrent_v2(context: *mut usize) -> i32 {
        in_context(|| *context = CONTEXTS.with_borrow_mut(Vec::pop).unwrap())
    }
    fn cuThreadExchangeStreamCaptureMode(_mode: *mut i32) -> i32 { 0 }

    fn cuMemHostAlloc(memory: *mut *mut u8, bytes: usize, _flags: u32) -> i32 {
        in_context(|| { count(1); *memory = malloc(bytes) })
    }
    fn cuMemFreeHost(memory: *mut u8) -> i32 { in_context(|| { count(-1); free(memory) }) }
    fn cuStreamCreate(stream: *mut *mut Stream, _flags: u32) -> i32 {
        *stream = Box::into_raw(Box::default());
        STREAMS.with_borrow_mut(|it| it.push(*stream));
        in_context(|| count(1))
    }
    fn cuStreamDestroy_v2(stream: *mut Stream) -> i32 {
        STREAMS.with_borrow_mut(|it| it.retain(|other| *other != stream));
        in_context(|| { count(-1); assert!(Box::from_raw(stream).is_empty()) })
    }
    fn cuStreamQuery(stream: *mut Stream) -> i32 {
        if let Some(work) = (*stream).pop_front() {
            work();
            return NOT_READY;
        }
        in_context(|| WAITS.set(WAITS.get() + 1))
    }
    fn cuStreamSynchronize(stream: *mut Stream) -> i32 {
        in_context(|| (*stream).drain(..).for_each(|work| work()))
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: *mut Stream) -> i32 {
        enqueue(stream, to, move |to| to.copy_from(from, bytes))
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: *mut Stream) -> i32 {
        enqueue(stream, from, move |from| to.copy_from(from, bytes))
    }
    fn cuStreamWriteValue64_v2(stream: *mut Stream, to: usize, value: u64, _flags: u32) -> i32 {
        enqueue(stream, to, move |to| to.cast::<u64>().write(value))
    }
    fn cuMemcpy2DAsync_v2(copy: *const [usize; 16], stream: *mut Stream) -> i32 {
        let [_, _, _, from, _, _, from_pitch, _, _, _, _, to, _, to_pitch, width, rows] = *copy;
        if width > from_pitch.min(to_pitch) {
            return INVALID_VALUE;
        }
        enqueue(stream, to, move |to| for row in 0..rows {
            to.add(row * to_pitch).copy_from((from + row * from_pitch) as *const u8, width);
        })
    }
}
