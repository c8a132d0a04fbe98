//! Telling processes apart.

use std::sync::LazyLock;

use crate::net::Secret;

/// Tells this process from all others, which a process id does not across containers.
pub fn process_token() -> u64 {
    static TOKEN: LazyLock<u64> = LazyLock::new(|| Secret::random().label("process"));
    *TOKEN
}
