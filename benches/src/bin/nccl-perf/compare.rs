//! `nccl-perf compare`: runs suites, and reports them as a table or as JSON.

use anyhow::Result;

use crate::args::{Compare, Suite};
use crate::{parity, threads};

/// The median time of one call on each side.
#[derive(serde::Serialize)]
pub struct Row {
    pub suite: &'static str,
    pub case: String,
    pub ranks: usize,
    pub mode: &'static str,
    pub ours_us: f64,
    pub baseline: &'static str,
    pub baseline_us: f64,
    /// The calls in a batch.
    #[serde(skip)]
    pub calls: usize,
    /// The batches on each side.
    #[serde(skip)]
    pub batches: usize,
}

impl Row {
    fn ratio(&self) -> f64 {
        self.ours_us / self.baseline_us
    }
}

/// Prints each row as soon as it is known, where it does not get in the JSON's way.
pub struct Table {
    to_stderr: bool,
}

impl Table {
    fn say(&self, line: &str) {
        if self.to_stderr {
            eprintln!("{line}");
        } else {
            println!("{line}");
        }
    }

    fn cells(&self, first: &str, case: &str, rest: [String; 6]) {
        let rest = rest.map(|cell| format!(" {cell:>11}"));
        self.say(&format!("{first} {case:<28}{}", rest.concat()));
    }

    pub fn row(&self, row: &Row) {
        let rest = [
            row.ranks.to_string(),
            row.calls.to_string(),
            row.batches.to_string(),
            format!("{:.2}", row.ours_us),
            format!("{:.2}", row.baseline_us),
            format!("{:.3}", row.ratio()),
        ];
        self.cells(" ", &row.case, rest);
    }

    fn summarise(&self, rows: &[Row]) {
        let mean = rows.iter().map(|row| row.ratio().ln()).sum::<f64>() / rows.len() as f64;
        if let Some(worst) = rows.iter().max_by(|a, b| a.ratio().total_cmp(&b.ratio())) {
            self.say(&format!(
                "# Ratio over {} cases: geometric mean {:.3}, highest {:.3} ({}, {} ranks)",
                rows.len(),
                mean.exp(),
                worst.ratio(),
                worst.case,
                worst.ranks
            ));
        }
    }
}

pub fn run(args: &Compare) -> Result<()> {
    let most_ranks = args.ranks.iter().copied().max().unwrap_or(1);
    threads::prepare(most_ranks)?;
    let table = Table {
        to_stderr: args.json,
    };
    let gpus = nccl::device_count()?.min(most_ranks);
    table.say(&format!(
        "# NCCL {}; ranks are threads, on {gpus} GPU(s)",
        nccl::version()?
    ));

    let mut all = Vec::new();
    for &(name, suite) in &args.suite {
        let (method, run) = match suite {
            Suite::Parity => (parity::METHOD, parity::run),
        };
        table.say(&format!("#\n# {name}: {}", method.replace('\n', "\n# ")));
        let titles = [
            "ranks",
            "calls",
            "batches",
            "ours µs",
            "baseline µs",
            "ratio",
        ];
        table.cells("#", "case", titles.map(String::from));
        let rows = run(args, &table)?;
        table.summarise(&rows);
        all.extend(rows);
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&all)?);
    }
    Ok(())
}
