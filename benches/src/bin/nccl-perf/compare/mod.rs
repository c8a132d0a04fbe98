//! `nccl-perf compare`: runs suites, and reports them as a table, as JSON and as a plot.

mod allocations;
mod bench;
mod buckets;
mod fused;
mod job;
mod latency;
mod models;
mod norm;
mod overhead;
mod parity;
mod plot;
mod race;
mod raw;
mod report;
mod sizes;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, ensure};

use self::bench::Bench;

use self::report::{Row, Table};
use crate::args::{Compare, plain};
use crate::run::Launch;

/// The calls in a graph, on every side.
const GRAPH_CALLS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suite {
    Overhead,
    Parity,
    Latency,
    Fused,
    Buckets,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Eager,
    Graph,
}

/// A suite in one mode on one number of ranks.
struct Step {
    ranks: usize,
    mode: Mode,
    suite: Suite,
}

/// What the driver knows of a suite.
struct Description {
    method: &'static str,
    ranks: &'static [usize],
    /// The modes that it runs in unless it is told otherwise, and those that it can.
    usual_modes: &'static [Mode],
    modes: &'static [Mode],
    /// Whether the user's choices leave it any case on this many ranks.
    has_cases: fn(&Compare, usize) -> bool,
    run: fn(&Bench, Mode) -> Result<()>,
    /// What its rows come to, and whether that meets its target.
    verdict: fn(&[&Row]) -> (String, bool),
}

impl Suite {
    pub const ALL: [(&str, Self); 5] = [
        ("overhead", Self::Overhead),
        ("parity", Self::Parity),
        ("latency", Self::Latency),
        ("fused", Self::Fused),
        ("buckets", Self::Buckets),
    ];

    fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    fn description(self) -> Description {
        match self {
            Self::Overhead => overhead::SUITE,
            Self::Parity => parity::SUITE,
            Self::Latency => latency::SUITE,
            Self::Fused => fused::SUITE,
            Self::Buckets => buckets::SUITE,
        }
    }
}

impl Mode {
    pub const ALL: [(&str, Self); 2] = [("eager", Self::Eager), ("graph", Self::Graph)];

    fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    fn launch(self) -> Launch {
        match self {
            Self::Eager => Launch::Eager,
            Self::Graph => Launch::Graph(GRAPH_CALLS),
        }
    }
}

impl Compare {
    fn wants(&self, case: &str) -> bool {
        let texts = self.cases.iter().map(|text| plain(text));
        let mut texts = texts.filter(|text| !text.is_empty()).peekable();
        texts.peek().is_none() || texts.any(|text| plain(case).contains(&text))
    }

    /// Everything that is to run, by the number of ranks.
    ///
    /// Graphs come last, since NCCL's eager calls are slower on a comm that has ever been captured.
    fn schedule(&self) -> Vec<Step> {
        let mut schedule = Vec::new();
        for (_, mode) in Mode::ALL {
            for &(_, suite) in &self.suite {
                let about = suite.description();
                let has_mode = match &self.mode {
                    Some(modes) => {
                        about.modes.contains(&mode) && modes.iter().any(|chosen| chosen.1 == mode)
                    }
                    None => about.usual_modes.contains(&mode),
                };
                let ranks = match self.ranks.is_empty() || suite == Suite::Overhead {
                    true => about.ranks,
                    false => &self.ranks,
                };
                let runs = |&&ranks: &&usize| has_mode && (about.has_cases)(self, ranks);
                let ranks = BTreeSet::from_iter(ranks.iter().filter(runs));
                schedule.extend(ranks.into_iter().map(|&ranks| Step { ranks, mode, suite }));
            }
        }
        schedule.sort_by_key(|step| step.ranks);
        schedule
    }
}

pub fn run(args: &Compare) -> Result<()> {
    let schedule = args.schedule();
    let runs = |suite| schedule.iter().any(|step| step.suite == suite);
    ensure!(
        !schedule.is_empty(),
        "--suite, --mode, --case, -b and -e leave no case to run"
    );
    job::serve_if_asked(args, &schedule)?;
    let most_ranks = schedule[schedule.len() - 1].ranks;
    // Before the work, so that a wrong path does not waste it.
    let plot = args.plot.as_ref().map(|path| {
        File::create(path).with_context(|| format!("cannot write the plot to {}", path.display()))
    });
    let plot = plot.transpose()?;
    let table = Table::new(args.json);
    let (version, gpus) = (nccl::version()?, nccl::device_count()?.min(most_ranks));
    let setting = format!("NCCL {version}; ranks are threads, on {gpus} GPU(s)");
    table.remark(&format!(
        "{setting}. Times are for one call: medians of the slowest rank."
    ));
    let suites = Vec::from_iter(
        args.suite
            .iter()
            .map(|chosen| chosen.1)
            .filter(|&suite| runs(suite)),
    );
    for suite in &suites {
        table.remark(&format!("{}: {}", suite.name(), suite.description().method));
    }
    table.titles();

    let mut rows = Vec::new();
    for steps in schedule.chunk_by(|a, b| a.ranks == b.ranks) {
        rows.extend(job::run(steps[0].ranks, &table)?);
    }
    rows.sort_by_key(|row| (row.suite as usize, row.mode as usize));
    for suite in suites {
        let rows = Vec::from_iter(rows.iter().filter(|row| row.suite == suite));
        let (figures, is_met) = (suite.description().verdict)(&rows);
        let verdict = if is_met { "met" } else { "MISSED" };
        table.remark(&format!(
            "{}: target {verdict} over {} rows: {figures}",
            suite.name(),
            rows.len()
        ));
    }
    if args.json {
        println!(
            "{}",
            serde_json::to_string_pretty(&Vec::from_iter(rows.iter().map(Row::to_json)))?
        );
    }
    if let Some(mut file) = plot {
        file.write_all(plot::draw(&rows, &setting)?.as_bytes())?;
    }
    Ok(())
}
