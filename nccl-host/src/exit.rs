//! Leaves in good order when the process exits with channels that were never dropped.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::node::Node;

static NODES: Mutex<Vec<Weak<Node>>> = Mutex::new(Vec::new());
static PROCESS: OnceLock<u32> = OnceLock::new();

/// Takes leave of all peers, as `exit` does by itself. For a process that is about to end without it.
pub extern "C" fn leave_all() {
    // A forked child has copies of the nodes, but not their threads.
    if PROCESS.get() != Some(&std::process::id()) {
        return;
    }
    let _ = std::panic::catch_unwind(|| {
        let nodes: Vec<_> = NODES.lock().iter().filter_map(Weak::upgrade).collect();
        nodes
            .iter()
            .for_each(|node| node.with(|engine| engine.exit()));
        for node in nodes {
            node.wait(|engine| engine.is_empty().then_some(()));
            node.await_end();
        }
    });
}

pub(crate) fn watch(node: &Arc<Node>) {
    PROCESS.get_or_init(|| {
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code)]
        // SAFETY: `leave_all` takes no arguments, does not unwind and never calls `exit`.
        unsafe {
            libc::atexit(leave_all)
        };
        std::process::id()
    });
    let mut nodes = NODES.lock();
    nodes.retain(|node| node.strong_count() > 0);
    nodes.push(Arc::downgrade(node));
}
