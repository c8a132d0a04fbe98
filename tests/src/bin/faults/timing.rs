//! How long jobs take to start, to name a lost rank, and to work again.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use nccl_tests::jobs::{Finished, bounded};
use nccl_tests::report::Report;

#[derive(clap::Args)]
pub struct Time {
    #[arg(short = 'n', long, default_value_t = 4)]
    ranks: usize,
    #[arg(long, default_value_t = 20)]
    runs: usize,
    /// How many jobs run side by side
    #[arg(long, default_value_t = 1)]
    at_once: usize,
    /// The arguments of `lose`
    #[arg(trailing_var_arg = true, required = true)]
    lose: Vec<String>,
}

/// Each from the first rank's report of one event to the last rank's of another.
const SPANS: [(&str, &str); 4] = [
    ("starting", "started"),
    ("lost", "named"),
    ("waiting", "named"),
    ("named", "recovered"),
];

impl Time {
    fn once(&self) -> Result<[Option<f64>; 4]> {
        let (me, traces) = (std::env::current_exe()?, tempfile::tempdir()?);
        let mut command = bounded(me.with_file_name("nccl"));
        command
            .args(["run", "--keep-going", "-n", &self.ranks.to_string()])
            .arg(&me)
            .arg("lose")
            .args(&self.lose);
        let job = Finished::of(command.env("NCCL_RS_TRACE_DIR", traces.path()));

        let (named, recovered) = (
            Report::all(&job.stdout, "named"),
            Report::all(&job.stdout, "recovered"),
        );
        let culprit = format!("rank {} ", self.lose.get(1).context("name the victim")?);
        ensure!(
            job.code == Some(0) && named.len() == self.ranks - 1,
            "{job}"
        );
        ensure!(
            named.iter().all(|report| report.detail.contains(&culprit)),
            "{job}"
        );
        ensure!(
            recovered.len() == named.len() || self.lose[0] == "never-join",
            "{job}"
        );
        Ok(SPANS.map(|(from, to)| {
            let first = Report::all(&job.stdout, from)
                .into_iter()
                .min_by_key(|report| report.at)?;
            let last = Report::all(&job.stdout, to)
                .into_iter()
                .max_by_key(|report| report.at)?;
            Some(last.since(&first).as_secs_f64())
        }))
    }

    pub fn run(&self) -> Result<()> {
        let (started, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            for _ in 0..self.at_once {
                scope.spawn(|| {
                    while started.fetch_add(1, Relaxed) < self.runs {
                        let result = self.once();
                        results.lock().unwrap().push(result);
                    }
                });
            }
        });
        let results = results
            .into_inner()
            .unwrap()
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        println!(
            "lose {}: {} runs on {} ranks",
            self.lose.join(" "),
            results.len(),
            self.ranks
        );
        for (index, (from, to)) in SPANS.iter().enumerate() {
            let mut seconds: Vec<_> = results.iter().filter_map(|spans| spans[index]).collect();
            seconds.sort_by(f64::total_cmp);
            if let Some(worst) = seconds.last() {
                println!(
                    "  {from} to {to}: median {:.3} s, worst {worst:.3} s",
                    seconds[seconds.len() / 2]
                );
            }
        }
        Ok(())
    }
}
