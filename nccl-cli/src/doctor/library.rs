//! Each libnccl in the search, and the one that a program gets.

use anyhow::Result;
use nccl_sys::search::{Candidate, Source, candidates};
use nccl_sys::{LoadError, Rejection, Version};

use super::child::{doing, found};
use super::report::Finding;

pub const VARIABLE: &str = "NCCL_RS_LIBRARY";

/// Whether the user has named a library, which is then the whole search.
pub fn is_named() -> bool {
    crate::variable(VARIABLE).is_some()
}

pub fn check() -> Result<()> {
    let serving = list();
    if let Some(first) = serving.first() {
        doing(format!("loading {first}"));
    }
    let loaded = nccl_sys::load();
    let passed_over = match &loaded {
        Ok(library) => library.passed_over(),
        Err(LoadError::NotFound { tried }) => tried,
        Err(_) => &[],
    };
    for place in passed_over {
        if serving.iter().any(|listed| listed.path == place.path) {
            found(Finding::warning(
                format!("passed over, as it does not load: {place}"),
                "replace or remove that file",
            ));
        }
    }
    found(match loaded {
        Ok(library) => Finding::ok(format!(
            "chose NCCL {} at {}: {}",
            library.version(),
            library.path().display(),
            match library.source() {
                Source::Named => format!("{VARIABLE} names it"),
                source => format!("it is the first that serves (from {source})"),
            }
        )),
        Err(LoadError::Named { path, why }) => Finding::problem(
            format!("cannot use {}: {why}", path.display()),
            format!(
                "have {VARIABLE} name NCCL {} or later, or unset it and run `nccl fetch`",
                Version::MINIMUM
            ),
        ),
        Err(LoadError::NotFound { .. }) => Finding::problem(
            format!("found no NCCL {} or later that serves", Version::MINIMUM),
            format!("run `nccl fetch`, or set {VARIABLE} to the path of one"),
        ),
        Err(error) => return Err(error.into()),
    });
    Ok(())
}

/// The parent has unset the variable.
pub fn check_others() -> Result<()> {
    list();
    Ok(())
}

/// Reports every place, even after one that serves, and gives those that do.
fn list() -> Vec<Candidate> {
    doing("searching for NCCL, which loads the driver and runs Python");
    let mut serving = Vec::new();
    for place in candidates() {
        found(match &place.verdict {
            Ok(_) => Finding::note(format!("{place}, which would serve")),
            Err(Rejection::Absent(_) | Rejection::NoFile) => Finding::note(&place),
            Err(Rejection::NeedsNewerDriver { driver, .. }) => {
                Finding::note(format!("{place}, so it is passed over")).remedy(format!(
                    "upgrade the driver, or get a build for CUDA {}",
                    driver.major
                ))
            }
            Err(_) => Finding::note(format!("{place}, so it is passed over")),
        });
        if place.verdict.is_ok() {
            serving.push(place);
        }
    }
    serving
}
