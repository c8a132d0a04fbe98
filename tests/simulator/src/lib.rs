//! A strict stand-in for libnccl 2.28.7 and the CUDA driver, for tests on machines with no GPU.
//!
//! One shared library exports both. Put **symbolic links** to `libnccl_simulator.so` (copies would
//! not share state) named `libcuda.so`, `libcuda.so.1` and `libnccl.so.2` in a folder on
//! `LD_LIBRARY_PATH`. It states the ABI itself, so it also checks the bindings. Ranks may be
//! processes, threads, or one thread's group; processes must share a Linux network namespace
//! or `NCCL_SIM_SOCKET_DIR`. Each host name is a machine with GPUs of its own.
//!
//! # What ends the process
//!
//! It prints `nccl-simulator: ` and what happened (and where, with `RUST_BACKTRACE=1`), and aborts, on:
//!
//! - an access out of bounds or after free, at the time the work runs; an input that is overwritten
//!   while its call runs. The bound is the size asked for, even where the allocator rounds it up;
//! - buffers that are misaligned, or overlap other than in NCCL's in-place form, or across the
//!   calls of one group on one comm;
//! - use of a destroyed stream, event, module, context, comm, window or devcomm;
//! - two threads inside one comm, where a thread is inside from its call to the end of its group;
//!   freeing or draining a comm with another thread inside. The calls that only read (async error,
//!   count, rank, device, world team) are allowed at any time;
//! - freeing registered memory, deregistering memory that queued work uses, overlapping windows,
//!   freeing with the wrong allocator;
//! - no current context where one is needed; a buffer, stream or event of the wrong device;
//! - ranks that disagree on a size while both their buffers are registered with `ncclCommRegister`, on a
//!   window's shape, or on a devcomm's requirements;
//! - a `commName` that no longer reads the same when its comm is freed; aborting a parent after
//!   freeing its failed child; a transfer with a peer that was first named in a failed or simulated
//!   group; a bad exclude list; freeing a revoked comm that has a graph.
//!
//! # What it models
//!
//! | Area | Behaviour |
//! |---|---|
//! | Streams | Each runs in order on its own thread. Legacy and per-thread default streams. Enqueueing blocks when 1,024 items are queued. |
//! | Memory | New memory holds `0xa5`; addresses are not reused. A copy to pageable memory blocks. `cuMemFree` and `cuMemFreeHost` wait for the context; `ncclMemFree` waits for nothing. |
//! | Groups | Thread-local, deferred to the outermost end, with late writes. An error discards the group. A comm's calls form one kernel that joins their streams and follows the comm's last kernel. The end makes the primary context current. |
//! | Blocking on the host | Init, split, shrink, windows, devcomms, the first collective, and the first transfer each way with a peer. A kernel ends only when all its peers have taken part. |
//! | Results | Every type and op, folded in rank order and rounded at each step. With one rank, scaled sums miss the same tail as in 2.28.7, and are refused for FP8. |
//! | Disagreement | Another collective, root or registration hangs; another size, type or op, or a transfer with only one end registered, gives junk. |
//! | Lost peers | Work that waits for a dead process or a freed comm raises the async `RemoteError` and stays stuck. Most later calls return that error, shrink included; destroy then frees nothing and leaves a group open. |
//! | Abort, revoke | The flag rises at the call, and the rest waits for the group's end. Blocked calls return `InternalError`; kernels end normally with junk as output. Only the last of a process's ranks drains. |
//! | Graphs | One stream's NCCL calls, launches, fills and device copies. Finalize, destroy and abort wait until a comm's graphs are destroyed. |
//! | Device API | 2.28.7's layouts. LSA teams follow `NCCL_HOSTID`. No multimem. A failed request for GIN leaves it marked as enabled. |
//!
//! It does not run kernels (a launch gives `CUDA_ERROR_NOT_SUPPORTED`). A non-blocking comm differs
//! only in its init, which returns `InProgress`. Destroy does not wait for other processes. The
//! driver's functions for graph nodes, memory pools, managed and external memory, limits, caches,
//! clusters and profiling are not exported.
//!
//! # Variables
//!
//! | Name | Default | Meaning |
//! |---|---|---|
//! | `NCCL_SIM_DEVICES` | 8 | GPUs in the machine, before `CUDA_VISIBLE_DEVICES` |
//! | `NCCL_SIM_MEMORY_MIB` | 4096 | Memory of each, counted per process |
//! | `NCCL_SIM_GIN` | 0 | 1 lets a devcomm have GIN |
//! | `NCCL_SIM_SOCKET_DIR` | | A folder for the sockets, which lets a job span network namespaces |
//!
//! Of NCCL's own it reads `NCCL_HOSTID`, `NCCL_MULTI_RANK_GPU_ENABLE`, `NCCL_COMM_BLOCKING`,
//! `NCCL_WIN_ENABLE`, `NCCL_CUMEM_ENABLE`, `NCCL_LOCAL_REGISTER`, `NCCL_GIN_ENABLE`,
//! `NCCL_GIN_NCONTEXTS` and `NCCL_DEBUG` (any value prints warnings).
//!
//! # Seeing launches
//!
//! After `void ncclSimOnLaunch(void (*hook)(void **parameters))`, a launch calls the hook on the
//! launching thread and succeeds.
//!
//! # Finding leaks
//!
//! `size_t ncclSimLiveObjects(const char *kind)` counts this process's live objects of one kind:
//! `allocation`, `stream`, `event`, `module`, `graph`, `comm`, `redop`, `registration`, `window`,
//! `devcomm` or `empty group`, or of all kinds for a null pointer. A stream-ordered free counts once
//! it has run. Windows and devcomms that outlive their comm stay counted, as does each group that
//! had no task, since NCCL leaks them.

#![cfg(target_os = "linux")]

/// Reports a caller's mistake and ends the process.
macro_rules! misuse {
    ($($text:tt)*) => {
        $crate::report_misuse(&format!($($text)*))
    };
}

macro_rules! require {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            misuse!($($text)*)
        }
    };
}

mod cuda;
mod env;
mod ffi;
mod handles;
mod memory;
mod nccl;
mod net;
mod wait;

fn report_misuse(text: &str) -> ! {
    use std::backtrace::{Backtrace, BacktraceStatus};
    // One write, so that the reports of several ranks do not mix.
    let line = format!("nccl-simulator: {text} (process {})\n", std::process::id());
    eprint!("{line}");
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        eprintln!("{backtrace}");
    }
    std::process::abort()
}
