//! The processes above this one, which show how launchers are nested.

use std::fs;

use crate::vars::Vars;

pub(super) struct Ancestor {
    pub vars: Vars,
    pub arguments: Vec<String>,
}

/// The parent first, up to the first process that this user may not inspect.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let parents = std::iter::successors(parent_of("self"), |pid| parent_of(pid));
    parents
        .map_while(|pid| {
            let environment = strings(&pid, "environ")?;
            let vars = Vars::new(environment.iter().filter_map(|entry| entry.split_once('=')));
            Some(Ancestor {
                vars,
                arguments: strings(&pid, "cmdline")?,
            })
        })
        .collect()
}

fn parent_of(pid: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
}

fn strings(pid: &str, file: &str) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(
        String::from_utf8_lossy(&bytes)
            .split('\0')
            .map(str::to_owned)
            .collect(),
    )
}
