//! Deaths at chosen moments of making a larger comm.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, process, thread};

use tracing::{Event, Metadata, Subscriber, span};

/// The threads in which the crate calls NCCL's init, and those that NCCL has started from them.
fn set_up_threads() -> BTreeSet<PathBuf> {
    let is_named =
        |task: &PathBuf| fs::read(task.join("comm")).is_ok_and(|name| name == b"nccl-set-up\n");
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.map(|task| task.path()).filter(is_named).collect()
}

/// Kills this process a while after it has next gone into NCCL's init.
pub fn die_inside_nccl(milliseconds: u64) {
    let earlier = set_up_threads();
    thread::spawn(move || {
        while set_up_threads().is_subset(&earlier) {
            thread::sleep(Duration::from_micros(200));
        }
        thread::sleep(Duration::from_millis(milliseconds));
        process::abort();
    });
}

/// Kills this process once all ranks have confirmed a larger comm, before it has voted on that.
pub fn die_at_the_vote() {
    tracing::subscriber::set_global_default(Voter).unwrap();
}

struct Voter;

impl Subscriber for Voter {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "nccl_host::channel::vote"
    }

    fn event(&self, _: &Event<'_>) {
        // The confirmation reaches the others before the news of the death.
        thread::sleep(Duration::from_secs(1));
        process::abort();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
