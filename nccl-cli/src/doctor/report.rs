//! What the checks find, as text and as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Check;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Note,
    /// Some jobs will suffer.
    Warning,
    /// No job can run.
    Problem,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    level: Level,
    text: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn new(level: Level, text: impl ToString) -> Self {
        Self {
            level,
            text: text.to_string(),
            remedy: None,
        }
    }

    pub fn ok(text: impl ToString) -> Self {
        Self::new(Level::Ok, text)
    }

    pub fn note(text: impl ToString) -> Self {
        Self::new(Level::Note, text)
    }

    pub fn warning(text: impl ToString, remedy: impl ToString) -> Self {
        Self::new(Level::Warning, text).remedy(remedy)
    }

    pub fn problem(text: impl ToString, remedy: impl ToString) -> Self {
        Self::new(Level::Problem, text).remedy(remedy)
    }

    pub fn remedy(mut self, remedy: impl ToString) -> Self {
        self.remedy = Some(remedy.to_string());
        self
    }
}

#[derive(Serialize)]
pub struct Section {
    pub check: Check,
    pub findings: Vec<Finding>,
}

impl Section {
    pub fn count(&self, level: Level) -> usize {
        let findings = self.findings.iter();
        findings.filter(|finding| finding.level == level).count()
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.check.title())?;
        for finding in &self.findings {
            let mut label = match finding.level {
                Level::Ok => "ok",
                Level::Note => "-",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            for line in finding.text.lines() {
                writeln!(f, "  {:<8} {line}", std::mem::take(&mut label))?;
            }
            if let Some(remedy) = &finding.remedy {
                writeln!(f, "  {:<8} remedy: {remedy}", "")?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Report {
    /// Whether a job could run.
    pub ready: bool,
    pub checks: Vec<Section>,
}

impl Report {
    pub fn verdict(&self) -> String {
        let total = |level| self.checks.iter().map(|check| check.count(level)).sum();
        format!(
            "A job {} run here: {}, {}.",
            if self.ready { "can" } else { "cannot" },
            counted(total(Level::Problem), "problem"),
            counted(total(Level::Warning), "warning")
        )
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
