//! The parts of the `nccl` command that other tools reuse: fetching NVIDIA's wheels, and deciding
//! how ranks are placed on GPUs.

pub mod fetch;
mod placement;

pub use placement::{Placement, parse_ranks};

/// Prints a line of the command's own on standard error, in one write so that it does not mix
/// with the ranks' lines. A closed stream is no reason to stop.
#[macro_export]
macro_rules! note {
    ($($format:tt)*) => {{
        let line = format!("nccl: {}\n", format_args!($($format)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
