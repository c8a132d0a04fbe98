//! Turns a family's state into a flight record.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{Engine, Time, members_of};
use crate::{
    trace::{Header, Line, Record, TracedCall},
    wire::Id,
};

impl Engine {
    /// Writes the record of `family`, of which all comms or just `failed` have now failed.
    pub(super) fn dump(&mut self, family: Id, failed: Option<Id>) {
        let comms = members_of(&self.comms, family);
        let Some(directory) = comms.iter().find_map(|comm| comm.options.trace_dir.clone()) else {
            return;
        };
        let wall = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let micros = |time: Time| wall.saturating_sub(self.cx.since(time)).as_micros() as u64;

        // The comm that has waited longest tells the most.
        let struck = comms
            .iter()
            .filter(|comm| failed.is_none_or(|id| id == comm.circle.id));
        let telling = struck.min_by_key(|comm| comm.waiting_call().map_or(Time::MAX, |w| w.1));
        let Some((comm, failure)) = telling.and_then(|comm| Some((comm, comm.failure()?))) else {
            return;
        };
        let mut lines = vec![Line::Failure {
            failure: (**failure).clone(),
            waiting: comm.waiting_call().is_some(),
        }];
        // Newest first, so that a file that is cut short keeps what matters.
        let mut calls = Vec::new();
        for comm in &comms {
            let oldest = comm.ledger.oldest().map(|(entry, _)| entry);
            let first_kept = comm.ledger.recent.front().map_or(0, |entry| entry.index);
            let forgotten = oldest.filter(|entry| entry.index < first_kept);
            calls.extend(
                comm.ledger
                    .recent
                    .iter()
                    .rev()
                    .chain(forgotten)
                    .map(|entry| TracedCall {
                        comm: comm.circle.roster.name.clone(),
                        name: entry.step.name().to_owned(),
                        text: entry.step.to_string(),
                        micros: micros(entry.at),
                        confirmed: oldest
                            .is_none_or(|it| (entry.index, entry.at) < (it.index, it.at)),
                    }),
            );
        }
        calls.sort_by_key(|call| std::cmp::Reverse(call.micros));
        lines.extend(calls.into_iter().map(Line::Call));

        let roster = &self.families[&family].circle.roster;
        let (job_rank, host) = (roster.members[roster.rank], roster.host(roster.rank));
        let header = Header::new(family, job_rank, host, micros(self.cx.now));
        let writing = self.cx.writers.clone();
        let record = Record { header, lines };
        // Ahead of the callbacks, which may end the process.
        self.cx.chores.insert(
            0,
            Box::new(move || record.save_in_background(directory, writing)),
        );
    }
}
