//! Teams: evenly spaced sets of ranks.

use std::ffi::c_int;

use nccl_sys::{Library, ncclComm_t, ncclTeam_t};

use crate::{Comm, Error, Result, cuda};

/// An evenly spaced set of a comm's ranks that includes this one, which is why each rank has a
/// value of its own. It has the layout of `ncclTeam`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ncclTeam_t")]
#[repr(C)]
pub struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

impl Team {
    /// The number of ranks in it.
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// This rank's number in it.
    pub fn rank(self) -> usize {
        self.rank as usize
    }

    /// The distance in world ranks from one member to the next.
    pub fn stride(self) -> usize {
        self.stride as usize
    }

    /// This rank's run, when the team is cut into runs of `inner_size` neighbours.
    #[doc(alias = "ncclTeamInnerFactor")]
    pub fn inner_factor(self, inner_size: usize) -> Result<Self> {
        let size = self.divisor("inner_factor", inner_size)?;
        Ok(Self {
            size,
            rank: self.rank % size,
            ..self
        })
    }

    /// The ranks that have this rank's place in their runs of `inner_size` neighbours.
    #[doc(alias = "ncclTeamOuterFactor")]
    pub fn outer_factor(self, inner_size: usize) -> Result<Self> {
        let run = self.divisor("outer_factor", inner_size)?;
        Ok(Self {
            size: self.size / run,
            rank: self.rank / run,
            stride: self.stride * run,
        })
    }

    fn divisor(self, call: &'static str, inner_size: usize) -> Result<c_int> {
        if !self.size().is_multiple_of(inner_size) {
            return Err(Error::invalid(
                call,
                format!(
                    "`inner_size` must divide {}, but is {inner_size}",
                    self.size
                ),
            ));
        }
        Ok(inner_size as c_int)
    }

    /// The number in this team of the one that is `rank` in `other`, if it is a member of both.
    #[doc(alias = "ncclTeamRankToTeam")]
    pub fn rank_of(self, other: Self, rank: usize) -> Option<usize> {
        let rank = c_int::try_from(rank)
            .ok()
            .filter(|&rank| rank < other.size)?;
        let distance = (rank - other.rank) * other.stride;
        let here = self.rank + distance / self.stride;
        (distance % self.stride == 0 && (0..self.size).contains(&here)).then_some(here as usize)
    }

    /// Whether the one that is `rank` in `other` is a member of this team.
    #[doc(alias = "ncclTeamRankIsMember")]
    pub fn contains(self, other: Self, rank: usize) -> bool {
        self.rank_of(other, rank).is_some()
    }

    /// The members that are not in `other`, as ranks of this team, in order.
    #[doc(alias = "ncclTeamRankInDifference")]
    pub fn difference(self, other: Self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |&rank| !other.contains(self, rank))
    }

    pub(super) fn raw(self) -> ncclTeam_t {
        ncclTeam_t {
            nRanks: self.size,
            rank: self.rank,
            stride: self.stride,
        }
    }
}

impl Comm {
    /// All ranks.
    #[doc(alias = "ncclTeamWorld")]
    pub fn world_team(&self) -> Result<Team> {
        // SAFETY: `team` passes a live, locked comm.
        self.team(|nccl, raw| unsafe { nccl.ncclTeamWorld(raw) })
    }

    /// The ranks whose windows this rank's kernels can load from and store to: usually its node's.
    #[doc(alias = "ncclTeamLsa")]
    pub fn lsa_team(&self) -> Result<Team> {
        // SAFETY: as in `world_team`.
        self.team(|nccl, raw| unsafe { nccl.ncclTeamLsa(raw) })
    }

    /// The ranks that have this rank's place in their LSA teams.
    #[doc(alias = "ncclTeamRail")]
    pub fn rail_team(&self) -> Result<Team> {
        // SAFETY: as in `world_team`.
        self.team(|nccl, raw| unsafe { nccl.ncclTeamRail(raw) })
    }

    /// The world rank of the one that is `rank` in `team`.
    #[doc(alias = "ncclTeamRankToWorld")]
    pub fn world_rank(&self, team: Team, rank: usize) -> Result<usize> {
        // SAFETY: `translate` passes a live, locked comm.
        self.translate(
            "world_rank",
            self.size(),
            team,
            rank,
            |nccl, raw, rank| unsafe { nccl.ncclTeamRankToWorld(raw, team.raw(), rank) },
        )
    }

    /// The LSA rank of the one that is `rank` in `team`, which must be in this rank's LSA team.
    #[doc(alias = "ncclTeamRankToLsa")]
    pub fn lsa_rank(&self, team: Team, rank: usize) -> Result<usize> {
        let size = self.lsa_team()?.size();
        // SAFETY: as in `world_rank`.
        self.translate("lsa_rank", size, team, rank, |nccl, raw, rank| unsafe {
            nccl.ncclTeamRankToLsa(raw, team.raw(), rank)
        })
    }

    fn team(&self, ask: impl FnOnce(&Library, ncclComm_t) -> ncclTeam_t) -> Result<Team> {
        cuda::bind(self.context())?;
        let ncclTeam_t {
            nRanks: size,
            rank,
            stride,
        } = ask(self.core.handle.nccl, self.core.enter()?.raw());
        if !(0..size).contains(&rank) || stride < 1 {
            return Err(Error::unsupported(
                "team",
                "NCCL could not set up its device runtime; NCCL_DEBUG=WARN says why",
            ));
        }
        Ok(Team { size, rank, stride })
    }

    fn translate(
        &self,
        call: &'static str,
        limit: usize,
        team: Team,
        rank: usize,
        ask: impl FnOnce(&Library, ncclComm_t, c_int) -> c_int,
    ) -> Result<usize> {
        if rank >= team.size() {
            return Err(Error::Rank {
                call,
                argument: "rank",
                size: team.size(),
                actual: rank,
            });
        }
        let answer = ask(
            self.core.handle.nccl,
            self.core.enter()?.raw(),
            rank as c_int,
        );
        (usize::try_from(answer)
            .ok()
            .filter(|&answer| answer < limit))
        .ok_or_else(|| {
            Error::invalid(
                call,
                format!("rank {rank} of {team:?} is not among these {limit} ranks"),
            )
        })
    }
}
