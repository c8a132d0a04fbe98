//! `nccl trace`: what the ranks' flight records say.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use nccl_cli::note;
use nccl_host::trace::Trace;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the ranks wrote to: NCCL_RS_TRACE_DIR, or else nccl-trace-UID in the temporary folder
    dir: PathBuf,
    /// Tell of every failure in the folder, not only the last job's
    #[arg(long)]
    all: bool,
    /// Also write a timeline that ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let trace = Trace::read(&args.dir)?;
    for (path, why) in trace.skipped() {
        note!("skipped {}: {why}", path.display());
    }
    let sentences = if args.all {
        trace.sentences()
    } else {
        vec![trace.sentence()]
    };
    writeln!(std::io::stdout(), "{}", sentences.join("\n"))?;
    if let Some(path) = &args.perfetto {
        let write = || {
            let mut file = BufWriter::new(File::create(path)?);
            trace.write_perfetto(&mut file)?;
            file.flush()
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
