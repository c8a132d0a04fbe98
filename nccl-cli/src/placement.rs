//! How a job's ranks fit this host's GPUs.

use std::fmt;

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
