//! CUDA graphs.
//!
//! A `capture` opens this thread's `recording`, to which calls on a capturing stream report their
//! buffers. It ends in something `captured`, which guards each replay. A graph of `owned` buffers
//! adds the driver's `executable` to that.

mod capture;
mod captured;
mod executable;
mod owned;
mod recording;

pub use capture::Capture;
pub use captured::Captured;
pub(crate) use executable::Graphs;
pub use owned::{Graph, capture};
pub(crate) use recording::{admit, admit_borrowed, keep};
