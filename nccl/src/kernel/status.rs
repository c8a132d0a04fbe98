//! The block of mapped host memory through which kernels report a failure and the host stops them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use parking_lot::Mutex;

/// Kernels' names, indexed by [`Status::kernel`], which is too small to hold one.
static KERNEL_NAMES: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

/// The number by which a kernel called `name` signs its reports. Zero stands for no kernel.
pub(crate) fn kernel_number(name: &'static str) -> u16 {
    let mut names = KERNEL_NAMES.lock();
    let index = names.iter().position(|known| *known == name);
    let index = index.unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    });
    u16::try_from(index + 1).unwrap_or(0)
}

/// Mirrors `nccl_rs::detail::Status` in `nccl_rs/status.cuh`. All zeros means that all is well.
///
/// The host writes only `abort` and the GPU only the rest, since atomics do not span PCIe.
#[repr(C, align(16))]
#[derive(Debug, Default)]
pub(crate) struct Status {
    abort: AtomicU32,
    /// Taken by the first thread to fail, which alone fills in the fields below.
    claimed: AtomicU32,
    /// Written last. The numbers are those of `nccl_rs::detail::Fault`.
    fault: AtomicU32,
    kernel: AtomicU32,
    block: AtomicU32,
    thread: AtomicU32,
    /// The signal, counter, barrier or slot.
    id: AtomicU32,
    /// A world rank, or the GIN context where no single peer is concerned.
    place: AtomicI32,
    wanted: AtomicU64,
    found: AtomicU64,
    /// How long a wait lasted.
    waited_ns: AtomicU64,
    unused: AtomicU64,
    /// From checks in inner loops, which write one store's worth: `wanted`, then `found`, the
    /// kernel and the fault in 40, 16 and 8 bits.
    bad_view: [AtomicU64; 2],
    bad_index: [AtomicU64; 2],
}

impl Status {
    /// Ends every wait in this devcomm's kernels, now and from now on.
    pub(crate) fn abort(&self) {
        self.abort.store(1, Release);
    }

    /// The first failure that a kernel reported.
    pub(crate) fn error(&self) -> Option<String> {
        // A bad view is empty, which leads to the other kinds.
        let report = Report::noted(&self.bad_view)
            .or_else(|| self.report())
            .or_else(|| Report::noted(&self.bad_index))?;
        let name = KERNEL_NAMES
            .lock()
            .get((report.kernel as usize).wrapping_sub(1))
            .copied()
            .unwrap_or("?");
        let thread = report
            .thread
            .map(|(block, thread)| format!("thread {thread} of block {block} in "));
        Some(format!(
            "{}kernel `{name}` {}",
            thread.unwrap_or_default(),
            report.describe()
        ))
    }

    fn report(&self) -> Option<Report> {
        let fault = self.fault.load(Acquire);
        (fault != 0).then(|| Report {
            fault,
            kernel: self.kernel.load(Relaxed),
            thread: Some((self.block.load(Relaxed), self.thread.load(Relaxed))),
            id: self.id.load(Relaxed),
            place: self.place.load(Relaxed),
            wanted: self.wanted.load(Relaxed),
            found: self.found.load(Relaxed),
            waited_ns: self.waited_ns.load(Relaxed),
        })
    }
}

#[derive(Default)]
struct Report {
    fault: u32,
    kernel: u32,
    thread: Option<(u32, u32)>,
    id: u32,
    place: i32,
    wanted: u64,
    found: u64,
    waited_ns: u64,
}

impl Report {
    fn noted([wanted, packed]: &[AtomicU64; 2]) -> Option<Self> {
        let (packed, wanted) = (packed.load(Acquire), wanted.load(Relaxed));
        let (fault, kernel, found) = (
            (packed as u8).into(),
            ((packed >> 8) as u16).into(),
            packed >> 24,
        );
        (fault != 0).then(|| Self {
            fault,
            kernel,
            place: wanted as i32,
            wanted,
            found,
            ..Self::default()
        })
    }

    fn describe(&self) -> String {
        let Self {
            fault,
            id,
            place,
            wanted,
            found,
            ..
        } = *self;
        let seconds = self.waited_ns as f64 / 1e9;
        let waited = format!("gave up after waiting {seconds:.1} s for");
        let unreserved = |what: &str| {
            format!("used {what} {id}, but the devcomm's requirements reserve {found}")
        };
        match fault {
            1 => format!(
                "{waited} signal {id} on GIN context {place} to reach {wanted}; it is at {found}"
            ),
            2 => format!(
                "{waited} counter {id} on GIN context {place} to reach {wanted}; it is at {found}"
            ),
            3 => format!("{waited} room in the GIN queue to rank {place}"),
            4 => format!("{waited} its puts to rank {place} to be flushed"),
            5 if place < 0 => format!("{waited} its team at multimem barrier {id}"),
            5 => format!("{waited} rank {place} at LSA barrier {id}"),
            6 => format!(
                "{waited} {} of its team's ranks at barrier {id} on GIN context {place}",
                wanted.wrapping_sub(found)
            ),
            7 => format!("{waited} slot {id} of a low-latency all-to-all"),
            8 => format!("{waited} its own condition {id}"),
            9 => format!("put {wanted} elements to rank {place}, into a span of only {found}"),
            10 => format!("reached for {wanted} elements of a span of only {found}"),
            11 => format!("named rank {place} of a team of {found}"),
            12 => unreserved("signal"),
            13 => unreserved("counter"),
            14 => unreserved("barrier"),
            15 => "used GIN, which the devcomm's requirements did not turn on".to_owned(),
            16 => "used multimem, which the devcomm's requirements did not turn on".to_owned(),
            17 => format!(
                "viewed a span as a type that needs {wanted}-byte alignment, which it lacks"
            ),
            18 => format!("used GIN to reach rank {place}, to which it has no connection"),
            19 => format!("called fail({id})"),
            20 => format!("{waited} data from rank {place}"),
            _ => format!("reported unknown fault {fault}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_says_who_waited_for_what() {
        let status = Status::default();
        assert_eq!(status.error(), None);
        status.kernel.store(kernel_number("shift").into(), Relaxed);
        status.block.store(2, Relaxed);
        status.id.store(3, Relaxed);
        status.wanted.store(7, Relaxed);
        status.found.store(6, Relaxed);
        status.waited_ns.store(1_500_000_000, Relaxed);
        assert_eq!(status.error(), None, "a report counts once it is complete");
        status.fault.store(1, Release);
        assert_eq!(
            status.error().unwrap(),
            "thread 0 of block 2 in kernel `shift` gave up after waiting 1.5 s for signal 3 on GIN \
             context 0 to reach 7; it is at 6"
        );
    }
}
