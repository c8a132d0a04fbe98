//! Calls that must fail.

/// The message of an error that must have come.
#[track_caller]
pub fn refusal<T>(result: nccl::Result<T>) -> String {
    result
        .err()
        .expect("the call should have failed")
        .to_string()
}

/// Checks that a call has failed, and that its error says `expected`.
#[track_caller]
pub fn fails_with<T>(result: nccl::Result<T>, expected: &str) {
    let error = refusal(result);
    assert!(
        error.contains(expected),
        "{error:?} does not say {expected:?}"
    );
}
