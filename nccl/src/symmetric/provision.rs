//! Meeting a devcomm's requirements, or saying why they cannot be met.

use super::layout::{Layout, Made, Order, RawDevComm};
use super::registry::{Object, Step};
use super::requirements::MOST_OF_EACH;
use super::status_block::StatusBlock;
use super::{DevComm, Requirements, Team, recycle};
use crate::kernel::reserved;
use crate::{Comm, Error, Result, environment};

const CALL: &str = "dev_comm";
/// NCCL 2.28's `NCCL_GIN_MAX_CONTEXTS`.
const MOST_CONTEXTS_ON_2_28: u64 = 4;

impl Comm {
    /// A [`DevComm`] that meets `requirements`. All ranks must call it, with equal ones.
    ///
    /// It first waits for the comm's work. Asking for what the comm lacks is an error that leaves it usable.
    #[track_caller]
    #[doc(alias = "ncclDevCommCreate")]
    pub fn dev_comm(&self, requirements: Requirements) -> Result<DevComm> {
        let step = Step::begin(self, CALL, &requirements.summary())?;
        requirements.validate(CALL)?;
        let layout = Layout::of(CALL, self.core.handle.nccl)?;
        step.capabilities()?.lsa.require(CALL, "the device API")?;
        let lsa = self.lsa_team()?;
        let prepared = step
            .order(&requirements, lsa, &layout)
            .and_then(|order| Ok((order, step.status()?, self.alloc(0)?)));
        let (order, status, mut token) = step.agree(prepared)?;

        let made = match step.reuse(&order)? {
            Some(made) => made,
            None => step.create(layout, order.clone())?,
        };
        token.tie(Box::new(
            step.admit(Object::DevComm(Box::new((order, made.clone())))),
        ));
        if made.gin_contexts < requirements.gin_contexts {
            let reason = format!(
                "`gin_contexts` is {}, but NCCL gave {}",
                requirements.gin_contexts, made.gin_contexts
            );
            return Err(Error::unsupported(CALL, reason));
        }
        Ok(DevComm::new(self, made, requirements, status, lsa, token))
    }
}

impl Step<'_> {
    /// Refuses whatever NCCL would drop, hang on, or spoil the comm over.
    fn order(&self, requirements: &Requirements, lsa: Team, layout: &Layout) -> Result<Order> {
        let capabilities = self.capabilities()?;
        let is_2_28 = matches!(layout, Layout::V2_28(_));
        if requirements.multimem || !requirements.multimem_teams.is_empty() {
            capabilities.multimem.require(CALL, "multimem")?;
        }
        for &team in &requirements.multimem_teams {
            if team.difference(lsa).next().is_some() {
                return Err(Error::invalid(
                    CALL,
                    format!("multimem for {team:?} needs it to lie within the LSA team, {lsa:?}"),
                ));
            }
            if is_2_28 && team != lsa {
                return Err(Error::unsupported(
                    CALL,
                    "NCCL 2.28 hangs on multimem for any team but the whole LSA team",
                ));
            }
        }

        let Requirements {
            rail_barriers,
            world_barriers,
            ..
        } = *requirements;
        let spans_nodes = lsa.size() < self.comm.size();
        let needs_gin =
            requirements.names_gin() || (spans_nodes && rail_barriers + world_barriers > 0);
        let gin =
            needs_gin || (is_2_28 && (spans_nodes || self.registry().objects.lock().gin_is_on));
        if gin {
            let feature = if needs_gin {
                "GIN"
            } else {
                "GIN, which NCCL 2.28 needs for any devcomm that spans nodes,"
            };
            capabilities.gin.require(CALL, feature)?;
        }
        let for_helpers = if gin {
            reserved::signals(rail_barriers, world_barriers) as u32
        } else {
            0
        };
        let order = Order {
            requirements: requirements.clone(),
            gin,
            signals: requirements.gin_signals + for_helpers,
            reserved_bytes: reserved::buffer_bytes(world_barriers, self.comm.size(), lsa.size()),
        };
        if is_2_28 && gin {
            self.fits_2_28(&order)?;
        }
        Ok(order)
    }

    /// That release takes its GIN limits from the environment, and ignores or fails on more.
    fn fits_2_28(&self, order: &Order) -> Result<()> {
        // The variables can only lower the limits: the proxy cuts numbers of signals to 16 bits.
        let limit = |name: &str, most: u64| {
            environment::get(name)
                .and_then(|text| text.parse().ok())
                .map_or(most, |set| most.min(set))
        };
        let objects = self.registry().objects.lock();
        let is_spare = objects.spare.iter().any(|(spare, _)| spare == order);
        let [signals, counters] = if is_spare {
            [0; 2]
        } else {
            cells_after(objects.cells_taken, order)
        };
        let needs = [
            (
                "GIN contexts",
                order.requirements.gin_contexts.into(),
                "NCCL_GIN_NCONTEXTS",
                MOST_CONTEXTS_ON_2_28,
            ),
            (
                "GIN signals in this comm",
                signals,
                "NCCL_GIN_SIGNAL_POOL_SIZE",
                MOST_OF_EACH.into(),
            ),
            (
                "GIN counters in this comm",
                counters,
                "NCCL_GIN_COUNTER_POOL_SIZE",
                MOST_OF_EACH.into(),
            ),
        ];
        match needs
            .into_iter()
            .find(|&(_, needed, variable, default)| needed > limit(variable, default))
        {
            Some((what, needed, variable, default)) => {
                let reason = format!(
                    "that takes {needed} {what}, but NCCL 2.28 has {} ({variable})",
                    limit(variable, default)
                );
                Err(Error::unsupported(CALL, reason))
            }
            None => Ok(()),
        }
    }

    fn status(&self) -> Result<StatusBlock> {
        let known = &self.registry().status;
        let block = match known.get() {
            Some(block) => block.clone(),
            None => StatusBlock::new(self.comm.stream_ref())?,
        };
        Ok(known.get_or_init(|| block).clone())
    }

    fn create(&self, layout: Layout, order: Order) -> Result<Made> {
        let mut objects = self.registry().objects.lock();
        if order.gin {
            (objects.gin_is_on, objects.cells_taken) =
                (true, cells_after(objects.cells_taken, &order));
        }
        drop(objects);
        // SAFETY: `set_up` passes a live, locked comm, and the ranks have compared their requirements.
        self.comm.core.set_up(CALL, move |inside| unsafe {
            layout.create(inside.raw(), &order)
        })
    }

    /// A retired devcomm that fits `order`, zeroed on all ranks. All ranks have the same spares.
    #[track_caller]
    fn reuse(&self, order: &Order) -> Result<Option<Made>> {
        let spare = &self.registry().objects;
        let found = spare
            .lock()
            .spare
            .iter()
            .enumerate()
            .find(|(_, spare)| spare.0 == *order)
            .map(|(at, spare)| (at, spare.1.clone()));
        let Some((
            at,
            made @ Made {
                raw: RawDevComm::V2_28(raw),
                ..
            },
        )) = found
        else {
            return Ok(None);
        };
        // SAFETY: all ranks have retired it, and the step began by waiting for the stream.
        let zeroed = unsafe { recycle::zero(&raw, self.comm.stream_ref()) };
        self.agree(zeroed.and_then(|()| self.wait()))?;
        spare.lock().spare.remove(at);
        Ok(Some(made))
    }
}

/// The signals and counters that a comm has taken once `order` is met.
fn cells_after([signals, counters]: [u64; 2], order: &Order) -> [u64; 2] {
    let for_barriers = order
        .requirements
        .rail_barriers
        .max(order.requirements.world_barriers);
    [
        signals + u64::from(order.signals + for_barriers),
        counters + u64::from(order.requirements.gin_counters),
    ]
}
