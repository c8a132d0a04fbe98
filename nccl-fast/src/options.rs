//! The settings of a `Fast`.

use nccl::{Error, Result};

use crate::{Algorithm, NEW};

const MOST_BLOCKS: u32 = 64;

/// Settings for [`Fast::with`](crate::Fast::with). All ranks must pass equal ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) blocks: u32,
    pub(crate) exact_sums: bool,
    pub(crate) kernels_only: bool,
    pub(crate) algorithm: Option<Algorithm>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            blocks: 16,
            exact_sums: true,
            kernels_only: false,
            algorithm: None,
        }
    }
}

impl Options {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most blocks that a collective uses, from 1 to 64. The default is 16. Each takes a
    /// multiprocessor while it runs, and 1 MiB of GPU memory.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks, ..self }
    }

    /// Whether sums are always made in `f32`, in an order that no timing changes. On by default.
    /// When off, NCCL takes a sum wherever it is faster, and rounds in its own way.
    pub fn exact_sums(self, exact_sums: bool) -> Self {
        Self { exact_sums, ..self }
    }

    /// Whether to use this crate's kernels even where NCCL is faster, and to fail where they cannot run.
    pub fn kernels_only(self, kernels_only: bool) -> Self {
        Self {
            kernels_only,
            ..self
        }
    }

    /// Times nothing, and uses `algorithm` at every size, or its one-shot form for the collectives
    /// that have no other. It implies [`kernels_only`](Self::kernels_only).
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self {
            algorithm: Some(algorithm),
            ..self
        }
    }

    pub(crate) fn excludes_nccl(&self) -> bool {
        self.kernels_only || self.algorithm.is_some()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if (1..=MOST_BLOCKS).contains(&self.blocks) {
            return Ok(());
        }
        let reason = format!(
            "`blocks` must be from 1 to {MOST_BLOCKS}, but is {}",
            self.blocks
        );
        Err(Error::Invalid { call: NEW, reason })
    }
}
