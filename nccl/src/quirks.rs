//! Faults of particular NCCL versions, and the way round each.

use std::sync::LazyLock;

use nccl_host::CallKind;
use nccl_sys::Version;

use crate::{DType, Op, environment};

/// The faults that the loaded library has.
#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    version: Version,
}

impl Quirks {
    pub fn of(version: Version) -> Self {
        Self { version }
    }

    /// How many of `count` elements a one-rank pre-multiplied sum really writes.
    ///
    /// The faulty kernel gives each block `count / blocks` elements, rounded down and then up to 16
    /// bytes. That can leave fewer than 32 elements over, which a second call does in one block.
    pub fn scaled_by_one_rank(self, count: usize, dtype: DType) -> usize {
        if self.version >= Version::new(2, 29, 7) || count == 0 {
            return count;
        }
        let blocks = (count * dtype.size()).div_ceil(16 << 10).min(32);
        let per_block = (count / blocks).next_multiple_of(16 / dtype.size());
        count.min(per_block * blocks)
    }

    /// Whether NCCL leaks 176 bytes for each call or group that gives it no task to schedule, as an
    /// empty collective does, and any on one rank.
    pub fn leaks_without_tasks(self) -> bool {
        self.version < Version::new(2, 29, 7)
    }

    /// Whether NCCL's kernels for windows are fit to be the default. Before, an abort cannot end
    /// them, and they can start before the kernel that writes their input has finished.
    pub fn has_sound_symmetric_kernels(self) -> bool {
        self.version >= Version::new(2, 30, 7)
    }

    /// Whether NCCL has a symmetric kernel for such a call on windows.
    pub fn has_symmetric_kernel(self, kind: CallKind, op: Option<Op>, dtype: DType) -> bool {
        let is_sum = matches!(op, Some(Op::Sum))
            || (matches!(op, Some(Op::Avg)) && self.has_sound_symmetric_kernels());
        let is_narrow_float =
            matches!(dtype, DType::F32 | DType::F16 | DType::BF16) || dtype.is_fp8();
        match kind {
            CallKind::AllReduce | CallKind::ReduceScatter => is_sum && is_narrow_float,
            kind => kind == CallKind::AllGather,
        }
    }

    /// Whether destroying a devcomm would corrupt its comm: see `symmetric::recycle`.
    pub fn must_keep_dev_comms(self) -> bool {
        self.version < Version::new(2, 29, 0)
    }

    /// Whether freeing a comm leaves its windows alone, so that they can be leaked safely.
    pub fn frees_no_windows_itself(self) -> bool {
        self.version < Version::new(2, 29, 0)
    }

    /// NCCL is built without its one-rank scaling kernel for FP8, and the error would end the comm.
    pub fn can_scale_on_one_rank(self, dtype: DType) -> bool {
        !dtype.is_fp8()
    }
}

/// Whether NCCL registers the buffers of captured calls by itself. It keeps such a registration for
/// a while after the graph, and would use it for new memory at that address. So the first call turns
/// that off, unless the user has asked for it.
pub(crate) fn registers_in_graphs() -> bool {
    const VARIABLE: &str = "NCCL_GRAPH_REGISTER";
    static REGISTERS: LazyLock<bool> = LazyLock::new(|| {
        let is_wanted = environment::switch(VARIABLE) == Some(true);
        if !is_wanted {
            environment::set(VARIABLE, "0");
        }
        is_wanted
    });
    *REGISTERS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_found_only_on_faulty_versions() {
        let (faulty, mended) = (Version::new(2, 28, 7), Version::new(2, 32, 7));
        assert_eq!(
            Quirks::of(faulty).scaled_by_one_rank(4097, DType::F32),
            4096
        );
        assert_eq!(
            Quirks::of(faulty).scaled_by_one_rank(2_097_153, DType::F32),
            2_097_152
        );
        assert_eq!(
            Quirks::of(faulty).scaled_by_one_rank(4099, DType::F32),
            4099
        );
        assert_eq!(
            Quirks::of(mended).scaled_by_one_rank(4097, DType::F32),
            4097
        );
    }

    #[test]
    fn a_second_call_always_finishes_the_tail() {
        let quirks = Quirks::of(Version::new(2, 28, 7));
        for &dtype in DType::ALL {
            for count in (1..600_000).step_by(7) {
                let tail = count - quirks.scaled_by_one_rank(count, dtype);
                assert_eq!(
                    quirks.scaled_by_one_rank(tail, dtype),
                    tail,
                    "{count} of {dtype}"
                );
            }
        }
    }
}
