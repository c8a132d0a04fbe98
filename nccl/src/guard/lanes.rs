//! Choosing the one shape of call for which a connection uses registrations.
//!
//! All ranks must switch at the same call, so the choice depends on nothing but the calls.

use std::collections::BTreeMap;

use nccl_host::{CallKind, LaneKey};

use super::Twins;

/// NCCL sends smaller calls through its own buffers anyway.
const SMALLEST_BYTES: usize = 64 << 10;
/// The first shape whose tally gets this far is chosen.
const SIGHTINGS: u32 = 32;
/// It is used once it has come this often more, by when the host channel has usually answered.
const PROBATION: u32 = 96;
/// A shape that has not come for this many calls gives way to new ones.
const MEMORY: u64 = 1024;

/// A call's kind and size, as one number.
pub(crate) type Shape = u64;

/// On what terms a call may be launched.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub(crate) enum Clearance {
    /// At its twin addresses.
    Hidden,
    /// Likewise, but this shape is to be proposed to the lane's other ranks.
    Proposing(LaneKey, Shape),
    /// With its registrations, once the lane's ranks have this shape as their choice.
    OnceChosen(LaneKey, Shape),
    /// With its registrations.
    Direct,
}

/// Calls that share connections, and that all their ranks see in the same order.
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Lane {
    Counting(Tallies),
    Chosen { shape: Shape, uses: u32 },
}

impl Default for Lane {
    fn default() -> Self {
        Self::Counting(Default::default())
    }
}

impl Lane {
    fn admit(&mut self, key: LaneKey, call: Shape, is_captured: bool) -> Clearance {
        if let Self::Counting(tallies) = self
            && (is_captured || tallies.count(call) == SIGHTINGS)
        {
            *self = Self::Chosen {
                shape: call,
                uses: 0,
            };
        }
        match self {
            // A graph is compared before it can run.
            Self::Chosen { shape, .. } if *shape == call && is_captured => Clearance::Direct,
            Self::Chosen { shape, uses } if *shape == call => {
                let earlier = *uses;
                *uses = uses.saturating_add(1);
                match earlier {
                    0 => Clearance::Proposing(key, call),
                    1..PROBATION => Clearance::Hidden,
                    PROBATION => Clearance::OnceChosen(key, call),
                    _ => Clearance::Direct,
                }
            }
            _ => Clearance::Hidden,
        }
    }
}

/// The commonest of the recent shapes.
#[derive(Default)]
struct Tallies {
    calls: u64,
    /// Each with its count, and the number of its last call.
    shapes: [(Shape, u32, u64); 16],
}

impl Tallies {
    /// Counts `call`, in the place of a forgotten shape or the rarest if it has none.
    fn count(&mut self, call: Shape) -> u32 {
        self.calls += 1;
        let now = self.calls;
        let claim = |&&mut (shape, count, last): &&mut (Shape, u32, u64)| {
            (shape != call, now - last < MEMORY, count)
        };
        let place = self
            .shapes
            .iter_mut()
            .min_by_key(claim)
            .expect("there are some");
        *place = (call, if place.0 == call { place.1 + 1 } else { 1 }, now);
        place.1
    }
}

/// One comm's lanes.
#[derive(Default)]
pub(crate) struct Guard {
    pub twins: Twins,
    /// Whether NCCL is sure to use a symmetric kernel for each call on windows that it has one for.
    /// The comm's first window finds out.
    pub is_always_symmetric: Option<bool>,
    collectives: Lane,
    transfers: BTreeMap<LaneKey, Lane>,
}

impl Guard {
    /// For a call that NCCL could make straight on registered memory. An error that follows must
    /// fail the comm, since later calls take the clearance's terms as met.
    pub fn admit(
        &mut self,
        kind: CallKind,
        peer: usize,
        bytes: usize,
        is_captured: bool,
    ) -> Clearance {
        // Both ends of a transfer give it the same shape.
        let (key, kind) = match kind {
            _ if bytes < SMALLEST_BYTES => return Clearance::Hidden,
            CallKind::Send => (LaneKey::To(peer), kind),
            CallKind::Recv => (LaneKey::From(peer), CallKind::Send),
            _ => (LaneKey::Collectives, kind),
        };
        let lane = match key {
            LaneKey::Collectives => &mut self.collectives,
            _ => self.transfers.entry(key).or_default(),
        };
        lane.admit(key, (bytes as u64) << u8::BITS | kind as u64, is_captured)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn is_direct(guard: &mut Guard, kind: CallKind, bytes: usize, is_captured: bool) -> bool {
        let clearance = guard.admit(kind, 1, bytes, is_captured);
        matches!(clearance, Clearance::OnceChosen(..) | Clearance::Direct)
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
    fn the_sizes_of_a_warm_up_give_way_to_those_of_the_loop() {
        let mut guard = Guard::default();
        let warm_up = (1..=15).flat_map(|size| [size; 2]);
        let mut sizes = warm_up.chain([100, 101].repeat(700));
        assert!(sizes.any(|size| is_direct(&mut guard, CallKind::AllReduce, size << 20, false)));
    }

    #[test]
    fn a_loop_of_many_sizes_gets_one_that_is_direct() {
        for sizes in [17, 200] {
            let mut guard = Guard::default();
            let mut calls = (0..128).flat_map(|_| 1..=sizes);
            assert!(calls.any(|size| is_direct(
                &mut guard,
                CallKind::AllReduce,
                size << 20,
                false
            )));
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
