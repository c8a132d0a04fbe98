//! The limit on open files.

/// Raises the soft limit to the hard one, as NCCL's own meeting point does, if `connections` would
/// take much of it. Returns the limit that then holds.
#[cfg(target_os = "linux")]
pub(crate) fn allow_connections(connections: usize) -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let is_tight = current.is_some_and(|current| current / 4 < connections as u64);
    let raised = is_tight
        && setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .is_ok();
    if raised { maximum } else { current }.unwrap_or(u64::MAX)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn allow_connections(_: usize) -> u64 {
    u64::MAX
}
