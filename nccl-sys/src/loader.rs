//! The calls to the platform's dynamic loader.

use std::error::Error;

pub(crate) use platform::{already_loaded, open};

/// The name that NCCL is installed under.
pub(crate) const FILE_NAME: &str = if cfg!(windows) {
    "nccl.dll"
} else {
    "libnccl.so.2"
};

/// The loader's own words, which libloading keeps in the error's source.
pub(crate) fn describe(error: &libloading::Error) -> String {
    error
        .source()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

#[cfg(unix)]
mod platform {
    use std::ffi::{CStr, OsStr, c_void};
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};

    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

    /// The path of the NCCL that is in this process, if one is.
    pub fn already_loaded() -> Option<PathBuf> {
        // SAFETY: `RTLD_NOLOAD` runs no code, and `dladdr` fills `info` with a name that lives as
        // long as the library, which `library` holds.
        unsafe {
            let library =
                Library::open(Some(super::FILE_NAME), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
            let address = *library.get::<*const c_void>("ncclGetVersion").ok()?;
            let mut info = std::mem::zeroed::<libc::Dl_info>();
            (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
                .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
        }
    }

    /// # Safety
    ///
    /// `path` is an NCCL: loading it runs its initialisers.
    pub unsafe fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
        // SAFETY: passed on to the caller.
        unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | isolation()) }.map(Into::into)
    }

    /// NCCL calls its own exports, and must not reach those of another copy that the program links.
    fn isolation() -> i32 {
        #[cfg(target_env = "gnu")]
        // SAFETY: the address is not used.
        if unsafe { Library::this().get::<*const c_void>("ncclGetVersion") }.is_ok() {
            return libc::RTLD_DEEPBIND;
        }
        0
    }
}

#[cfg(windows)]
mod platform {
    use std::path::{Path, PathBuf};

    /// The NCCL that is in this process, if one is. Windows resolves the bare name to it.
    pub fn already_loaded() -> Option<PathBuf> {
        libloading::os::windows::Library::open_already_loaded(super::FILE_NAME)
            .ok()
            .map(|_| super::FILE_NAME.into())
    }

    /// # Safety
    ///
    /// `path` is an NCCL: loading it runs its initialisers.
    pub unsafe fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
        // SAFETY: passed on to the caller.
        unsafe { libloading::Library::new(path) }
    }
}
