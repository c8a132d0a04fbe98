//! This process's place in its job, as its launcher describes it.

mod address;
mod ancestry;
mod launcher;

use std::fmt;

pub(crate) use address::Address;
use ancestry::Ancestor;
pub use launcher::Launcher;

use crate::{
    Error,
    net::{Network, Secret},
    rendezvous::MAX_RANKS,
    vars::Vars,
};

const ADDR: &str = "NCCL_RS_ADDR";
const RESTARTS: &str = "NCCL_RS_RESTARTS";
const SECRET: &str = "NCCL_RS_SECRET";

/// Which rank this process is, and how it finds the others.
#[derive(Clone)]
pub struct Placement {
    /// This process's rank in the job.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// This process's rank among those on its host.
    pub local_rank: usize,
    /// What started this process.
    pub launcher: Launcher,
    /// How often this rank has been restarted while its job went on.
    pub restarts: usize,
    /// The same on all ranks of this job and on no other, and as secret as the launcher allows.
    pub(crate) job: Secret,
    /// Rank 0's host, unless all ranks are on this one.
    pub(crate) address: Option<Address>,
    pub(crate) network: Network,
}

impl Placement {
    /// Reads the variables of the innermost launcher. With none, the process is a job of its own.
    pub fn from_env() -> Result<Self, Error> {
        Self::new(&Vars::of_this_process(), &ancestry::ancestors())
    }

    /// As [`from_env`](Self::from_env), but from these variables alone.
    pub fn from_vars<K: AsRef<str>, V: AsRef<str>>(
        vars: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, Error> {
        Self::new(&Vars::new(vars), &[])
    }

    /// The GPU for this rank: its local rank's if it sees all of the host's, the only one if it
    /// sees just its own.
    pub fn device(&self, visible_gpus: usize) -> usize {
        self.local_rank % visible_gpus.max(1)
    }

    fn new(vars: &Vars, ancestors: &[Ancestor]) -> Result<Self, Error> {
        let network = Network::new(vars)?;
        let Some(dialect) = launcher::innermost(vars, ancestors) else {
            let (launcher, job) = (Launcher::Alone, Secret::PUBLIC);
            return Ok(Self {
                rank: 0,
                size: 1,
                local_rank: 0,
                launcher,
                restarts: 0,
                job,
                address: None,
                network,
            });
        };
        let launcher = dialect.launcher;
        let required = |name| {
            let unset = || Error::environment(name, format!("is not set, but {} is", dialect.sign));
            vars.number(name)?.ok_or_else(unset)
        };
        let (rank, size) = (required(dialect.rank)?, required(dialect.size)?);
        if !(1..=MAX_RANKS).contains(&size) {
            let problem = format!("is {size}, but a job has 1 to {MAX_RANKS} ranks");
            return Err(Error::environment(dialect.size, problem));
        }
        if rank >= size {
            let problem = format!("is {rank}, but {} is only {size}", dialect.size);
            return Err(Error::environment(dialect.rank, problem));
        }
        if launcher == Launcher::NcclRun && size > 1 && vars.get(SECRET).is_none() {
            let problem = "is not set: give all ranks of the job the same random text";
            return Err(Error::environment(SECRET, problem));
        }

        let address = match dialect.spans_hosts(vars, size)? {
            Some(false) => None,
            None => address::of_rank_0(launcher, vars)?,
            Some(true) => Some(address::of_rank_0(launcher, vars)?.ok_or_else(|| {
                let problem = "is not set: a job on several hosts needs the name of rank 0's host";
                Error::environment(ADDR, problem)
            })?),
        };
        let local_rank = match vars.number(dialect.local_rank)? {
            Some(local_rank) => local_rank,
            None if address.is_none() => rank,
            None => 0,
        };
        let mut identity = dialect.job_identity(vars, ancestors);
        identity.push(vars.get(SECRET).unwrap_or_default());
        let parts: Vec<&[u8]> = identity.iter().map(|part| part.as_bytes()).collect();
        let job = Secret::PUBLIC.derive(&parts);
        Ok(Self {
            rank,
            size,
            local_rank,
            launcher,
            restarts: vars.number(RESTARTS)?.unwrap_or(0),
            job,
            address,
            network,
        })
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placement")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("local_rank", &self.local_rank)
            .field("launcher", &self.launcher)
            .field("restarts", &self.restarts)
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
