//! The process's environment, which is the only way to reach some of NCCL's settings.

pub(crate) use nccl_sys::env_text as get;

/// What lets threads of one process run several ranks on one GPU at once, from NCCL 2.30. That is for
/// tests and benchmarks. Set them before the process first uses CUDA.
pub const SHARED_GPU_VARIABLES: [(&str, &str); 5] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_MAX_CTAS", "16"),
    ("CUDA_MODULE_LOADING", "EAGER"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
];

/// The value of one of NCCL's on-or-off variables.
pub(crate) fn switch(name: &str) -> Option<bool> {
    get(name)?.parse::<i64>().ok().map(|value| value != 0)
}

/// Sets a variable while other threads may be reading the environment.
///
/// `setenv` frees the old table under such readers. This publishes a new table with one store and
/// leaks the old one, so a reader sees either, whole.
#[cfg(unix)]
pub(crate) fn set(name: &str, value: &str) {
    use std::ffi::{CStr, CString, c_char};
    use std::sync::atomic::{AtomicPtr, Ordering};

    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    static WRITER: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

    let prefix = format!("{name}=");
    let Ok(entry) = CString::new(format!("{prefix}{value}")) else {
        return;
    };
    let _alone = WRITER.lock();
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let table = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut entries = vec![entry.into_raw()];
    let mut cursor = table.load(Ordering::Acquire);
    // SAFETY: the table is null or a null-ended array of C strings. Only unsafe code changes it.
    unsafe {
        while !cursor.is_null() && !(*cursor).is_null() {
            if !CStr::from_ptr(*cursor)
                .to_bytes()
                .starts_with(prefix.as_bytes())
            {
                entries.push(*cursor);
            }
            cursor = cursor.add(1);
        }
    }
    entries.push(std::ptr::null_mut());
    table.store(entries.leak().as_mut_ptr(), Ordering::Release);
}

/// Sets a variable while other threads may be reading the environment.
#[cfg(windows)]
pub(crate) fn set(name: &str, value: &str) {
    // SAFETY: Windows guards its environment with a lock.
    unsafe { std::env::set_var(name, value) }
}
