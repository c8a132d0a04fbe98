//! `nccl doctor`: says whether a job could run on this host, and what to do if not.
//!
//! Whatever is examined may crash or hang, so this process examines nothing. It starts itself
//! once for each [`Check`], and prints what each [`child`] has found.

mod child;
mod driver;
mod host;
mod library;
mod report;
mod self_test;
mod toolchain;
mod variables;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use report::{Finding, Level, Report, Section};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// How long each check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
    /// Make this one check, as the command's child
    #[arg(long, hide = true)]
    child: Option<Check>,
}

/// The checks, in the order in which they are made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Check {
    Driver,
    Library,
    OtherLibraries,
    Toolchain,
    Network,
    Limits,
    Variables,
    DeviceApi,
    SelfTest,
}

impl Check {
    fn title(self) -> &'static str {
        match self {
            Self::Driver => "Driver and GPUs",
            Self::Library => "NCCL",
            Self::OtherLibraries => "Where NCCL would be looked for without NCCL_RS_LIBRARY",
            Self::Toolchain => "nvcc and headers (only for building kernels)",
            Self::Network => "Network",
            Self::Limits => "Limits",
            Self::Variables => "Variables",
            Self::DeviceApi => "Device API",
            Self::SelfTest => "Self-test",
        }
    }

    fn make(self) -> Result<()> {
        match self {
            Self::Driver => driver::check(),
            Self::Library => library::check(),
            Self::OtherLibraries => library::check_others(),
            Self::Toolchain => toolchain::check(),
            Self::Network => host::check_network(),
            Self::Limits => host::check_limits(),
            Self::Variables => variables::check(),
            Self::DeviceApi => self_test::check_device_api(),
            Self::SelfTest => self_test::check(),
        }
    }

    /// What it means when the check itself fails, crashes or hangs.
    fn failed(self, why: String) -> Finding {
        const DEBUG: &str = "mend what is warned of above, then run a job with NCCL_DEBUG=INFO \
            to see how far NCCL gets";
        let (level, remedy) = match self {
            Self::Driver => (
                Level::Problem,
                "check `nvidia-smi` and `dmesg`, and that LD_LIBRARY_PATH has no stray libcuda.so",
            ),
            Self::Library => (
                Level::Problem,
                "replace or remove that file, or run `nccl fetch` and name its folder in \
                 NCCL_RS_LIBRARY",
            ),
            Self::SelfTest => (Level::Problem, DEBUG),
            Self::DeviceApi => (Level::Warning, DEBUG),
            _ => (
                Level::Warning,
                "mend the cause and run `nccl doctor` again; on a slow host, raise --timeout",
            ),
        };
        Finding::new(level, why).remedy(remedy)
    }
}

/// Prints the report, and returns 0 if a job could run.
pub fn run(args: &Args) -> Result<u8> {
    if let Some(check) = args.child {
        child::serve(check);
        return Ok(0);
    }
    let mut out = io::stdout();
    let mut report = Report {
        ready: true,
        checks: Vec::new(),
    };
    for &check in Check::value_variants() {
        let findings = match check {
            Check::OtherLibraries if !library::is_named() => continue,
            Check::DeviceApi | Check::SelfTest if !report.ready => {
                vec![Finding::note("not tried, because of the problems above")]
            }
            _ => child::ask(check, Duration::from_secs(args.timeout))?,
        };
        let section = Section { check, findings };
        report.ready &= section.count(Level::Problem) == 0;
        if !args.json {
            writeln!(out, "{section}")?;
        }
        report.checks.push(section);
    }
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        writeln!(out, "{}", report.verdict())?;
    }
    Ok(u8::from(!report.ready))
}
