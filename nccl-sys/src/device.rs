//! The device API's structs, which change between releases: one module for each layout.
//!
//! Passing one layout to a library of another is undefined behaviour, so check the module's
//! `VERSIONS` against [`Library::version`](crate::Library::version) first.

/// The layouts of NCCL 2.28.7 to 2.28.9. [`Library`](crate::Library)'s own methods take these.
pub mod v2_28 {
    use std::ops::RangeInclusive;

    use crate::Version;
    pub use crate::{
        ncclDevComm, ncclDevComm_t, ncclDevCommRequirements, ncclDevCommRequirements_t,
        ncclDevResourceHandle, ncclDevResourceHandle_t, ncclDevResourceRequirements,
        ncclDevResourceRequirements_t, ncclGinBarrierHandle, ncclGinBarrierHandle_t,
        ncclGinCounter_t, ncclGinSignal_t, ncclLLA2AHandle, ncclLLA2AHandle_t,
        ncclLsaBarrierHandle, ncclLsaBarrierHandle_t, ncclMultimemHandle, ncclMultimemHandle_t,
        ncclTeam, ncclTeam_t, ncclTeamRequirements, ncclTeamRequirements_t, ncclWindow_vidmem,
    };

    /// The releases that have these layouts.
    pub const VERSIONS: RangeInclusive<Version> = Version::MINIMUM..=Version::new(2, 28, 9);
}

/// The layouts of NCCL 2.32.7, and the functions that take them.
pub mod v2_32 {
    use std::ops::RangeInclusive;

    pub use crate::generated::v2_32::*;
    use crate::{Library, LoadError, Version};

    const VERSION: Version = Version::from_code(NCCL_VERSION_CODE);

    /// The releases that have these layouts.
    pub const VERSIONS: RangeInclusive<Version> = VERSION..=VERSION;

    impl Functions {
        /// Resolves the functions, if `library` is one of [`VERSIONS`].
        pub fn new(library: &'static Library) -> Result<Self, LoadError> {
            let loaded = library.version();
            if !VERSIONS.contains(&loaded) {
                return Err(LoadError::OtherDeviceApi {
                    loaded,
                    needed: VERSION,
                });
            }
            // SAFETY: the signatures are from this release's headers, and it is never unloaded.
            unsafe { Self::resolve(&library.handle) }.map_err(|symbol| library.lacks(symbol))
        }
    }
}
