//! Environment variables.

/// The variable's text, unless it is unset or blank.
pub fn text(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The host's name, which tells one simulated machine from another.
pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").expect("Linux has this file")
}

/// One of NCCL's numbers. Like NCCL, this passes over a value that is not a number.
pub fn nccl_number(name: &str, default: i32) -> i32 {
    text(name)
        .and_then(|value| value.parse().ok())
        .unwrap_or(default)
}

/// One of the simulator's own numbers.
pub fn setting(name: &str, default: usize) -> usize {
    text(name).map_or(default, |value| {
        value
            .parse()
            .unwrap_or_else(|_| misuse!("{name} must be a whole number, not {value:?}"))
    })
}
