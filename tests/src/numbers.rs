//! Every element type as plain CPU numbers.

use nccl::float8::{F8E4M3, F8E5M2};
use nccl::half::{bf16, f16};
use nccl::{DType, Op};

/// The bytes of `values` as elements of `dtype`. Integers wrap, as NCCL's do.
pub fn encode(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        let bits = match dtype {
            DType::F16 => f16::from_f64(value).to_bits().into(),
            DType::BF16 => bf16::from_f64(value).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            DType::F8E4M3 => F8E4M3::from_f64(value).to_bits().into(),
            DType::F8E5M2 => F8E5M2::from_f64(value).to_bits().into(),
            _ => value as i64 as u64,
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
    }
    bytes
}

/// The values of the elements of `dtype` in `bytes`.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let value = |element: &[u8]| {
        let bits = element
            .iter()
            .rev()
            .fold(0_u64, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F16 => f16::from_bits(bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits),
            DType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f64(),
            DType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f64(),
            DType::I8 => (bits as i8).into(),
            DType::I32 => (bits as i32).into(),
            DType::I64 => bits as i64 as f64,
            _ => bits as f64,
        }
    };
    bytes.chunks(dtype.size()).map(value).collect()
}

/// A value so small that sums and products over eight ranks are exact, in any order.
pub fn small_value(dtype: DType, random: &mut fastrand::Rng) -> f64 {
    f64::from(match dtype {
        DType::F8E4M3 | DType::F8E5M2 | DType::I8 => random.i8(-1..=1),
        DType::U8 => random.i8(0..=1),
        DType::U32 | DType::U64 => random.i8(0..=3),
        _ => random.i8(-2..=2),
    })
}

/// The relative rounding error of one step in `dtype`.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F8E5M2 => 0.125,
        DType::F8E4M3 => 0.0625,
        DType::BF16 => 0.004,
        DType::F16 => 0.0005,
        DType::F32 => 1e-7,
        DType::F64 => 1e-15,
        _ => 0.0,
    }
}

/// What `op` makes of the ranks' values, and by how much NCCL may miss that. A pre-multiplied sum
/// counts as a sum of values that have been multiplied already.
pub fn reduce(dtype: DType, op: Op, values: &[f64]) -> (f64, f64) {
    let sum: f64 = values.iter().sum();
    let ranks = values.len() as f64;
    match op {
        Op::Prod => (values.iter().product(), 0.0),
        Op::Max => (values.iter().copied().fold(f64::MIN, f64::max), 0.0),
        Op::Min => (values.iter().copied().fold(f64::MAX, f64::min), 0.0),
        Op::Avg if epsilon(dtype) == 0.0 => ((sum / ranks).trunc(), 0.0),
        Op::Avg if values.len().is_power_of_two() => (sum / ranks, 0.0),
        Op::Avg => (
            sum / ranks,
            epsilon(dtype) * values.iter().map(|value| value.abs()).sum::<f64>(),
        ),
        _ => (sum, 0.0),
    }
}

/// Calls the macro `$each` once for each element type.
#[macro_export]
macro_rules! for_each_element {
    ($each:ident) => {
        $crate::for_each_element!(@ $each: i8, u8, i32, u32, i64, u64, f32, f64);
        $crate::for_each_element!(@ $each: nccl::half::f16, nccl::half::bf16);
        $crate::for_each_element!(@ $each: nccl::float8::F8E4M3, nccl::float8::F8E5M2);
    };
    (@ $each:ident: $($element:ty),*) => {
        $($each!($element);)*
    };
}

/// The element whose value is `value`.
pub fn element<T: nccl::Element>(value: f64) -> T {
    let bytes = encode(T::DTYPE, [value]);
    // SAFETY: the bytes are as many as a `T` has, and every bit pattern is an element.
    unsafe { bytes.as_ptr().cast::<T>().read_unaligned() }
}

/// A sum in which this rank's values are multiplied by `factor`.
pub fn pre_mul_sum(dtype: DType, factor: f64) -> Op {
    macro_rules! try_type {
        ($element:ty) => {
            if dtype == <$element as nccl::Element>::DTYPE {
                return Op::pre_mul_sum(element::<$element>(factor));
            }
        };
    }
    for_each_element!(try_type);
    unreachable!("{dtype} is no element type")
}
