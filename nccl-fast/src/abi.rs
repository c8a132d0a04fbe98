//! The kernels' parameters, as `kernels/fast.cu` declares them.

use nccl::kernel_rt::Patience;
use nccl::{DType, Op};

use crate::limits::MOST_TENSORS;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Team {
    pub first: u64,
    pub stride: u64,
    pub rank: u32,
    pub size: u32,
    pub reciprocal: u32,
    pub hands_over_early: u32,
    pub patience: Patience,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Arithmetic {
    dtype: u32,
    scale: f32,
}

impl Arithmetic {
    /// Unless the kernels cannot do `op` on `dtype`.
    #[inline]
    pub fn of(dtype: DType, op: Op, ranks: usize) -> Option<Self> {
        let scale = match op {
            Op::Sum => 1.0,
            Op::Avg => 1.0 / ranks as f32,
            _ => return None,
        };
        matches!(dtype, DType::F32 | DType::F16 | DType::BF16).then_some(Self {
            dtype: dtype as u32,
            scale,
        })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Norm {
    pub residual: u64,
    pub weight: u64,
    pub rows: u64,
    pub band_rows: u64,
    pub row_bytes: u32,
    pub batch_rows: u32,
    pub per_group: u32,
    pub per_element: f32,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Job {
    pub team: Team,
    pub send: u64,
    pub recv: u64,
    pub bytes: u64,
    pub band: u64,
    pub span: u64,
    pub send_stride: u64,
    pub arithmetic: Arithmetic,
    pub is_two_shot: u32,
    pub norm: Norm,
}

#[repr(C)]
pub struct List {
    pub team: Team,
    pub arithmetic: Arithmetic,
    pub count: u64,
    /// Addresses and sizes.
    pub tensors: [[u64; 2]; MOST_TENSORS],
}

#[repr(C)]
pub struct Conversion {
    pub narrow: u64,
    pub wide: u64,
    pub stride: u64,
    pub count: u32,
    pub parts: u32,
    pub arithmetic: Arithmetic,
}

// The kernels assert the same sizes.
const _: () = {
    assert!(size_of::<Job>() == 184);
    assert!(size_of::<List>() == 80 + 16 * MOST_TENSORS);
    assert!(size_of::<Conversion>() == 40);
};
