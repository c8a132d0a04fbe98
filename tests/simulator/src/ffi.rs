//! Pointer arguments, typed so that the exported functions need little `unsafe`.
//!
//! Only C callers make these, and they promise what the C API asks: null, or valid for as long as
//! the real library would use the pointer.

use std::ffi::{CStr, c_char};

/// Where a function writes a result.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn set(self, value: T) {
        self.set_all(&[value]);
    }

    pub fn set_unless_null(self, value: T) {
        if !self.is_null() {
            self.set(value);
        }
    }

    pub fn set_all(self, values: &[T]) {
        require!(!self.is_null(), "an output pointer is null");
        // SAFETY: the C caller gave room for this many values (see the module's note).
        unsafe { self.0.copy_from(values.as_ptr(), values.len()) }
    }

    /// Reads an argument that is also an input.
    pub fn as_input(self) -> In<T> {
        In(self.0)
    }

    /// The place of a field or element, `offset` bytes in.
    pub fn at<F>(self, offset: usize) -> Out<F> {
        Out(self.0.wrapping_byte_add(offset).cast())
    }

    pub const fn null() -> Self {
        Self(std::ptr::null_mut())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits in `room` bytes, and a terminator.
    pub fn set_text(self, text: &str, room: usize) {
        let kept = &text.as_bytes()[..text.len().min(room.saturating_sub(1))];
        self.set_all(&[kept, &[0]].concat());
    }
}

/// Where a function reads an argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

// SAFETY: the pointer is only read, and C libraries read it from any thread.
unsafe impl<T> Send for In<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for In<T> {}

impl<T: Copy> In<T> {
    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn get(self) -> Option<T> {
        // SAFETY: the pointer is null or valid (see the module's note).
        unsafe { self.0.as_ref() }.copied()
    }

    pub fn to_vec(self, len: usize) -> Vec<T> {
        require!(!self.0.is_null(), "an input pointer is null");
        // SAFETY: the C caller gave this many values (see the module's note).
        unsafe { std::slice::from_raw_parts(self.0, len) }.to_vec()
    }

    pub const fn null() -> Self {
        Self(std::ptr::null())
    }
}

impl In<c_char> {
    pub fn text(self) -> Option<String> {
        // SAFETY: a `char` pointer that is not null is a C string (see the module's note).
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })?;
        Some(text.to_string_lossy().into_owned())
    }
}
