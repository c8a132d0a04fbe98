//! Each block of Rust in the README and the manual. None is run: that this crate compiles is the test.
//!
//! A block that is not a whole program may use `?`, the [`prelude`], and whatever `given/PAGE.rs`
//! declares for its page.
#![allow(unused, clippy::all, reason = "a fragment shows only a part")]

mod prelude {
    pub use std::sync::Arc;
    pub use std::time::Duration;

    pub use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
    pub use nccl::*;
    pub use nccl_fast::*;

    /// A value that the text takes for granted.
    pub fn given<T>() -> T {
        unreachable!("no fragment is run")
    }
}

include!(concat!(env!("OUT_DIR"), "/modules.rs"));
