//! Loads the fake CUDA driver, and makes memory for it.

use std::ffi::c_void;
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

/// Once loaded, it is what the plugin gets for `libcuda.so.1`, also on a machine with a GPU.
pub static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("libcuda.so.1");
    let built = Command::new("rustc")
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/plugin/fake_cuda.rs"
        ))
        .args(["--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"])
        .args(["-Clink-arg=-Wl,-soname,libcuda.so.1", "-o"])
        .arg(&library)
        .status();
    assert!(built.unwrap().success());
    // SAFETY: the library runs nothing when it loads.
    unsafe { Library::new(library) }.unwrap()
});

/// Calls one of the fake's `fake_*` functions.
pub fn ask(function: &str) -> i64 {
    // SAFETY: they all have this type.
    let function = unsafe { DRIVER.get::<extern "C" fn() -> i64>(function) };
    function.unwrap()()
}

/// Zeroed memory that the plugin may write behind the test's back.
pub struct Buffer {
    words: *mut [u64],
    pub bytes: usize,
}

impl Buffer {
    pub fn zeroed(bytes: usize) -> Self {
        let words = Box::into_raw(vec![0; bytes.div_ceil(8)].into_boxed_slice());
        Self { words, bytes }
    }

    pub fn random(bytes: usize, seed: u64) -> Self {
        // A period that divides no frame size, and is quick to make in a debug build.
        let mut block = vec![0; 65_521.min(bytes.max(1))];
        fastrand::Rng::with_seed(seed).fill(&mut block);
        let buffer = Self::zeroed(bytes);
        buffer.write(0, &block.repeat(bytes.div_ceil(block.len()))[..bytes]);
        buffer
    }

    pub fn host(&self) -> *mut c_void {
        self.words.cast()
    }

    pub fn device(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.host().expose_provenance() | 1 << 62)
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.bytes);
        // SAFETY: the range is in the buffer.
        unsafe {
            self.host()
                .byte_add(offset)
                .copy_from(data.as_ptr().cast(), data.len())
        };
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: the buffer is that long, and is not written during the copy.
        unsafe { std::slice::from_raw_parts(self.host().cast(), self.bytes) }.to_vec()
    }

    pub fn word(&self, index: usize) -> u64 {
        // SAFETY: the buffer is alive, and the index is checked.
        unsafe { (*self.words)[index] }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the words came from a box.
        drop(unsafe { Box::from_raw(self.words) });
    }
}
