//! What concerns a whole process: signals, users, leaks and loading.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::CStr;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use libloading::Library;
use nccl_loopback::abi::{ADDRESS_BYTES, Gin, Net, Status};

use crate::calls::{Address, Network, accept, mesh, receive, run, send, test};
use crate::gpu::{Buffer, ask};

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

thread_local!(static HEAP_BYTES: Cell<isize> = const { Cell::new(0) });

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_zeroed(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

const ROLE: &str = "NCCL_LOOPBACK_TEST_ROLE";

/// The running test again, in a process of its own.
fn this_test_as(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(ROLE, role).stdout(Stdio::null());
    command
}

fn alone(body: impl FnOnce()) {
    if env::var_os(ROLE).is_some() {
        return body();
    }
    assert!(this_test_as("alone").status().unwrap().success());
}

fn address_named(name: &str) -> Address {
    let mut address = [0; ADDRESS_BYTES];
    address[..name.len()].copy_from_slice(name.as_bytes());
    address
}

fn name_of(address: &Address) -> &str {
    CStr::from_bytes_until_nul(address)
        .unwrap()
        .to_str()
        .unwrap()
}

#[test]
fn a_killed_peer_is_a_remote_error_and_raises_no_sigpipe() {
    if let Some(parent) = env::var(ROLE).ok().filter(|role| role != "alone") {
        let network = Network::new();
        network.connect(&address_named(&parent)).unwrap();
        eprintln!("{}", name_of(&network.listen().1));
        // Ends with the parent, should that fail before it kills us.
        std::io::stdin().lines().for_each(drop);
        return;
    }
    alone(|| {
        // SAFETY: this restores what a C program has, in a process that runs only this test.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let network = Network::new();
        let (listener, address) = network.listen();
        let mut peer = this_test_as(name_of(&address));
        let mut peer = peer
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let name = BufReader::new(peer.stderr.take().unwrap()).lines().next();
        let address = address_named(&name.unwrap().unwrap());
        let (sender, receiver) = (
            network.connect(&address).unwrap(),
            accept(listener).unwrap(),
        );
        let data = Buffer::zeroed(64 << 20);
        let requests = [
            send(sender, &data).unwrap(),
            receive(receiver, &data).unwrap(),
        ];
        assert_eq!(requests.map(test), [None; 2]);

        peer.kill().unwrap();
        peer.wait().unwrap();
        assert_eq!(requests.map(test), [Some(Err(Status::RemoteError)); 2]);
        assert_eq!(network.connect(&address), Err(Status::RemoteError));
    });
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_user_is_refused_in_both_directions() {
    alone(|| {
        // SAFETY: the call takes no memory, in a process that runs only this test.
        let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
        let network = Network::new();
        let (listener, address) = network.listen();
        become_user(65_534);
        assert_eq!(network.connect(&address), Err(Status::InvalidUsage));
        become_user(0);
        assert_eq!(accept(listener), None);
        network.connect(&address).unwrap();
        assert!(accept(listener).is_some());
    });
}

#[test]
fn communicators_leave_nothing_behind_even_when_aborted_half_made() {
    alone(|| {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let round = || {
            let (network, data) = (Network::new(), Buffer::zeroed(8));
            network.connect(&network.listen().1).unwrap();
            receive(network.pair().1, &data).unwrap();
            let ranks = mesh(2);
            ranks[0].signal(1, 0, None).unwrap();
            run(&ranks, || ranks[1].signals.word(0) == 1);
        };
        let usage = || {
            (
                count("/proc/self/fd"),
                count("/proc/self/task"),
                HEAP_BYTES.get(),
            )
        };
        round();
        let before = usage();
        (0..200).for_each(|_| round());
        assert_eq!(usage(), before);
        assert_eq!(ask("fake_live_objects"), 0);
    });
}

#[test]
fn a_thousand_windows_with_late_puts_leave_memory_flat() {
    let ranks = mesh(2);
    let mut heap = Vec::with_capacity(1000);
    for round in 1..=1000 {
        let data = Buffer::zeroed(4096);
        let [place, _] = [0, 1].map(|rank| (ranks[rank].window(&data), 0));
        ranks[0].put(1, place, place, 4096).unwrap();
        ranks.iter().rev().for_each(|rank| rank.deregister(place.0));
        ranks[0].signal(1, 0, None).unwrap();
        run(&ranks, || ranks[1].signals.word(0) == round);
        heap.push(HEAP_BYTES.get());
    }
    assert_eq!(heap[999], heap[9]);
}

#[test]
fn the_embedded_library_is_found_again_after_nccl_forgets_its_path() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join(nccl_loopback::FILE_NAME);
    fs::write(&path, nccl_loopback::LIBRARY).unwrap();
    for name in [path.as_os_str(), "libnccl-net.so".as_ref()] {
        // SAFETY: the library runs nothing when it loads, and exports tables of these types.
        unsafe {
            let library = Library::new(name).unwrap();
            let net = &**library.get::<*const Net>("ncclNetPlugin_v11").unwrap();
            let gin = &**library.get::<*const Gin>("ncclGinPlugin_v11").unwrap();
            for name in [net.name, gin.name] {
                assert_eq!(
                    CStr::from_ptr(name).to_str(),
                    Ok(nccl_loopback::NETWORK_NAME)
                );
            }
        }
    }
}
