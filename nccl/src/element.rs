//! The element types that NCCL knows, at compile time and at run time.

use std::fmt;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use nccl_sys::ncclDataType_t;

mod sealed {
    pub trait Sealed {}
}

/// What a buffer's type says of its elements: one [`Element`], or [`Dynamic`].
pub trait ElementType: sealed::Sealed + 'static {
    /// The type, unless it is known only at run time.
    const FIXED: Option<DType>;
}

/// A Rust type that NCCL can move and reduce. Every bit pattern is a value of it.
#[diagnostic::on_unimplemented(
    message = "NCCL has no element type `{Self}`",
    note = "it has i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64, F8E4M3 and F8E5M2"
)]
pub trait Element: ElementType + DeviceRepr + ValidAsZeroBits + Copy + Send + Sync {
    /// The same type as a value.
    const DTYPE: DType;
}

/// Stands for an element type that is chosen at run time, as a [`DType`].
#[derive(Debug)]
pub enum Dynamic {}

impl sealed::Sealed for Dynamic {}

impl ElementType for Dynamic {
    const FIXED: Option<DType> = None;
}

macro_rules! elements {
    ($($variant:ident: $rust:ty, $name:literal, $raw:ident, $c_name:literal;)*) => {
        /// An element type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[doc(alias = "ncclDataType_t")]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($rust), "`")] #[doc(alias = $c_name)] $variant = ncclDataType_t::$raw.0 as u8,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        $(
            impl sealed::Sealed for $rust {}

            impl ElementType for $rust {
                const FIXED: Option<DType> = Some(DType::$variant);
            }

            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements! {
    I8: i8, "i8", ncclInt8, "ncclInt8";
    U8: u8, "u8", ncclUint8, "ncclUint8";
    I32: i32, "i32", ncclInt32, "ncclInt32";
    U32: u32, "u32", ncclUint32, "ncclUint32";
    I64: i64, "i64", ncclInt64, "ncclInt64";
    U64: u64, "u64", ncclUint64, "ncclUint64";
    F16: half::f16, "f16", ncclFloat16, "ncclFloat16";
    F32: f32, "f32", ncclFloat32, "ncclFloat32";
    F64: f64, "f64", ncclFloat64, "ncclFloat64";
    BF16: half::bf16, "bf16", ncclBfloat16, "ncclBfloat16";
    F8E4M3: float8::F8E4M3, "f8e4m3", ncclFloat8e4m3, "ncclFloat8e4m3";
    F8E5M2: float8::F8E5M2, "f8e5m2", ncclFloat8e5m2, "ncclFloat8e5m2";
}

impl DType {
    #[inline]
    pub(crate) fn raw(self) -> ncclDataType_t {
        ncclDataType_t(self as _)
    }

    #[inline]
    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }
}
