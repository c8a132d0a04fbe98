//! Groups: each thread's deferred work, run at its outermost `ncclGroupEnd`.

use super::comm::{Comm, Inside};
use super::launch::Launch;
use super::{Error, Status};
use crate::cuda::context;
use crate::ffi::Out;
use crate::handles::Live;
use crate::wait::{Flag, Task, all, block_on};
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// When a job runs. Each phase ends before the next begins, whatever the order of the calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Setup,
    Window,
    DevComm,
}

struct Job {
    phase: Phase,
    /// Raised if another job of the phase fails.
    abort: Option<Arc<Flag>>,
    run: Task<'static, Status>,
}

#[derive(Default)]
pub struct Group {
    error: Option<Error>,
    inside: Vec<Inside>,
    jobs: Vec<Job>,
    launches: Vec<Launch>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct SimInfo {
    size: usize,
    magic: u32,
    version: u32,
    estimated_microseconds: f32,
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    // With no destructor, it still works while the thread's other locals are dropped.
    static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default();
}

impl Group {
    /// This thread is inside the comm until the group ends.
    pub fn enter(&mut self, call: &str, handle: usize) -> Result<Arc<Comm>, Error> {
        let inside = Comm::entered(call, handle)?;
        let comm = inside.clone();
        self.inside.push(inside);
        Ok(comm)
    }

    pub fn defer(
        &mut self,
        phase: Phase,
        abort: Option<&Arc<Flag>>,
        run: impl Future<Output = Status> + 'static,
    ) {
        self.jobs.push(Job {
            phase,
            abort: abort.cloned(),
            run: Box::pin(run),
        });
    }

    pub fn launch_of(&mut self, comm: &Arc<Comm>) -> &mut Launch {
        let known = self
            .launches
            .iter()
            .position(|launch| Arc::ptr_eq(&launch.comm, comm));
        let index = known.unwrap_or_else(|| {
            self.launches.push(Launch::new(comm.clone()));
            self.launches.len() - 1
        });
        &mut self.launches[index]
    }

    fn run_phase(&mut self, phase: Phase) -> Status {
        let jobs: Vec<_> = self.jobs.extract_if(.., |job| job.phase == phase).collect();
        let flags: Vec<_> = jobs
            .iter()
            .filter_map(|job| job.abort.clone())
            .filter(|_| jobs.len() > 1)
            .collect();
        let first_error = Cell::new(None);
        let watch = async |job: Job| {
            if let Err(error) = job.run.await {
                first_error.set(first_error.get().or(Some(error)));
                flags
                    .iter()
                    .filter(|_| error != Error::IN_PROGRESS)
                    .for_each(|flag| flag.set(true));
            }
        };
        block_on(all(jobs
            .into_iter()
            .map(|job| Box::pin(watch(job)) as Task<()>)
            .collect()));
        first_error.get().map_or(Ok(()), Err)
    }

    fn run(mut self, estimate: Option<&mut f32>) -> Status {
        self.error.map_or(Ok(()), Err)?;
        if self.jobs.is_empty() && self.launches.is_empty() {
            // NCCL 2.28 never frees its record of such a group.
            std::mem::forget(Live::new("empty group"));
            return Ok(());
        }
        let launches = std::mem::take(&mut self.launches);
        for launch in launches.iter().filter(|_| estimate.is_none()) {
            self.defer(
                Phase::Setup,
                Some(&launch.comm.abort),
                launch.connect_peers(),
            );
        }
        [Phase::Setup, Phase::Window, Phase::DevComm]
            .into_iter()
            .try_for_each(|phase| self.run_phase(phase))?;
        // Even an estimate connects the collectives.
        for launch in &launches {
            self.defer(
                Phase::Setup,
                Some(&launch.comm.abort),
                launch.connect_collectives(),
            );
        }
        self.run_phase(Phase::Setup)?;
        match estimate {
            Some(time) => {
                *time = launches
                    .iter()
                    .rev()
                    .find_map(Launch::estimate)
                    .unwrap_or(*time)
            }
            None => launches.into_iter().try_for_each(Launch::enqueue)?,
        }
        context::restore_like_runtime();
        Ok(())
    }
}

/// Makes a call in a group of its own, or as part of the open one, which its failure spoils.
pub fn call(add: impl FnOnce(&mut Group) -> Status) -> Status {
    ncclGroupStart()?;
    let added =
        GROUP.with_borrow_mut(|group| add(group).inspect_err(|&error| group.error = Some(error)));
    end(None).and(added)
}

pub fn is_open() -> bool {
    DEPTH.get() > 0
}

fn end(estimate: Option<&mut f32>) -> Status {
    DEPTH.set(
        DEPTH
            .get()
            .checked_sub(1)
            .ok_or_else(|| warned!(INVALID_USAGE, "ncclGroupEnd: not in a group call."))?,
    );
    if is_open() {
        Ok(())
    } else {
        ManuallyDrop::into_inner(GROUP.take()).run(estimate)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    DEPTH.set(DEPTH.get() + 1);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> Status {
    end(None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(out: Out<SimInfo>) -> Status {
    let Some(mut info) = out.as_input().get() else {
        return end(None);
    };
    if info.magic != 0x7468_5283 {
        _ = call(|_| {
            Err(warned!(
                INVALID_ARGUMENT,
                "ncclSimInfo_t was not made with NCCL_SIM_INFO_INITIALIZER"
            ))
        });
    }
    end(Some(&mut info.estimated_microseconds)).map(|()| out.set(info))
}
