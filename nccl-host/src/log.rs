//! Messages that must reach a person even when no call can return them.

use std::fmt::Display;

use tracing::subscriber::NoSubscriber;

/// Sends a warning to `tracing`, or to standard error where the program has no subscriber.
pub fn warn(message: impl Display) {
    tracing::warn!("{message}");
    unless_traced(message);
}

/// For what has already gone to `tracing`.
pub fn unless_traced(message: impl Display) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        to_stderr(message);
    }
}

/// One write, so that ranks' lines do not interleave; and no panic on a closed pipe.
pub fn to_stderr(message: impl Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("nccl: {message}\n").as_bytes());
}
