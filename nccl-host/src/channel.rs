//! One comm's host channel.

mod admission;
mod opening;
mod scouts;
mod vote;

use std::{
    collections::{HashMap, HashSet},
    fmt,
    panic::Location,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Cause, Error, Failure, Mark, Options, Recorder,
    digest::mix,
    engine::{FLOOD_LIMIT, Kin, LaneKey, Plan, Roster, Status, Step},
    node::Node,
    rendezvous::{Occasion, check_rank},
    wire::Id,
};

/// The most bytes in one all-gather, over all ranks.
const GATHER_BYTES: usize = 64 << 20;
/// How long a new job waits for its first connections, and `Drop` for the comm to close.
const BRIEFLY: Duration = Duration::from_secs(1);

/// What the ranks of one comm say to each other outside NCCL.
///
/// Dropping it leaves the comm in good order, or reports [`Cause::Panicked`] during a panic.
pub struct Channel {
    node: Arc<Node>,
    id: Id,
    roster: Arc<Roster>,
    status: Arc<Status>,
    recorder: Mutex<Option<Recorder>>,
    offspring: Mutex<Offspring>,
    /// The meeting that restarted ranks would return to.
    origin: Option<Occasion>,
    newcomers: Vec<usize>,
    scouts: Mutex<Option<scouts::Scouts>>,
}

/// How often each list of ranks was made into a comm, so that each gets an id of its own.
#[derive(Default)]
struct Offspring {
    /// The all-gather that `children` followed.
    gather: u64,
    children: HashMap<u64, u64>,
    successors: HashMap<u64, u64>,
    siblings: HashMap<u64, u64>,
}

impl Channel {
    fn open(node: &Arc<Node>, id: Id, kin: Kin, roster: Arc<Roster>, o: &Options) -> Self {
        let (recorder, ring) = Recorder::new(node.clone(), id, &roster);
        let plan = Plan {
            id,
            kin,
            roster: roster.clone(),
            options: o.clone(),
        };
        let status = node.with(|engine| engine.open(plan, ring));
        tracing::debug!(
            comm = o.name,
            rank = roster.rank,
            size = roster.size(),
            "channel opened"
        );
        let (recorder, offspring) = (Mutex::new(Some(recorder)), Mutex::default());
        Self {
            node: node.clone(),
            id,
            roster,
            status,
            recorder,
            offspring,
            origin: None,
            newcomers: Vec::new(),
            scouts: Mutex::new(None),
        }
    }

    /// Opens a channel of some of these ranks, in which this one's newcomers still count as such.
    fn descendant(&self, id: Id, kin: Kin, roster: Arc<Roster>, o: &Options) -> Self {
        let newcomers = self.newcomers.iter().map(|&rank| self.job_rank(rank));
        let mut newcomers: Vec<_> = newcomers
            .filter_map(|job_rank| roster.rank_of(job_rank))
            .collect();
        newcomers.sort_unstable();
        let mut descendant = Self::open(&self.node, id, kin, roster, o);
        descendant.newcomers = newcomers;
        descendant
    }

    /// Opens the channel that takes over from this one.
    fn succeed(&self, id: Id, roster: Arc<Roster>, o: &Options) -> Self {
        self.recall_scouts();
        let mut successor = self.descendant(id, Kin::Successor(self.id), roster, o);
        successor.origin = self.origin.clone();
        successor
    }

    /// Refuses `call` if this is a [`borrowed`](Self::borrowed) channel.
    pub fn require_peers(&self, call: &'static str) -> Result<(), Error> {
        match self.is_borrowed() {
            true => Err(Error::Borrowed(call)),
            false => Ok(()),
        }
    }

    /// Whether it was made by [`borrowed`](Self::borrowed).
    pub fn is_borrowed(&self) -> bool {
        self.roster.is_borrowed
    }

    /// This process's rank in the comm.
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// The number of ranks in the comm.
    pub fn size(&self) -> usize {
        self.roster.size()
    }

    /// The comm's name.
    pub fn name(&self) -> &str {
        &self.roster.name
    }

    /// The number that `rank` had when the job met. Panics if `rank` is out of range.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.roster.members[rank]
    }

    /// The number of ranks that the job met with.
    pub fn job_size(&self) -> usize {
        self.roster.directory.size()
    }

    /// The name of `rank`'s host. Panics if `rank` is out of range.
    pub fn host(&self, rank: usize) -> &str {
        self.roster.host(rank)
    }

    /// Gives every rank's bytes to every rank: at most 64 MiB in all, in equal shares.
    ///
    /// It takes its place among the comm's collectives, under the name `what`. It ends at once on
    /// a failure, and at the timeout with a failure that names who is missing.
    #[track_caller]
    pub fn all_gather(&self, what: &'static str, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.require_peers(what)?;
        let limit = GATHER_BYTES / self.size();
        if mine.len() > limit {
            return Err(Error::TooLarge {
                actual: mine.len(),
                limit,
            });
        }
        let step = Step::Exchange {
            what,
            site: Location::caller(),
        };
        let key = self
            .node
            .with(|engine| engine.start_gather(self.id, step, mine));
        let parts =
            self.node.wait(
                |engine| match key.map(|key| engine.take_gather(self.id, key)) {
                    Some(None) if self.failure().is_none() => None,
                    outcome => Some(outcome.flatten()),
                },
            );
        parts
            .flatten()
            .ok_or_else(|| self.fail(Cause::Aborted).into())
    }

    /// Like [`all_gather`](Self::all_gather), for values.
    #[track_caller]
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        what: &'static str,
        mine: &T,
    ) -> Result<Vec<T>, Error> {
        let garbled = |_| Error::Garbled(what);
        let all = self.all_gather(what, &postcard::to_stdvec(mine).map_err(garbled)?)?;
        all.iter()
            .map(|bytes| postcard::from_bytes(bytes).map_err(garbled))
            .collect()
    }

    /// The channel of a split child, whose rank `i` is this comm's `ranks[i]`. Its members call it
    /// right after the same [`all_gather`](Self::all_gather); it waits for nobody. The child is of
    /// the same family and may outlive its parent.
    pub fn subset(&self, ranks: &[usize], o: &Options) -> Result<Self, Error> {
        let roster = self.select(ranks, o)?;
        let gather = self.node.with(|engine| engine.last_gather(self.id));
        let mut offspring = self.offspring.lock();
        if std::mem::replace(&mut offspring.gather, gather) != gather {
            offspring.children.clear();
        }
        let id = next_id(&mut offspring.children, mix(self.id, [1, gather]), ranks);
        drop(offspring);
        let child = self.descendant(id, Kin::Child(self.id), roster, o);
        child
            .failure()
            .map_or(Ok(child), |failure| Err(failure.into()))
    }

    /// The channel of a shrunken comm, whose rank `i` is this comm's `ranks[i]`. Exactly those
    /// ranks call it; it waits for nobody, and works on a failed channel. It starts a new family,
    /// which neither the old one's failures nor the fate of the other ranks can touch.
    pub fn survivors(&self, ranks: &[usize], o: &Options) -> Result<Self, Error> {
        let roster = self.select(ranks, o)?;
        let id = next_id(
            &mut self.offspring.lock().successors,
            mix(self.id, [2]),
            ranks,
        );
        Ok(self.succeed(id, roster, o))
    }

    /// Another channel of the same ranks, which all must call this equally often. It waits for
    /// nobody. The two are of different families, so neither's failure is the other's.
    pub fn sibling(&self, o: &Options) -> Result<Self, Error> {
        let roster = self.select(&(0..self.size()).collect::<Vec<_>>(), o)?;
        let id = next_id(&mut self.offspring.lock().siblings, mix(self.id, [4]), &[]);
        Ok(Self::open(&self.node, id, Kin::First, roster, o))
    }

    fn select(&self, ranks: &[usize], o: &Options) -> Result<Arc<Roster>, Error> {
        self.require_peers("a new comm")?;
        let mut seen = HashSet::new();
        for &rank in ranks {
            check_rank(rank, self.size())?;
            if !seen.insert(rank) {
                return Err(Error::BadRank(format!("rank {rank} is listed twice")));
            }
        }
        self.roster.select(&o.name, ranks).ok_or_else(|| {
            Error::BadRank(format!(
                "rank {} is not among the ranks that it lists",
                self.rank()
            ))
        })
    }

    /// Agrees with the other ranks that call it on who is left. Returns their channel, the root of
    /// a new family, and each old rank's new number. A healthy comm is revoked first.
    ///
    /// A live rank is waited for until `o.timeout`, unless the failure named it as stalled. If a
    /// rank is lost just after the agreement, the new channel fails: call `recover` on that one.
    ///
    /// # Errors
    /// [`Error::Excluded`] if the others went on without this rank, and [`Error::NoMajority`] if
    /// those in reach are no more than half of the ranks that are not proven dead.
    pub fn recover(&self, o: &Options) -> Result<(Self, Vec<Option<usize>>), Error> {
        self.require_peers("recover")?;
        self.node
            .with(|engine| engine.start_recovery(self.id, o.timeout))?;
        let outcome = self.node.wait(|engine| engine.recovery_outcome(self.id));
        let ranks = outcome.ok_or_else(|| self.fail(Cause::Aborted))??;
        let mut map = vec![None; self.size()];
        for (new, &old) in ranks.iter().enumerate() {
            map[old] = Some(new);
        }
        tracing::info!(
            comm = self.name(),
            survivors = ranks.len(),
            of = self.size(),
            "recovered"
        );
        let id = next_id(&mut HashMap::new(), mix(self.id, [3]), &ranks);
        let roster = self.select(&ranks, o)?;
        Ok((self.succeed(id, roster, o), map))
    }

    /// The comm's first failure, if it has failed.
    #[inline]
    pub fn failure(&self) -> Option<Arc<Failure>> {
        self.status.failure.get().cloned()
    }

    /// Fails the comm with this rank to blame, unless it has failed already, and returns its first
    /// failure. It waits for nobody.
    pub fn fail(&self, cause: Cause) -> Arc<Failure> {
        self.node.with(|engine| engine.fail(self.id, cause.clone()));
        // The engine has forgotten the comm only if the process is exiting.
        let unheard = || Arc::new(self.roster.blame([self.rank()], cause));
        self.status.failure.get_or_init(unheard).clone()
    }

    /// Calls `f` once when the comm fails, or now if it has. It may run on the channel's own
    /// thread, so it must be quick, and the channel's blocking calls give up at once there.
    #[allow(
        clippy::type_complexity,
        reason = "an alias would hide what callers must pass"
    )]
    pub fn on_failure(&self, f: Box<dyn Fn(&Arc<Failure>) + Send + Sync>) {
        self.node.with(|engine| engine.on_failure(self.id, f));
    }

    /// The comm's recorder. Panics if it was taken before.
    pub fn recorder(&self) -> Recorder {
        self.recorder
            .lock()
            .take()
            .expect("a channel's recorder is taken only once")
    }

    /// Starts confirming the calls up to `mark` now. It waits for nobody.
    pub fn request(&self, mark: &Mark) {
        if self.status.confirmed.load(Ordering::Acquire) < mark.0 {
            self.node.with(|engine| engine.hurry(self.id, mark.0));
        }
    }

    /// Whether every peer has matched the calls up to `mark` and the comm is healthy.
    ///
    /// Ask *after* seeing the GPU's work complete: `true` then also means that no peer had aborted
    /// it. So a rank that was stopped gets `false` until it has read its sockets.
    #[inline]
    pub fn confirmed(&self, mark: &Mark) -> bool {
        self.status.confirmed.load(Ordering::Acquire) >= mark.0
            && (self.size() == 1 || self.node.is_fresh())
            && self.status.failure.get().is_none()
    }

    /// Proposes a value for `lane`. Its ranks all come to hold the first that any of them proposes,
    /// with no help from their programs. It waits for nobody. Panics if the lane's rank is out of range.
    pub fn propose(&self, lane: LaneKey, value: u64) {
        (self.node).with(|engine| engine.propose(self.id, lane, value));
    }

    /// The value that the ranks of `lane` hold, once this one has heard it.
    pub fn chosen(&self, lane: LaneKey) -> Option<u64> {
        self.node.with(|engine| engine.chosen(self.id, lane))
    }

    /// Reports that the wait `what` has passed the limit. Within about half a second it finds the
    /// ranks that are behind or silent, and fails the family naming them.
    pub fn time_out(&self, what: &str) -> Arc<Failure> {
        self.node.with(|engine| engine.time_out(self.id, what));
        self.node
            .wait(|_| self.failure())
            .unwrap_or_else(|| self.fail(Cause::Aborted))
    }

    /// Returns once every responsive rank knows of the failure, or after 0.3 s, and this rank's
    /// flight record is written. Returns at once on a healthy comm.
    pub fn await_failure_known(&self) {
        self.node
            .wait_at_most(FLOOD_LIMIT, |engine| engine.failure_is_known(self.id));
        self.node.await_trace();
    }

    /// Tells the ranks on this host that this rank's program knows of the failure, and waits up to
    /// `limit` until each has said the same or is gone. One that was named as stalled is not waited for.
    pub fn brace_with_host(&self, limit: Duration) {
        let beside = |&rank: &usize| {
            !self.is_borrowed() && rank != self.rank() && self.host(rank) == self.host(self.rank())
        };
        let mut ranks: Vec<_> = (0..self.size()).filter(beside).collect();
        self.node.with(|engine| engine.brace(self.id, &ranks));
        if let Some(failure) = self
            .failure()
            .filter(|failure| matches!(failure.cause, Cause::TimedOut { .. }))
        {
            ranks.retain(|&rank| !failure.job_ranks().contains(&self.job_rank(rank)));
        }
        self.node
            .wait_at_most(limit, |engine| engine.are_braced(self.id, &ranks));
    }
}

fn next_id(made: &mut HashMap<u64, u64>, seed: u64, ranks: &[usize]) -> Id {
    let list = mix(seed, ranks.iter().map(|&rank| rank as u64));
    let count = made.entry(list).or_default();
    *count += 1;
    mix(list, [*count])
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.node.with(|engine| {
            if std::thread::panicking() {
                engine.fail(self.id, Cause::Panicked(String::new()));
            }
            engine.leave(self.id);
        });
        self.node
            .wait_at_most(BRIEFLY, |engine| !engine.is_open(self.id));
        self.node.await_end();
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("failure", &self.failure())
            .finish()
    }
}
