//! Turns bindgen's declarations into a table of function pointers.

macro_rules! function_table {
    ($(pub fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {
        /// NCCL's functions under their C names, all resolved.
        #[derive(Clone, Debug)]
        pub struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $output)?,)*
        }

        impl Functions {
            /// The name of each function in the table.
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Looks every function up, or names the first that is missing.
            ///
            /// # Safety
            ///
            /// `library` is an NCCL with these signatures, and outlives every call of the table.
            pub(crate) unsafe fn resolve(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the caller vouches for the signature.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                })
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.")]
                ///
                /// # Safety
                ///
                /// The arguments meet NCCL's contract for the C function, and pointers that NCCL
                /// keeps stay valid for as long as it uses them.
                #[inline]
                #[allow(clippy::too_many_arguments)]
                pub unsafe fn $name(&self, $($arg: $type),*) $(-> $output)? {
                    // SAFETY: passed on to the caller.
                    unsafe { (self.$name)($($arg),*) }
                }
            )*
        }
    };
}

pub(crate) use function_table;
