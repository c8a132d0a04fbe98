//! How a job's ranks fit this host's GPUs.

use std::fmt;

use anyhow::{Result, ensure};

/// More processes than this on one host is a slip of the finger.
const MAX_RANKS: usize = 1024;

/// Reads the number of ranks from a command line.
pub fn parse_ranks(text: &str) -> Result<usize> {
    let ranks = text.trim().parse().unwrap_or(0);
    ensure!(
        (1..=MAX_RANKS).contains(&ranks),
        "expected a number from 1 to {MAX_RANKS}"
    );
    Ok(ranks)
}

/// A number of ranks and the GPUs that they get.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The ranks on this host.
    pub ranks: usize,
    /// The GPUs that they can see.
    pub gpus: usize,
}

impl Placement {
    /// Asks the driver for the GPUs. Without a working driver there are none.
    pub fn detect(ranks: usize) -> Self {
        let gpus = nccl_sys::probe_driver().map_or(0, |driver| driver.device_count());
        Self { ranks, gpus }
    }

    /// Whether some GPU has more than one rank.
    pub fn is_shared(self) -> bool {
        (1..self.ranks).contains(&self.gpus)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, gpus } = *self;
        write!(f, "{ranks} rank{} on ", if ranks == 1 { "" } else { "s" })?;
        match gpus {
            0 => write!(f, "no GPU"),
            _ if !self.is_shared() => write!(f, "one GPU a rank"),
            1 => write!(f, "one shared GPU"),
            _ => write!(f, "{gpus} shared GPUs"),
        }
    }
}
