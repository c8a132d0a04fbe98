//! Finds the CUDA driver as cudarc will, but gives an error where cudarc panics.

use std::ffi::{CStr, c_char, c_int, c_uint};

use once_cell::sync::OnceCell;

use crate::{CudaVersion, LoadError};

/// Those of cudarc's candidates that a driver installs, in cudarc's order.
const FILE_NAMES: &[&str] = if cfg!(windows) {
    &["nvcuda.dll"]
} else {
    &["libcuda.so", "libcuda.so.1"]
};

const CUDA_ERROR_NO_DEVICE: c_int = 100;

/// A working CUDA driver.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    library: &'static libloading::Library,
    version: CudaVersion,
    device_count: usize,
}

impl Driver {
    /// The newest CUDA that the driver supports.
    #[doc(alias = "cuDriverGetVersion")]
    pub fn version(&self) -> CudaVersion {
        self.version
    }

    /// How many GPUs this process can see, which may be none.
    #[doc(alias = "cuDeviceGetCount")]
    pub fn device_count(&self) -> usize {
        self.device_count
    }

    /// A device's attribute by its number, for those that cudarc lacks under an older CUDA's
    /// features. `None` if the driver does not know it or the device.
    #[doc(alias = "cuDeviceGetAttribute")]
    pub fn attribute(&self, device: c_int, attribute: c_uint) -> Option<c_int> {
        type Get = unsafe extern "C" fn(&mut c_int, c_uint, c_int) -> c_int;
        let mut value = 0;
        // SAFETY: this is the function's signature, and it checks both numbers.
        let status = unsafe {
            symbol::<Get>(self.library, "cuDeviceGetAttribute").ok()?(&mut value, attribute, device)
        };
        (status == 0).then_some(value)
    }

    /// Checks that the driver has each of these functions.
    pub fn require(&self, symbols: &[&str]) -> Result<(), LoadError> {
        // SAFETY: any symbol has an address, and this one is not used.
        symbols
            .iter()
            .try_for_each(|name| unsafe { symbol::<*const ()>(self.library, name) }.map(drop))
    }
}

/// Loads and initialises the CUDA driver. A success is remembered.
pub fn probe_driver() -> Result<Driver, LoadError> {
    static DRIVER: OnceCell<Driver> = OnceCell::new();
    DRIVER
        .get_or_try_init(|| {
            let library = open()?;
            // SAFETY: this is the signature of `cuInit`, and 0 is its only valid argument.
            let status =
                unsafe { symbol::<unsafe extern "C" fn(c_uint) -> c_int>(library, "cuInit")?(0) };
            let device_count = match status {
                0 => query(library, "cuDeviceGetCount")? as usize,
                CUDA_ERROR_NO_DEVICE => 0,
                code => return Err(failure(library, "cuInit", code)),
            };
            Ok(Driver {
                library,
                version: driver_version()?,
                device_count,
            })
        })
        .copied()
}

/// The newest CUDA that the driver supports. Unlike [`probe_driver`] it does not initialise CUDA,
/// so the process may still fork or change `CUDA_VISIBLE_DEVICES`.
pub fn driver_version() -> Result<CudaVersion, LoadError> {
    let code = query(open()?, "cuDriverGetVersion")?;
    Ok(CudaVersion {
        major: code / 1000,
        minor: code % 1000 / 10,
    })
}

fn open() -> Result<&'static libloading::Library, LoadError> {
    static LIBRARY: OnceCell<libloading::Library> = OnceCell::new();
    LIBRARY.get_or_try_init(|| {
        let mut why = String::new();
        for name in FILE_NAMES {
            // SAFETY: the driver's initialisers ask nothing of the caller.
            match unsafe { libloading::Library::new(*name) } {
                Ok(library) => return Ok(library),
                Err(error) => why = crate::loader::describe(&error),
            }
        }
        Err(LoadError::NoDriver(why))
    })
}

/// # Safety
///
/// `T` is the symbol's type.
unsafe fn symbol<T: Copy>(
    library: &'static libloading::Library,
    name: &str,
) -> Result<T, LoadError> {
    // SAFETY: passed on to the caller.
    unsafe { library.get::<T>(name) }
        .map(|symbol| *symbol)
        .map_err(|_| LoadError::MissingSymbol {
            library: "the CUDA driver".to_owned(),
            symbol: name.to_owned(),
        })
}

/// Calls a function whose one argument is an `int` to fill in.
fn query(library: &'static libloading::Library, call: &'static str) -> Result<u32, LoadError> {
    let mut value = 0;
    // SAFETY: both functions that this module passes have this signature.
    match unsafe { symbol::<unsafe extern "C" fn(&mut c_int) -> c_int>(library, call)?(&mut value) }
    {
        0 => Ok(value.max(0) as u32),
        code => Err(failure(library, call, code)),
    }
}

fn failure(library: &'static libloading::Library, call: &'static str, code: c_int) -> LoadError {
    type GetErrorName = unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: this is the signature of `cuGetErrorName`, which yields a static string or null.
    let name = unsafe {
        if let Ok(get_name) = symbol::<GetErrorName>(library, "cuGetErrorName") {
            get_name(code, &mut text);
        }
        if text.is_null() {
            c"an error"
        } else {
            CStr::from_ptr(text)
        }
    };
    LoadError::Driver {
        call,
        code,
        name: name.to_string_lossy().into_owned(),
    }
}
