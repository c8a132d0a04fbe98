//! The flight record's file: a header and then one JSON value a line, so any prefix can be read.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Failure, log, process_token};

const FORMAT: &str = "nccl-rs flight record";
const VERSION: u32 = 1;
pub(super) const EXTENSION: &str = "jsonl";
/// More of a file than this is not read.
const LARGEST: u64 = 256 << 20;

/// The part of the header that every version has.
#[derive(Serialize, Deserialize)]
struct Stamp {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    #[serde(flatten)]
    stamp: Stamp,
    pub family: String,
    pub job_rank: usize,
    pub host: String,
    /// The same in all records that one process writes, which tells its job's from others'.
    #[serde(default)]
    pub process: String,
    /// When this rank learned of the failure, in microseconds since 1970.
    pub micros: u64,
}

impl Header {
    pub fn new(family: u64, job_rank: usize, host: &str, micros: u64) -> Self {
        let stamp = Stamp {
            format: FORMAT.into(),
            version: VERSION,
        };
        Self {
            stamp,
            family: format!("{family:016x}"),
            job_rank,
            host: host.into(),
            process: format!("{:016x}", process_token()),
            micros,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line {
    /// `waiting` says whether the failure's operation was still waiting for peers.
    Failure { failure: Failure, waiting: bool },
    /// Newest first.
    Call(TracedCall),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TracedCall {
    pub comm: String,
    pub name: String,
    pub text: String,
    pub micros: u64,
    /// Whether it and all calls before it were known to be matched.
    pub confirmed: bool,
}

/// What one rank knew of one family.
pub(crate) struct Record {
    pub header: Header,
    pub lines: Vec<Line>,
}

impl Record {
    /// Writes on a thread of its own, since the folder may be on a slow file system.
    pub fn save_in_background(self, folder: PathBuf, writing: Arc<()>) {
        let spawned = thread::Builder::new()
            .name("nccl-trace".into())
            .spawn(move || {
                let Header {
                    family, job_rank, ..
                } = &self.header;
                let path = folder.join(format!("{family}-rank{job_rank}.{EXTENSION}"));
                match fs::create_dir_all(&folder).and_then(|()| self.save(&path)) {
                    Ok(()) => tracing::info!(path = %path.display(), "flight record written"),
                    Err(error) => log::warn(format_args!(
                        "cannot write the flight record {}: {error}",
                        path.display()
                    )),
                }
                drop(writing);
            });
        if let Err(error) = spawned {
            log::warn(format_args!(
                "cannot start writing the flight record: {error}"
            ));
        }
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        // Two comms of a family can fail one after the other, and they share the file.
        static WRITING: Mutex<()> = Mutex::new(());
        let _writing = WRITING.lock();
        let mut file = BufWriter::new(File::create(path)?);
        writeln!(file, "{}", serde_json::to_string(&self.header)?)?;
        for line in &self.lines {
            writeln!(file, "{}", serde_json::to_string(line)?)?;
        }
        file.flush()
    }

    /// Reads as much as is whole, or says why the file is no record.
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        let file = File::open(path).map_err(|error| error.to_string())?;
        let mut lines = BufReader::new(file.take(LARGEST))
            .lines()
            .map_while(Result::ok);
        let first = lines.next().unwrap_or_default();
        let stamp = serde_json::from_str::<Stamp>(&first)
            .ok()
            .filter(|it| it.format == FORMAT);
        let version = stamp.ok_or("it has no flight record's header")?.version;
        if version != VERSION {
            return Err(format!(
                "it has version {version}, and this build reads {VERSION}"
            ));
        }
        let header = serde_json::from_str(&first).map_err(|error| error.to_string())?;
        let lines = lines
            .map_while(|line| serde_json::from_str(&line).ok())
            .collect();
        Ok(Self { header, lines })
    }

    pub(super) fn failure(&self) -> Option<(&Failure, bool)> {
        match self.lines.first()? {
            Line::Failure { failure, waiting } => Some((failure, *waiting)),
            Line::Call(_) => None,
        }
    }

    /// Newest first.
    pub(super) fn calls(&self) -> impl DoubleEndedIterator<Item = &TracedCall> {
        self.lines.iter().filter_map(|line| match line {
            Line::Call(call) => Some(call),
            Line::Failure { .. } => None,
        })
    }
}
