//! Starts a test's processes, and calls NCCL in them.

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr};
use libloading::Library;
use std::ffi::CStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

pub const JUNK: i32 = i32::from_ne_bytes([0xa5; 4]);
pub const I32: i32 = 2;
pub const F32: i32 = 7;
pub const SUM: i32 = 0;
pub const AVG: i32 = 4;
pub const REMOTE_ERROR: i32 = 6;

// SAFETY: the library is the simulator, which has no initialisers.
pub static NCCL: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libnccl.so.2") }.unwrap());

/// Calls a function whose C signature is that of the arguments given, and gives its result.
macro_rules! try_nccl {
    ($name:ident($($argument:expr),*)) => { try_nccl!($name($($argument),*) -> i32) };
    ($name:ident($($argument:expr),*) -> $result:ty) => {
        // SAFETY: the tests pass what the C header declares.
        unsafe {
            let function = $crate::harness::NCCL.get::<extern "C" fn($(try_nccl!(@type $argument)),*) -> $result>(stringify!($name));
            function.unwrap()($($argument),*)
        }
    };
    (@type $argument:expr) => { _ };
}

macro_rules! nccl {
    ($($call:tt)*) => { assert_eq!(try_nccl!($($call)*), 0) };
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Id([u8; 128]);

/// Runs the calling test again in `count` processes, where it runs `body` with its rank.
fn spawn(count: usize, env: &[(&str, &str)], body: impl FnOnce(usize)) -> Vec<Output> {
    if let Ok(rank) = std::env::var("TEST_RANK") {
        // SAFETY: these have no preconditions. A hang then ends the process, and leaves no core.
        unsafe {
            libc::alarm(120);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
        }
        body(rank.parse().unwrap());
        std::process::exit(0);
    }
    let (program, links) = (
        std::env::current_exe().unwrap(),
        tempfile::tempdir().unwrap(),
    );
    for name in ["libcuda.so", "libnccl.so.2"] {
        std::os::unix::fs::symlink(
            program.with_file_name("libnccl_simulator.so"),
            links.path().join(name),
        )
        .unwrap();
    }
    let start = |rank: usize| {
        Command::new(&program)
            .args([
                "--exact",
                std::thread::current().name().unwrap(),
                "--nocapture",
            ])
            .env_clear()
            .envs(env.iter().copied())
            .env("LD_LIBRARY_PATH", links.path())
            .env("TEST_RANK", rank.to_string())
            .env("NCCL_HOSTID", rank.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut children: Vec<_> = (0..count).map(start).collect();
    if count > 1 {
        let mut lines = BufReader::new(children[0].stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let id = lines
            .find_map(|line| Some(line.split_once("id=")?.1.to_owned()))
            .unwrap();
        children[1..]
            .iter_mut()
            .for_each(|child| writeln!(child.stdin.take().unwrap(), "{id}").unwrap());
    }
    children
        .into_iter()
        .map(|child| child.wait_with_output().unwrap())
        .collect()
}

pub fn passes(env: &[(&str, &str)], body: impl FnOnce()) {
    assert_success(spawn(1, env, |_| body()));
}

/// Runs `body` on each rank of a comm of `count` processes, each its own host.
pub fn passes_in_processes(count: usize, body: impl FnOnce(Rank)) {
    assert_success(spawn(count, &[], |rank| {
        let mut id = Id([0; 128]);
        if rank == 0 {
            id = unique_id();
            println!("id={}", id.0.map(|byte| byte.to_string()).join(","));
        } else {
            let line = std::io::stdin().lines().next().unwrap().unwrap();
            id.0.iter_mut()
                .zip(line.split(','))
                .for_each(|(byte, text)| *byte = text.parse().unwrap());
        }
        let mut me = Rank {
            rank,
            comm: 0,
            stream: stream_on(0),
        };
        nccl!(ncclCommInitRank(
            &raw mut me.comm,
            count as i32,
            id,
            rank as i32
        ));
        body(me);
    }));
}

fn assert_success(outputs: Vec<Output>) {
    for output in outputs {
        assert!(
            output.status.success(),
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

pub fn aborts_with(message: &str, body: impl FnOnce()) {
    let output = spawn(1, &[], |_| body()).remove(0);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        stderr.contains("nccl-simulator: ") && stderr.contains(message),
        "{}: {stderr}",
        output.status
    );
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

pub fn unique_id() -> Id {
    let mut id = Id([0; 128]);
    nccl!(ncclGetUniqueId(&raw mut id));
    id
}

pub fn stream_on(device: usize) -> Arc<CudaStream> {
    CudaContext::new(device).unwrap().new_stream().unwrap()
}

pub fn live(kind: &CStr) -> usize {
    try_nccl!(ncclSimLiveObjects(kind.as_ptr()) -> usize)
}

pub fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

pub fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}

pub fn grouped(calls: impl FnOnce()) {
    nccl!(ncclGroupStart());
    calls();
    nccl!(ncclGroupEnd());
}

#[derive(Clone)]
pub struct Rank {
    pub rank: usize,
    pub comm: usize,
    pub stream: Arc<CudaStream>,
}

impl Rank {
    /// A comm with a rank on each of the first `N` devices.
    pub fn all<const N: usize>() -> [Rank; N] {
        let mut comms = [0_usize; N];
        nccl!(ncclCommInitAll(comms.as_mut_ptr(), N as i32, 0_usize));
        std::array::from_fn(|rank| Rank {
            rank,
            comm: comms[rank],
            stream: stream_on(rank),
        })
    }

    /// Like `all`, with the first collective, which blocks the host, behind it.
    pub fn all_connected<const N: usize>() -> [Rank; N] {
        let ranks = Self::all();
        let buffers = ranks.each_ref().map(|rank| rank.upload(&[0]));
        grouped(|| {
            ranks
                .iter()
                .zip(&buffers)
                .for_each(|(rank, buffer)| rank.sum(address(buffer), 1))
        });
        ranks
            .iter()
            .for_each(|rank| rank.stream.synchronize().unwrap());
        ranks
    }

    pub fn raw_stream(&self) -> usize {
        self.stream.cu_stream() as usize
    }

    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.stream.clone_htod(values).unwrap()
    }

    pub fn download<T: DeviceRepr>(&self, buffer: &CudaSlice<T>) -> Vec<T> {
        self.stream.clone_dtoh(buffer).unwrap()
    }

    /// Memory from NCCL's allocator.
    pub fn allocate(&self, len: usize) -> u64 {
        self.stream.context().bind_to_thread().unwrap();
        let mut address = 0_u64;
        nccl!(ncclMemAlloc(&raw mut address, len));
        address
    }

    /// An in-place sum of `i32`.
    pub fn sum(&self, address: u64, count: usize) {
        nccl!(ncclAllReduce(
            address,
            address,
            count,
            I32,
            SUM,
            self.comm,
            self.raw_stream()
        ));
    }

    pub fn async_error(&self) -> i32 {
        let mut error = -1;
        nccl!(ncclCommGetAsyncError(self.comm, &raw mut error));
        error
    }
}
