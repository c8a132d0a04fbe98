//! What recovery must know of a comm whose ranks move to another engine.

use super::Engine;
use crate::wire::Id;

impl Engine {
    /// The job ranks, not proven dead, that each recovery before comm `id` left behind.
    pub fn rivals(&self, id: Id) -> Vec<Vec<usize>> {
        let family = self.comms.get(&id).map(|comm| &self.families[&comm.family]);
        let mut rivals = family.map_or_else(Vec::new, |family| family.rivals.clone());
        for group in &mut rivals {
            group.retain(|&job_rank| !self.cx.is_gone(job_rank));
        }
        rivals
    }

    pub fn inherit_rivals(&mut self, id: Id, rivals: Vec<Vec<usize>>) {
        let family = self.comms.get(&id).map(|comm| comm.family);
        if let Some(family) = family.and_then(|family| self.families.get_mut(&family)) {
            family.rivals = rivals;
        }
    }

    /// Notes that this rank lives on after it closes comm `id`, so it counts against a majority there.
    pub fn go_on_elsewhere(&mut self, id: Id) {
        if let Some(comm) = self.comms.get_mut(&id) {
            comm.went_on = true;
        }
    }
}
