//! Teams of ranks.

use super::comm::{COMMS, Comm};

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Team {
    pub size: i32,
    pub rank: i32,
    pub stride: i32,
}

impl Team {
    fn world(comm: &Comm) -> Self {
        Self {
            size: comm.roster().size as i32,
            rank: comm.roster().rank as i32,
            stride: 1,
        }
    }

    /// The largest size that cuts the ranks into equal, consecutive teams, each on one host.
    pub fn lsa(comm: &Comm) -> Self {
        let members = &comm.roster().members;
        let runs = members.chunk_by(|a, b| a.host == b.host);
        let divides_every_run =
            |size: &usize| runs.clone().all(|run| run.len().is_multiple_of(*size));
        let size = (1..=members.len())
            .rev()
            .find(divides_every_run)
            .unwrap_or(1) as i32;
        Self {
            size,
            rank: Self::world(comm).rank % size,
            stride: 1,
        }
    }

    pub fn rail(comm: &Comm) -> Self {
        let (world, stride) = (Self::world(comm), Self::lsa(comm).size);
        Self {
            size: world.size / stride,
            rank: world.rank / stride,
            stride,
        }
    }

    /// The rank in this team of `rank` of `other`. Like NCCL, it checks nothing.
    fn translate(self, other: Team, rank: i32) -> i32 {
        self.rank
            .wrapping_add(rank.wrapping_sub(other.rank).wrapping_mul(other.stride))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamWorld(comm: usize) -> Team {
    Team::world(&COMMS.get(comm))
}

/// NCCL sets up state at the first such query, so it counts as being inside the comm.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa(comm: usize) -> Team {
    Team::lsa(&COMMS.get(comm).enter("ncclTeamLsa"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRail(comm: usize) -> Team {
    Team::rail(&COMMS.get(comm).enter("ncclTeamRail"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToWorld(comm: usize, team: Team, rank: i32) -> i32 {
    ncclTeamWorld(comm).translate(team, rank)
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToLsa(comm: usize, team: Team, rank: i32) -> i32 {
    ncclTeamLsa(comm).translate(team, rank)
}
