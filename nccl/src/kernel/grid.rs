//! The shape of a launch, and the stream that it goes on.

use std::sync::Arc;

use cudarc::driver::{CudaStream, LaunchConfig};

use crate::OnStream;

/// How many blocks and threads a kernel runs with, and on which stream.
///
/// A launcher also takes `(blocks, threads)`, and cudarc's [`LaunchConfig`] for more dimensions.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Grid<'stream> {
    pub(super) config: LaunchConfig,
    pub(super) stream: Option<&'stream Arc<CudaStream>>,
}

impl Grid<'_> {
    /// `blocks` blocks of `threads` threads, on the comm's stream.
    #[inline]
    pub fn new(blocks: u32, threads: u32) -> Self {
        LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (threads, 1, 1),
            shared_mem_bytes: 0,
        }
        .into()
    }

    /// Gives each block this much dynamic shared memory, up to all that the GPU allows.
    #[inline]
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.config.shared_mem_bytes = bytes;
        self
    }

    /// Launches on another stream of the comm's GPU.
    #[inline]
    pub fn on(self, stream: &Arc<CudaStream>) -> Grid<'_> {
        Grid {
            config: self.config,
            stream: Some(stream),
        }
    }

    /// Launches on the stream of `place`.
    #[inline]
    pub fn at(self, place: OnStream<'_>) -> Grid<'_> {
        self.on(place.stream)
    }

    #[inline]
    pub(super) fn blocks(&self) -> u32 {
        volume(self.config.grid_dim)
    }

    #[inline]
    pub(super) fn threads(&self) -> u32 {
        volume(self.config.block_dim)
    }

    #[inline]
    pub(super) fn has_flat_blocks(&self) -> bool {
        matches!(self.config.block_dim, (_, 1, 1))
    }
}

#[inline]
fn volume((x, y, z): (u32, u32, u32)) -> u32 {
    x.saturating_mul(y).saturating_mul(z)
}

impl From<LaunchConfig> for Grid<'_> {
    #[inline]
    fn from(config: LaunchConfig) -> Self {
        Self {
            config,
            stream: None,
        }
    }
}

impl From<(u32, u32)> for Grid<'_> {
    #[inline]
    fn from((blocks, threads): (u32, u32)) -> Self {
        Self::new(blocks, threads)
    }
}
