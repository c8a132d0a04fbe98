//! Making a comm from nothing.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use nccl_host::{Channel, Placement, UniqueId};

use super::Comm;
use super::core::fail_channel;
use super::start::init;
use crate::config::Settings;
use crate::{Config, Error, Result, cuda, library, log};

impl Comm {
    /// Joins the job that started this process: `nccl run`, Open MPI, MPICH, Slurm or torchrun. A
    /// process that none of them started is a job of one rank.
    ///
    /// It picks a GPU by the rank's place on its host, and returns once all ranks have joined. A
    /// rank that has been restarted returns once the others have called [`admit`](Self::admit).
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with settings.
    #[track_caller]
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let settings = prepare("from_env", config)?;
        let placement = Placement::from_env()?;
        let pick = |visible| placement.device(visible);
        if placement.restarts > 0 && placement.size > 1 {
            // First, since the others would stand still for it.
            let stream = stream_for(&settings, pick)?;
            log::warn(format_args!(
                "rank {} has been restarted, and waits up to {:?} for its job to admit it",
                placement.rank, settings.options.timeout
            ));
            let start = |channel| init(channel, settings.clone(), stream.clone());
            return Channel::rejoin(&placement, &settings.options, start);
        }
        let channel = Channel::from_placement(&placement, &settings.options)?;
        Self::on_new_stream(channel, settings, pick)
    }

    /// Joins the comm of `size` ranks that all pass the same `id`. An id serves one comm.
    ///
    /// The first ranks may come from a comm that they [`grow`](Self::grow).
    #[doc(
        alias = "ncclCommInitRank",
        alias = "ncclCommInitRankConfig",
        alias = "ncclGetUniqueId"
    )]
    #[track_caller]
    pub fn from_id(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        const CALL: &str = "from_id";
        if rank >= size {
            return Err(Error::Rank {
                call: CALL,
                argument: "rank",
                size,
                actual: rank,
            });
        }
        let settings = prepare(CALL, config)?;
        let channel = Channel::join(id, rank, size, &settings.options)?;
        // A launcher's word comes first: this comm may hold only some of the host's ranks.
        let launched = Placement::from_env()
            .ok()
            .filter(|placement| placement.size > 1);
        let local_rank = (0..rank)
            .filter(|&other| channel.host(other) == channel.host(rank))
            .count();
        Self::on_new_stream(channel, settings, |visible| {
            launched.map_or(local_rank % visible, |placement| placement.device(visible))
        })
    }

    /// One rank for each GPU that this process sees.
    ///
    /// Give each rank a thread, or drive them all from one thread inside a [`group`](crate::group).
    #[doc(alias = "ncclCommInitAll")]
    pub fn all_devices() -> Result<Vec<Self>> {
        let contexts = (0..library::device_count()?)
            .map(cuda::own_context)
            .collect::<Result<Vec<_>, _>>()?;
        Self::from_contexts(&contexts, &Config::new())
    }

    /// Like [`all_devices`](Self::all_devices), with one rank for each of your own contexts.
    pub fn from_contexts(contexts: &[Arc<CudaContext>], config: &Config) -> Result<Vec<Self>> {
        const CALL: &str = "from_contexts";
        if contexts.is_empty() {
            return Err(Error::invalid(
                CALL,
                "a comm needs at least one GPU, but none was given",
            ));
        }
        let settings = prepare(CALL, config)?;
        let streams = contexts
            .iter()
            .map(new_stream)
            .collect::<Result<Vec<_>>>()?;
        let channels = Channel::in_process(contexts.len(), &settings.options)?;
        let ranks = std::thread::scope(|scope| {
            let start = |(channel, stream)| {
                let settings = settings.clone();
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || init(Arc::new(channel), settings, stream))
            };
            let threads: Vec<_> = channels.into_iter().zip(streams).map(start).collect();
            let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| {
                let thread = thread.map_err(|error| {
                    Error::unsupported(CALL, format!("cannot start a thread: {error}"))
                })?;
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads
                .into_iter()
                .map(finish)
                .collect::<Vec<Result<Self>>>()
        });
        // The rank that went wrong has the cause; the others only heard of it.
        match ranks
            .iter()
            .filter_map(|rank| rank.as_ref().err())
            .min_by_key(|error| error.failure().is_some())
        {
            Some(cause) => Err(cause.clone()),
            None => ranks.into_iter().collect(),
        }
    }

    /// An unrelated comm of one rank, with this one's GPU and settings.
    pub(crate) fn alone(&self) -> Result<Self> {
        let config = self.core.settings.config.clone().name("probe");
        Ok(Self::from_contexts(std::slice::from_ref(self.context()), &config)?.remove(0))
    }

    #[track_caller]
    fn on_new_stream(
        channel: Channel,
        settings: Settings,
        pick: impl FnOnce(usize) -> usize,
    ) -> Result<Self> {
        let stream = stream_for(&settings, pick).map_err(|error| fail_channel(&channel, error))?;
        init(Arc::new(channel), settings, stream)
    }
}

/// A new stream in the config's context, or else on the GPU that `pick` takes of the visible ones.
fn stream_for(settings: &Settings, pick: impl FnOnce(usize) -> usize) -> Result<Arc<CudaStream>> {
    match &settings.config.context {
        Some(context) => new_stream(context),
        None => new_stream(&cuda::own_context(pick(library::device_count()?))?),
    }
}

/// Everything that can be refused before a peer is involved.
fn prepare(call: &'static str, config: &Config) -> Result<Settings> {
    let settings = config.resolve(call, "world")?;
    library::load()?;
    Ok(settings)
}

pub(super) fn new_stream(context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
    cuda::require_primary("init", context)?;
    Ok(context.new_stream()?)
}
