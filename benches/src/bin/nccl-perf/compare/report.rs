//! The rows of a comparison, their table, and what they come to.

use super::bench::Timed;
use super::{Mode, Suite};

/// The clock's step. An excess over the raw call may come out as less.
const RESOLUTION_US: f64 = 0.001;

/// The median time of one call, ours and a baseline's.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Row {
    pub suite: Suite,
    pub case: String,
    pub ranks: usize,
    pub mode: Mode,
    pub ours_us: f64,
    pub baseline: String,
    pub baseline_us: f64,
    /// The name and time of every side that ran.
    pub sides: Vec<(String, f64)>,
}

impl Row {
    /// A row in which the fastest of `ours` meets the fastest of `baselines`.
    pub fn new(
        suite: Suite,
        case: String,
        ranks: usize,
        mode: Mode,
        ours: &[Timed],
        baselines: &[Timed],
    ) -> Self {
        let medians = |sides: &[Timed]| {
            Vec::from_iter(
                sides
                    .iter()
                    .map(|(name, times)| (name.to_string(), times.median())),
            )
        };
        let fastest = |sides| {
            let fastest = medians(sides)
                .into_iter()
                .min_by(|a, b| a.1.total_cmp(&b.1));
            fastest.expect("there is a side")
        };
        let (baseline, baseline_us) = fastest(baselines);
        let has_choice = ours.len() + baselines.len() > 2;
        let sides = [medians(ours), medians(baselines)].concat();
        Self {
            suite,
            case,
            ranks,
            mode,
            ours_us: fastest(ours).1,
            baseline,
            baseline_us,
            sides: if has_choice { sides } else { Vec::new() },
        }
    }

    /// Adds a side to the table that counts for neither.
    pub fn showing(mut self, (name, times): &Timed) -> Self {
        self.sides.push((name.to_string(), times.median()));
        self
    }

    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json.as_object_mut()
            .expect("it is a struct")
            .remove("sides");
        json
    }

    pub fn speedup(&self) -> f64 {
        self.baseline_us.max(RESOLUTION_US) / self.ours_us.max(RESOLUTION_US)
    }
}

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let logarithms = Vec::from_iter(values.into_iter().map(f64::ln));
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

/// The lowest speed-up, in words and with whether it reaches `target`.
pub fn lowest(rows: &[&Row], target: f64) -> (String, bool) {
    let row = rows
        .iter()
        .min_by(|a, b| a.speedup().total_cmp(&b.speedup()));
    let row = row.expect("a suite that runs has rows");
    let below = rows.iter().filter(|row| row.speedup() < target).count();
    let words = format!(
        "lowest {:.3}x ({}, {} rank(s), {}), {below} below {target:.3}x",
        row.speedup(),
        row.case,
        row.ranks,
        row.mode.name()
    );
    (words, below == 0)
}

/// The geometric mean of each mode's speed-ups, in words and with whether all reach `target`.
pub fn means(rows: &[&Row], target: f64) -> (String, bool) {
    let of_mode = |rows: &[&Row]| {
        let mean = geometric_mean(rows.iter().map(|row| row.speedup()));
        let mode = rows[0].mode.name();
        (
            format!("{mode} mean {mean:.3}x, wanted {target}x"),
            mean >= target,
        )
    };
    all(rows.chunk_by(|a, b| a.mode == b.mode).map(of_mode))
}

/// Several verdicts as one.
pub fn all(verdicts: impl IntoIterator<Item = (String, bool)>) -> (String, bool) {
    let (words, met): (Vec<_>, Vec<_>) = verdicts.into_iter().unzip();
    (words.join("; "), !met.contains(&false))
}

/// Prints each row as soon as it is known, where it does not get in the JSON's way.
pub struct Table {
    to_stderr: bool,
}

impl Table {
    pub fn new(to_stderr: bool) -> Self {
        Self { to_stderr }
    }

    fn say(&self, line: &str) {
        if self.to_stderr {
            eprintln!("{}", line.trim_end());
        } else {
            println!("{}", line.trim_end());
        }
    }

    pub fn remark(&self, text: &str) {
        text.lines().for_each(|line| self.say(&format!("# {line}")));
    }

    fn cells(
        &self,
        first: char,
        [suite, case, ranks, mode, ours, baseline, speedup, rest]: [&str; 8],
    ) {
        self.say(&format!(
            "{first} {suite:<8} {case:<34} {ranks:>5} {mode:<5} {ours:>10} {baseline:>11} {speedup:>8}  {rest}"
        ));
    }

    pub fn titles(&self) {
        self.cells(
            '#',
            [
                "suite",
                "case",
                "ranks",
                "mode",
                "ours µs",
                "baseline µs",
                "speed-up",
                "baseline [other times]",
            ],
        );
    }

    pub fn row(&self, row: &Row) {
        let sides = Vec::from_iter(
            row.sides
                .iter()
                .map(|(name, time)| format!("{name} {time:.2}")),
        );
        let rest = match sides.is_empty() {
            true => row.baseline.clone(),
            false => format!("{} [{}]", row.baseline, sides.join("; ")),
        };
        self.cells(
            ' ',
            [
                row.suite.name(),
                &row.case,
                &row.ranks.to_string(),
                row.mode.name(),
                &format!("{:.3}", row.ours_us),
                &format!("{:.3}", row.baseline_us),
                &format!("{:.3}", row.speedup()),
                &rest,
            ],
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(suite: Suite, speedups: &[(Mode, &'static str, f64)]) -> bool {
        let row = |&(mode, baseline, speedup): &(Mode, &'static str, f64)| Row {
            suite,
            case: String::new(),
            ranks: 2,
            mode,
            ours_us: 1.0,
            baseline: baseline.to_owned(),
            baseline_us: speedup,
            sides: Vec::new(),
        };
        let rows = Vec::from_iter(speedups.iter().map(row));
        (suite.description().verdict)(&Vec::from_iter(&rows)).1
    }

    #[test]
    fn each_target_is_met_only_from_its_figure_on() {
        use super::super::buckets::{CUDARC, GROUP};
        let (eager, graph) = (
            |speedup| (Mode::Eager, "", speedup),
            |speedup| (Mode::Graph, "", speedup),
        );
        let buckets = |each, group| vec![(Mode::Eager, CUDARC, each), (Mode::Eager, GROUP, group)];
        for (suite, met, missed) in [
            (
                Suite::Overhead,
                vec![eager(2.0)],
                vec![eager(9.0), eager(1.9)],
            ),
            (
                Suite::Parity,
                vec![eager(0.972)],
                vec![eager(2.0), eager(0.97)],
            ),
            (
                Suite::Latency,
                vec![eager(4.2), eager(0.97)],
                vec![eager(9.0), eager(0.96)],
            ),
            (
                Suite::Latency,
                vec![eager(2.1), graph(2.1)],
                vec![eager(9.0), graph(1.9)],
            ),
            (
                Suite::Fused,
                vec![eager(8.1), eager(0.5)],
                vec![eager(7.9), eager(0.5)],
            ),
            (Suite::Buckets, buckets(2.0, 1.0), buckets(1.9, 1.0)),
            (Suite::Buckets, buckets(2.0, 1.0), buckets(9.0, 0.99)),
        ] {
            assert!(
                verdict(suite, &met) && !verdict(suite, &missed),
                "{suite:?}"
            );
        }
    }
}
