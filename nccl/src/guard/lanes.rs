//! Choosing the one shape of call for which a connection uses registrations.
//!
//! All ranks must switch at the same call, so the choice depends on nothing but the calls.

use std::collections::BTreeMap;

use nccl_host::{CallKind, Mark};

use super::Twins;

/// NCCL sends smaller calls through its own buffers anyway.
const SMALLEST_BYTES: usize = 64 << 10;
/// The first shape to come this often is chosen.
const SIGHTINGS: u32 = 32;
/// It then comes this often more before it is used. By then the ranks have heard from each other.
const PROBATION: u32 = 96;

/// A call's kind and size in bytes.
type Shape = (CallKind, usize);

/// On what terms a call may be launched.
#[derive(Debug, PartialEq)]
#[must_use]
pub(crate) enum Clearance {
    /// With its registrations, once the peers have matched the calls up to the mark.
    Direct(Mark),
    /// At its twin addresses. If there is a mark, a later call will need the peers to have matched it.
    Hidden(Option<Mark>),
}

/// Calls that share connections, and that all their ranks see in the same order.
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Lane {
    /// The commonest shapes so far.
    Counting([(Option<Shape>, u32); 16]),
    Chosen {
        shape: Shape,
        at: Mark,
        uses: u32,
    },
}

impl Default for Lane {
    fn default() -> Self {
        Self::Counting(Default::default())
    }
}

impl Lane {
    fn admit(&mut self, call: Shape, now: &Mark, is_captured: bool) -> Clearance {
        if let Self::Counting(tallies) = self {
            let best = tallies
                .iter_mut()
                .min_by_key(|(shape, count)| (*shape != Some(call), *count));
            let tally = best.expect("there are some");
            *tally = (
                Some(call),
                if tally.0 == Some(call) {
                    tally.1 + 1
                } else {
                    1
                },
            );
            if tally.1 == SIGHTINGS || is_captured {
                *self = Self::Chosen {
                    shape: call,
                    at: now.clone(),
                    uses: 0,
                };
            }
        }
        match self {
            Self::Chosen { shape, at, uses } if *shape == call => match *uses {
                // A graph is compared before it can run.
                _ if is_captured => Clearance::Direct(Mark::default()),
                PROBATION => Clearance::Direct(at.clone()),
                _ => {
                    *uses += 1;
                    Clearance::Hidden((*uses == PROBATION / 2).then(|| at.clone()))
                }
            },
            _ => Clearance::Hidden(None),
        }
    }
}

/// One comm's lanes.
#[derive(Default)]
pub(crate) struct Guard {
    pub twins: Twins,
    /// NCCL is sure to use a symmetric kernel for each call on windows that it has one for.
    pub is_always_symmetric: bool,
    collectives: Lane,
    /// By peer, and whether they are sends.
    transfers: BTreeMap<(usize, bool), Lane>,
}

impl Guard {
    /// For a call that NCCL could make straight on registered memory. `now` is its own mark.
    pub fn admit(
        &mut self,
        kind: CallKind,
        peer: usize,
        bytes: usize,
        now: &Mark,
        is_captured: bool,
    ) -> Clearance {
        let lane = match kind {
            _ if bytes < SMALLEST_BYTES => return Clearance::Hidden(None),
            CallKind::Send | CallKind::Recv => self
                .transfers
                .entry((peer, kind == CallKind::Send))
                .or_default(),
            _ => &mut self.collectives,
        };
        lane.admit((kind, bytes), now, is_captured)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn is_direct(guard: &mut Guard, kind: CallKind, bytes: usize, is_captured: bool) -> bool {
        let clearance = guard.admit(kind, 1, bytes, &Mark::default(), is_captured);
        matches!(clearance, Clearance::Direct(_))
    }

    #[test]
    fn a_loop_s_commonest_large_call_is_direct_from_its_128th_time() {
        let mut guard = Guard::default();
        for time in 1..200 {
            assert!(!is_direct(&mut guard, CallKind::AllReduce, 4, false));
            assert!(!is_direct(
                &mut guard,
                CallKind::Broadcast,
                time << 20,
                false
            ));
            for kind in [CallKind::AllGather, CallKind::Send, CallKind::Recv] {
                assert_eq!(is_direct(&mut guard, kind, 1 << 20, false), time >= 128);
            }
        }
    }

    #[test]
    fn no_lane_ever_has_two_direct_shapes() {
        for seed in 0..100 {
            let (mut random, mut guard) = (fastrand::Rng::with_seed(seed), Guard::default());
            let mut direct = HashSet::new();
            for _ in 0..3000 {
                let kind = [CallKind::AllReduce, CallKind::AllGather][random.usize(..2)];
                let bytes = random.usize(1..4) << 20;
                if is_direct(&mut guard, kind, bytes, random.usize(..500) == 0) {
                    direct.insert((kind, bytes));
                }
            }
            assert_eq!(direct.len(), 1, "seed {seed}");
        }
    }
}
