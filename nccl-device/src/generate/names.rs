//! Rust names for C++ ones.

use std::collections::HashSet;

use heck::{ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};

const KEYWORDS: &str = "Self abstract as async await become box break const continue crate do dyn else enum extern \
    false final fn for gen if impl in let loop macro match mod move mut override priv pub ref return self static \
    struct super trait true try type typeof unsafe unsized use virtual where while yield";

/// The names that one scope has given out.
#[derive(Default)]
pub struct Names(HashSet<String>);

impl Names {
    pub fn taken(names: &[&str]) -> Self {
        Self(names.iter().map(|name| (*name).to_owned()).collect())
    }

    pub fn for_type(&mut self, cpp: &str) -> String {
        self.fresh(type_name(cpp), "Unnamed")
    }

    pub fn for_value(&mut self, cpp: &str) -> String {
        self.fresh(words(cpp).to_snake_case(), "unnamed")
    }

    pub fn for_constant(&mut self, cpp: &str) -> String {
        self.fresh(words(cpp).to_shouty_snake_case(), "UNNAMED")
    }

    fn fresh(&mut self, mut name: String, unnamed: &str) -> String {
        if !name.starts_with(char::is_alphabetic) {
            name.insert_str(0, unnamed);
        }
        if KEYWORDS.split_whitespace().any(|keyword| keyword == name) {
            name.push('_');
        }
        let numbered = (2..).map(|number| format!("{name}{number}"));
        let mut candidates = std::iter::once(name.clone()).chain(numbered);
        candidates
            .find(|candidate| self.0.insert(candidate.clone()))
            .expect("the numbers do not end")
    }
}

/// `all_reduce<float, 4>` gives `AllReduceFloat4`.
pub fn type_name(cpp: &str) -> String {
    words(cpp).to_upper_camel_case()
}

fn words(cpp: &str) -> String {
    let spelled = cpp
        .replace("(anonymous namespace)", " ")
        .replace('-', " minus ")
        .replace('*', " ptr ");
    spelled.replace(|c: char| !c.is_ascii_alphanumeric(), " ")
}
