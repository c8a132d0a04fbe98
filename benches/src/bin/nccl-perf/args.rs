//! The command line.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use nccl::{DType, Op};

use crate::case::Collective;
use crate::compare::{Mode, Suite};

/// The names that nccl-tests gives the element types.
const DTYPES: [(&str, DType); 12] = [
    ("int8", DType::I8),
    ("uint8", DType::U8),
    ("int32", DType::I32),
    ("uint32", DType::U32),
    ("int64", DType::I64),
    ("uint64", DType::U64),
    ("half", DType::F16),
    ("float", DType::F32),
    ("double", DType::F64),
    ("bfloat16", DType::BF16),
    ("f8e4m3", DType::F8E4M3),
    ("f8e5m2", DType::F8E5M2),
];

const OPS: [(&str, Op); 5] = [
    ("sum", Op::Sum),
    ("prod", Op::Prod),
    ("max", Op::Max),
    ("min", Op::Min),
    ("avg", Op::Avg),
];

const MOST_THREADS: usize = 64;
const MOST_MILLISECONDS: usize = 60_000;
const MOST_BYTES: u64 = 1 << 40;

/// Values with their names. An alias, so that clap takes the list for one value.
pub type Chosen<T> = Vec<(&'static str, T)>;

/// Times and checks NCCL's collectives, with the flags and columns of nccl-tests.
#[derive(clap::Parser)]
#[command(name = "nccl-perf", args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    pub subcommand: Option<Subcommand>,
    #[command(flatten)]
    pub sweep: Sweep,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Time this crate and a baseline in turn, with ranks as threads
    Compare(Compare),
}

#[derive(clap::Args)]
pub struct Sweep {
    /// all_reduce, broadcast, reduce, all_gather, reduce_scatter, all_to_all, gather, scatter, send_recv or all
    #[arg(default_value = "all", value_parser = |text: &str| choose(text, &Collective::ALL))]
    pub collective: Chosen<Collective>,
    /// The first size, such as 8, 1K, 128M or 1G
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", default_value = "8", value_parser = size)]
    pub min_bytes: usize,
    /// The largest size
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", default_value = "128M", value_parser = size)]
    pub max_bytes: usize,
    /// What each size is multiplied by to give the next
    #[arg(short = 'f', long = "stepfactor", value_name = "N", default_value = "2", value_parser = at_least(2))]
    pub factor: usize,
    /// Run this many ranks as threads; with 1, be one rank of the launcher's job
    #[arg(short = 'g', long = "ngpus", value_name = "N", default_value = "1", value_parser = within(1..=MOST_THREADS))]
    pub threads: usize,
    /// Timed calls at each size
    #[arg(short = 'n', long = "iters", value_name = "N", default_value = "20", value_parser = at_least(1))]
    pub calls: usize,
    /// Calls before the timed ones
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value = "1", value_parser = at_least(0))]
    pub warmups: usize,
    /// The element type, such as float, half, int32 or bf16, or all
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = dtypes)]
    pub dtypes: Chosen<DType>,
    /// sum, prod, max, min, avg or all
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum", value_parser = |text: &str| choose(text, &OPS))]
    pub ops: Chosen<Op>,
    /// Calls at each size whose results are checked, each on other data
    #[arg(short = 'c', long = "check", value_name = "N", default_value = "1", value_parser = at_least(0))]
    pub checks: usize,
    /// Capture the timed calls in a graph, and replay it this many times
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value = "0", value_parser = at_least(0))]
    pub replays: usize,
}

#[derive(clap::Args)]
pub struct Compare {
    /// overhead, parity, latency, fused, buckets or all; several with commas
    #[arg(long, value_name = "NAME", default_value = "all", value_parser = |text: &str| choose(text, &Suite::ALL))]
    pub suite: Chosen<Suite>,
    /// Draw other sizes from the same ranges, odd ones included
    #[arg(long, value_name = "N", value_parser = at_least(0))]
    pub seed: Option<usize>,
    /// Print the results as JSON, and the table to standard error
    #[arg(long)]
    pub json: bool,
    /// Draw the results in this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// The numbers of ranks, in place of each suite's own; overhead always has one
    #[arg(long, value_name = "N,N", value_delimiter = ',', value_parser = within(2..=MOST_THREADS))]
    pub ranks: Vec<usize>,
    /// eager, graph or all, in place of each suite's own; only latency and fused have graphs
    #[arg(long, value_name = "MODE", value_parser = |text: &str| choose(text, &Mode::ALL))]
    pub mode: Option<Chosen<Mode>>,
    /// Run only the cases whose names hold one of these
    #[arg(long = "case", value_name = "TEXT,TEXT", value_delimiter = ',')]
    pub cases: Vec<String>,
    /// The smallest size of parity and latency, if above their own
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", default_value = "1", value_parser = size)]
    pub min_bytes: usize,
    /// The largest size of parity and latency, if below their own; buckets cuts its tensors to it
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", default_value = "1G", value_parser = size)]
    pub max_bytes: usize,
    /// The element type of parity, latency and buckets: float, half or bfloat16
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = float_dtype)]
    pub dtype: DType,
    /// How long each side of a case is timed for, at least
    #[arg(long = "time", value_name = "MILLISECONDS", value_parser = within(0..=MOST_MILLISECONDS))]
    pub milliseconds: Option<usize>,
}

/// A name without what does not matter in it: case, dashes, underscores and spaces round it.
pub fn plain(name: &str) -> String {
    name.trim().to_lowercase().replace(['-', '_'], "")
}

/// The entries that `text` names, with commas between them, or all.
fn choose<T: Copy>(text: &str, known: &[(&'static str, T)]) -> Result<Chosen<T>, String> {
    let wanted: Vec<_> = text.split(',').map(plain).collect();
    let names = |name: &str, wanted: &String| wanted == "all" || *wanted == plain(name);
    if !wanted
        .iter()
        .all(|wanted| known.iter().any(|(name, _)| names(name, wanted)))
    {
        let names: Vec<_> = known.iter().map(|&(name, _)| name).collect();
        return Err(format!("expected {} or all", names.join(", ")));
    }
    let is_wanted = |(name, _): &(&str, T)| wanted.iter().any(|wanted| names(name, wanted));
    Ok(known.iter().copied().filter(is_wanted).collect())
}

/// Takes Rust's names too.
fn dtypes(text: &str) -> Result<Chosen<DType>, String> {
    let renamed = text.split(',').map(|text| {
        let is_named = |(_, dtype): &&(_, DType)| dtype.to_string() == plain(text);
        DTYPES.iter().find(is_named).map_or(text, |(name, _)| name)
    });
    choose(&Vec::from_iter(renamed).join(","), &DTYPES)
}

fn float_dtype(text: &str) -> Result<DType, String> {
    match dtypes(text).as_deref() {
        Ok(&[(_, dtype @ (DType::F32 | DType::F16 | DType::BF16))]) => Ok(dtype),
        _ => Err("expected float, half or bfloat16".to_owned()),
    }
}

fn size(text: &str) -> Result<usize, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .ok()
        .filter(|bytes| (1..=MOST_BYTES).contains(bytes))
        .map(|bytes| bytes as usize)
        .ok_or_else(|| "expected a size from 1 to 1T, such as 8, 1K, 128M or 1G".to_owned())
}

fn within(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok();
        number
            .filter(|number| range.contains(number))
            .ok_or_else(|| match (range.start(), *range.end()) {
                (least, usize::MAX) => format!("expected a whole number of at least {least}"),
                (least, most) => format!("expected a whole number from {least} to {most}"),
            })
    }
}

fn at_least(least: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    within(least..=usize::MAX)
}
