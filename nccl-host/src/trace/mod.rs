//! Reads the flight records that ranks write when a comm fails.
//!
//! ```no_run
//! let trace = nccl_host::trace::Trace::read("traces")?;
//! println!("{}", trace.sentence());
//! trace.write_perfetto(std::fs::File::create("timeline.json")?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod perfetto;
mod record;

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

pub(crate) use record::{Header, Line, Record, TracedCall};

use crate::{Cause, Error, Failure};

/// The flight records in one folder.
pub struct Trace {
    /// By family, and within it by job rank.
    records: Vec<Record>,
    skipped: Vec<(PathBuf, String)>,
}

impl Trace {
    /// Reads every record in `folder`. Ranks may be missing and files cut short.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(Error::io(format_args!("read {}", folder.display())))?;
        let (mut records, mut skipped) = (Vec::new(), Vec::new());
        for path in entries.iter().map(fs::DirEntry::path) {
            if path.is_file() && path.extension().is_some_and(|it| it == record::EXTENSION) {
                match Record::load(&path) {
                    Ok(record) => records.push(record),
                    Err(reason) => skipped.push((path, reason)),
                }
            }
        }
        skipped.sort();
        if records.iter().all(|record| record.failure().is_none()) {
            let mut problem = format!("{} holds no flight record of a failure", folder.display());
            if let Some((path, reason)) = skipped.first() {
                problem += &format!(" ({} was skipped: {reason})", path.display());
            }
            return Err(Error::Trace(problem));
        }
        records.sort_by_key(|record| (record.header.family.clone(), record.header.job_rank));
        Ok(Self { records, skipped })
    }

    /// The files that could not be read, each with the reason.
    pub fn skipped(&self) -> &[(PathBuf, String)] {
        &self.skipped
    }

    /// Who was waited for and at which line, in the latest failure. A mere abort or revoke counts
    /// only if its job had nothing else.
    pub fn sentence(&self) -> String {
        let stories: Vec<_> = self.stories().collect();
        let Some(latest) = stories.iter().max_by_key(|story| story.micros) else {
            return String::new();
        };
        let of_job = stories
            .iter()
            .filter(|story| !story.processes.is_disjoint(&latest.processes));
        let telling = of_job.max_by_key(|story| (story.is_fault, story.micros));
        telling.unwrap_or(latest).sentence.clone()
    }

    /// One sentence for each family of comms that failed, oldest first.
    pub fn sentences(&self) -> Vec<String> {
        let mut stories: Vec<_> = self.stories().collect();
        stories.sort_by_key(|story| story.micros);
        stories.into_iter().map(|story| story.sentence).collect()
    }

    /// Writes a timeline in the Trace Event format, which Perfetto opens.
    pub fn write_perfetto(&self, out: impl io::Write) -> io::Result<()> {
        perfetto::write(&self.records, out)
    }

    fn stories(&self) -> impl Iterator<Item = Story<'_>> {
        self.records
            .chunk_by(|a, b| a.header.family == b.header.family)
            .filter_map(tell)
    }
}

struct Story<'a> {
    sentence: String,
    is_fault: bool,
    micros: u64,
    processes: HashSet<&'a str>,
}

/// Tells a family's failure as its best witness saw it, and adds the culprit's side.
fn tell(records: &[Record]) -> Option<Story<'_>> {
    let witnesses = records
        .iter()
        .filter_map(|record| Some((record, record.failure()?)));
    let (witness, (failure, _)) = witnesses.min_by_key(|(record, (failure, waiting))| {
        let is_culprit = failure.job_ranks().contains(&record.header.job_rank);
        (!failure.cause.fails_family(), is_culprit, !waiting)
    })?;
    let rank = witness.header.job_rank;
    let sentence = format!(
        "On job rank {rank}, {failure}{}.",
        culprits_side(records, failure)
    );
    Some(Story {
        sentence,
        is_fault: failure.cause.fails_family(),
        micros: witness.header.micros,
        processes: records.iter().map(|it| &*it.header.process).collect(),
    })
}

fn culprits_side(records: &[Record], failure: &Failure) -> String {
    let both_sides_told = matches!(failure.cause, Cause::Disagreement { .. });
    let Some(rank) = failure
        .job_ranks()
        .first()
        .copied()
        .filter(|_| !both_sides_told)
    else {
        return String::new();
    };
    let record = records.iter().find(|record| record.header.job_rank == rank);
    match record.and_then(|record| record.calls().next()) {
        Some(call) => format!("; the last call of job rank {rank} was {}", call.text),
        None => format!("; job rank {rank} left no record of its calls"),
    }
}
