//! A communicator, and the rule that one thread at a time is inside it.

use super::call::UserOp;
use super::config::Config;
use super::devcomm::DeviceState;
use super::launch::LaunchState;
use super::registration::Registration;
use super::{Error, Status};
use crate::cuda::context::Context;
use crate::cuda::device;
use crate::env;
use crate::ffi::Out;
use crate::handles::{self, Handles};
use crate::net::{Address, Mailbox};
use crate::wait::{Flag, Watched};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

pub static COMMS: Handles<Comm> = Handles::new("comm");

pub struct Comm {
    pub handle: usize,
    pub context: &'static Context,
    pub config: Config,
    pub abort: Arc<Flag>,
    pub mailbox: Arc<Mailbox>,
    pub roster: OnceLock<Roster>,
    /// What `ncclCommGetAsyncError` reports.
    pub status: Watched<Status>,
    /// Its launches that graphs hold.
    pub graphs: Watched<usize>,
    pub state: Mutex<State>,
    /// The thread inside, and how many times.
    occupant: Mutex<Option<(ThreadId, usize)>>,
}

#[derive(Default)]
pub struct State {
    pub destroying: bool,
    pub finalized: bool,
    pub revoked: bool,
    pub splits: u64,
    /// The child that is being made, or whose making failed.
    pub child: Option<usize>,
    pub user_ops: BTreeMap<i32, UserOp>,
    pub registrations: BTreeMap<usize, Arc<Registration>>,
    pub launches: LaunchState,
    pub device: DeviceState,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub address: Address,
    pub host: u64,
    pub gpu: u64,
}

impl Member {
    pub fn to_words(self) -> [u64; 4] {
        [
            self.address.process,
            self.address.mailbox,
            self.host,
            self.gpu,
        ]
    }

    pub fn from_words([process, mailbox, host, gpu]: [u64; 4]) -> Self {
        Self {
            address: Address { process, mailbox },
            host,
            gpu,
        }
    }
}

pub struct Roster {
    pub rank: usize,
    pub size: usize,
    pub members: Vec<Member>,
    pub addresses: Vec<Address>,
}

/// A hash that is the same in every process.
pub fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Comm {
    pub fn new(device: usize, config: Config, abort: Arc<Flag>) -> Arc<Self> {
        let comm = Arc::new(Self {
            handle: handles::fresh(),
            context: Context::of_runtime(device),
            config,
            abort,
            mailbox: Mailbox::open(),
            roster: OnceLock::new(),
            status: Watched::new(Ok(())),
            graphs: Watched::new(0),
            state: Mutex::default(),
            occupant: Mutex::new(None),
        });
        COMMS.insert(comm.handle, comm.clone());
        comm
    }

    pub fn find(handle: usize) -> Result<Arc<Self>, Error> {
        match handle {
            0 => Err(warned!(INVALID_ARGUMENT, "comm argument is NULL")),
            _ => Ok(COMMS.get(handle)),
        }
    }

    pub fn as_member(&self) -> Member {
        let gpu =
            device::physical(self.context.device as i32).expect("a context's device exists") as u64;
        Member {
            address: self.mailbox.address,
            host: digest(env::text("NCCL_HOSTID").unwrap_or_else(env::host_name)),
            gpu,
        }
    }

    pub fn roster(&self) -> &Roster {
        self.roster.get().unwrap_or_else(|| {
            misuse!(
                "use of comm {:#x}, whose init has not succeeded",
                self.handle
            )
        })
    }

    /// NCCL's check before most calls. A raised abort flag hides any error.
    pub fn ensure_ready(&self) -> Status {
        match self.status.peek(|status| *status) {
            _ if self.abort.is_raised() => Ok(()),
            Err(Error::IN_PROGRESS) => Err(warned!(
                INVALID_ARGUMENT,
                "the comm is used before its previous operation ended"
            )),
            status => status,
        }
    }

    /// Runs a wait on the host, which the abort flag ends with an error.
    pub async fn abortable<T, E: Into<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Error> {
        self.abort
            .unless_raised(work)
            .await
            .ok_or(Error::INTERNAL)?
            .map_err(Into::into)
    }

    pub fn enter(self: &Arc<Self>, call: &str) -> Inside {
        let me = thread::current().id();
        let mut occupant = self.occupant.lock();
        let (thread, depth) = occupant.get_or_insert((me, 0));
        require!(
            *thread == me,
            "{call} on comm {:#x} while another thread is inside it",
            self.handle
        );
        require!(
            COMMS.contains(self.handle),
            "{call} on comm {:#x}, which was destroyed",
            self.handle
        );
        *depth += 1;
        Inside(self.clone())
    }

    /// Finds a comm and enters it.
    pub fn entered(call: &str, handle: usize) -> Result<Inside, Error> {
        Ok(Self::find(handle)?.enter(call))
    }
}

pub struct Inside(Arc<Comm>);

impl std::ops::Deref for Inside {
    type Target = Arc<Comm>;

    fn deref(&self) -> &Arc<Comm> {
        &self.0
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        let mut occupant = self.0.occupant.lock();
        *occupant = occupant
            .map(|(thread, depth)| (thread, depth - 1))
            .filter(|(_, depth)| *depth > 0);
    }
}

fn query(comm: usize, out: Out<i32>, value: impl FnOnce(&Comm) -> usize) -> Status {
    let comm = Comm::find(comm)?;
    comm.ensure_ready().map(|()| out.set(value(&comm) as i32))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: usize, out: Out<i32>) -> Status {
    query(comm, out, |comm| comm.roster().size)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: usize, out: Out<i32>) -> Status {
    query(comm, out, |comm| comm.roster().rank)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: usize, out: Out<i32>) -> Status {
    query(comm, out, |comm| comm.context.device)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: usize, out: Out<Status>) -> Status {
    out.set(Comm::find(comm)?.status.peek(|status| *status));
    Ok(())
}
