//! Functions that came after NCCL 2.28.7, and whose signatures have not changed since.

use std::ffi::c_int;

use crate::device::v2_32::ncclCommProperties_t;
use crate::{Library, LoadError, Version, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId};

/// The first release that has them.
pub const SINCE: Version = Version::new(2, 29, 2);

crate::table::function_table! {
    pub fn ncclCommGetUniqueId(comm: ncclComm_t, id: *mut ncclUniqueId) -> ncclResult_t;
    pub fn ncclCommGrow(
        comm: ncclComm_t,
        size: c_int,
        id: *const ncclUniqueId,
        rank: c_int,
        grown: *mut ncclComm_t,
        config: *mut ncclConfig_t,
    ) -> ncclResult_t;
    pub fn ncclCommQueryProperties(
        comm: ncclComm_t,
        properties: *mut ncclCommProperties_t,
    ) -> ncclResult_t;
}

impl Functions {
    /// Resolves the functions, if `library` is of [`SINCE`] or later.
    pub fn new(library: &'static Library) -> Result<Self, LoadError> {
        let loaded = library.version();
        if loaded < SINCE {
            return Err(LoadError::TooOld {
                loaded,
                needed: SINCE,
            });
        }
        // SAFETY: every release from `SINCE` on has these signatures, and it is never unloaded.
        unsafe { Self::resolve(&library.handle) }.map_err(|symbol| library.lacks(symbol))
    }
}
