//! The settings of one channel.

use std::{path::PathBuf, time::Duration};

/// The settings of one comm's channel.
#[derive(Clone, Debug)]
pub struct Options {
    /// The comm's name in errors and traces.
    pub name: String,
    /// How long a rank may be waited for.
    pub timeout: Duration,
    /// Where the flight record is written on failure; `None` writes nothing.
    pub trace_dir: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: "world".into(),
            timeout: Duration::from_secs(600),
            trace_dir: None,
        }
    }
}
