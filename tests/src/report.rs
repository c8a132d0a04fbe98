//! How the ranks of a job tell its test what happened to them, and when.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// One line of a job's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The rank that it happened to, as the job was started.
    pub rank: usize,
    /// What happened, in one word.
    pub event: String,
    /// An error's message, or a measurement.
    pub detail: String,
    /// When. All ranks are on one host, so their clocks agree.
    pub at: SystemTime,
}

impl Report {
    /// Prints a report of this moment.
    pub fn print(rank: usize, event: &str, detail: impl ToString) {
        let report = Self {
            rank,
            event: event.to_owned(),
            detail: detail.to_string(),
            at: SystemTime::now(),
        };
        // One write, since all ranks share the pipe.
        let line = serde_json::to_string(&report).unwrap() + "\n";
        std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes()).unwrap();
    }

    /// The reports of `event` in a job's output, by rank.
    pub fn all(stdout: &str, event: &str) -> Vec<Self> {
        let reports = stdout
            .lines()
            .filter_map(|line| serde_json::from_str::<Self>(line).ok());
        let mut reports: Vec<_> = reports.filter(|report| report.event == event).collect();
        reports.sort_by_key(|report| report.rank);
        reports
    }

    /// How long after `earlier` it happened.
    pub fn since(&self, earlier: &Self) -> Duration {
        self.at.duration_since(earlier.at).unwrap_or_default()
    }
}
