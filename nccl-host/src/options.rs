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

impl Options {
    /// Longer limits mean "never", and are cut to this so that adding them to a time cannot overflow.
    pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    /// The limit that `NCCL_RS_TIMEOUT` sets with this trimmed value, or what is wrong with it.
    pub fn timeout_from(variable: Option<&str>) -> Result<Duration, String> {
        let Some(text) = variable else {
            return Ok(Self::default().timeout);
        };
        match text.trim_end_matches('s').trim_end().parse::<f64>() {
            Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(
                seconds.min(Self::FOREVER.as_secs_f64()),
            )),
            _ => Err(format!(
                "NCCL_RS_TIMEOUT must be a number of seconds above 0, but is {text:?}"
            )),
        }
    }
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
