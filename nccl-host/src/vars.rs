//! Environment variables, read the same way everywhere.

use std::collections::HashMap;

use crate::Error;

/// A snapshot of an environment. Values are trimmed, and an empty one counts as unset.
#[derive(Clone, Default)]
pub(crate) struct Vars(HashMap<String, String>);

impl Vars {
    pub fn new<K: AsRef<str>, V: AsRef<str>>(pairs: impl IntoIterator<Item = (K, V)>) -> Self {
        let trimmed = |(name, value): (K, V)| {
            let value = value.as_ref().trim();
            (!value.is_empty()).then(|| (name.as_ref().to_owned(), value.to_owned()))
        };
        Self(pairs.into_iter().filter_map(trimmed).collect())
    }

    pub fn of_this_process() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        Self::new(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &'static str) -> Result<Option<usize>, Error> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|_| Error::environment(name, format!("is {text:?}, not a whole number")))
        };
        self.get(name).map(parse).transpose()
    }
}
