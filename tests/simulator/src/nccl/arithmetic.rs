//! Element types and reductions, rounded at each step as NCCL's kernels do.
//!
//! The loops are plain `while` loops because they run unoptimised.

use super::Error;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// In the order of `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    E4M3,
    E5M2,
}

/// In the order of `ncclRedOp_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// Runs `$step` with `$a` and `$b` as each pair of elements, and stores the result in `$into`.
macro_rules! each_pair {
    ($T:ty, $into:ident, $other:ident, |$a:ident, $b:ident| $step:expr) => {{
        // SAFETY: `$T` is a plain number, for which any bytes are valid.
        let (into, other) = unsafe {
            (
                $into.align_to_mut::<Unaligned<$T>>().1,
                $other.align_to::<Unaligned<$T>>().1,
            )
        };
        let (mut index, len) = (0, into.len());
        while index < len {
            let ($a, $b) = (into[index].0, other[index].0);
            into[index].0 = $step;
            index += 1;
        }
    }};
}

macro_rules! fold_floats {
    ($fold:ident, $a:expr, $b:expr) => {
        match $fold {
            Fold::Sum => $a + $b,
            Fold::Product => $a * $b,
            Fold::Max => $a.max($b),
            Fold::Min => $a.min($b),
        }
    };
}

impl Type {
    pub fn from_code(code: i32) -> Result<Self, Error> {
        use Type::*;
        let all = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4M3, E5M2];
        all.get(code as usize)
            .copied()
            .ok_or_else(|| warned!(INVALID_ARGUMENT, "invalid type {code}"))
    }

    pub fn size(self) -> usize {
        match self {
            Type::I8 | Type::U8 | Type::E4M3 | Type::E5M2 => 1,
            Type::F16 | Type::Bf16 => 2,
            Type::I32 | Type::U32 | Type::F32 => 4,
            Type::I64 | Type::U64 | Type::F64 => 8,
        }
    }

    /// `1 / ranks` in this type, if it is a float.
    pub fn reciprocal(self, ranks: usize) -> Option<Vec<u8>> {
        let exact = 1.0 / ranks as f64;
        let single = exact as f32;
        Some(match self {
            Type::F64 => exact.to_ne_bytes().into(),
            Type::F32 => single.to_ne_bytes().into(),
            Type::F16 => f16::from_f32(single).to_ne_bytes().into(),
            Type::Bf16 => bf16::from_f32(single).to_ne_bytes().into(),
            Type::E4M3 => vec![F8E4M3::from_f32(single).to_bits()],
            Type::E5M2 => vec![F8E5M2::from_f32(single).to_bits()],
            _ => return None,
        })
    }

    pub fn fold(self, fold: Fold, into: &mut [u8], other: &[u8]) {
        macro_rules! integers {
            ($T:ty) => {
                each_pair!($T, into, other, |a, b| match fold {
                    Fold::Sum => a.wrapping_add(b),
                    Fold::Product => a.wrapping_mul(b),
                    Fold::Max =>
                        if a > b {
                            a
                        } else {
                            b
                        },
                    Fold::Min =>
                        if a < b {
                            a
                        } else {
                            b
                        },
                })
            };
        }
        macro_rules! halves {
            ($T:ty) => {
                each_pair!($T, into, other, |a, b| <$T>::from_f32_const(fold_floats!(
                    fold,
                    a.to_f32_const(),
                    b.to_f32_const()
                )))
            };
        }
        // NCCL computes these in half precision. Each pair of values is worked out only once.
        macro_rules! quarters {
            ($T:ty) => {{
                let known = &mut vec![u16::MAX; 1 << 16][..];
                let widen = |bits| <$T>::from_bits(bits).to_f32();
                each_pair!(u8, into, other, |a, b| {
                    let result = &mut known[(a as usize) << 8 | b as usize];
                    if *result == u16::MAX {
                        let half = f16::from_f32(fold_floats!(fold, widen(a), widen(b)));
                        *result = <$T>::from_f32(half.to_f32()).to_bits().into();
                    }
                    *result as u8
                })
            }};
        }
        match self {
            Type::I8 => integers!(i8),
            Type::U8 => integers!(u8),
            Type::I32 => integers!(i32),
            Type::U32 => integers!(u32),
            Type::I64 => integers!(i64),
            Type::U64 => integers!(u64),
            Type::F32 => each_pair!(f32, into, other, |a, b| fold_floats!(fold, a, b)),
            Type::F64 => each_pair!(f64, into, other, |a, b| fold_floats!(fold, a, b)),
            Type::F16 => halves!(f16),
            Type::Bf16 => halves!(bf16),
            Type::E4M3 => quarters!(F8E4M3),
            Type::E5M2 => quarters!(F8E5M2),
        }
    }

    pub fn scale(self, values: &mut [u8], scalar: &[u8]) {
        self.fold(
            Fold::Product,
            values,
            &scalar.repeat(values.len() / self.size()),
        );
    }

    /// The last step of an integer average, which rounds toward zero.
    pub fn divide(self, values: &mut [u8], ranks: usize) {
        let sums = values.to_vec();
        macro_rules! divide {
            ($T:ty, $Wide:ty) => {
                each_pair!(
                    $T,
                    values,
                    sums,
                    |_old, sum| (sum as $Wide / ranks as $Wide) as $T
                )
            };
        }
        match self {
            Type::I8 => divide!(i8, i64),
            Type::U8 => divide!(u8, u64),
            Type::I32 => divide!(i32, i64),
            Type::U32 => divide!(u32, u64),
            Type::I64 => divide!(i64, i64),
            Type::U64 => divide!(u64, u64),
            _ => unreachable!("a float average is scaled beforehand"),
        }
    }
}
