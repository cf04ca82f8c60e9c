//! Standard output, as text or as JSON. A closed pipe never ends a command half-way.

pub mod plan;
#[cfg(test)]
mod recorded;
pub mod table;

use std::fmt::Display;
use std::io::Write;

use std::time::SystemTime;

use serde::Serialize;
use shared::base::units::Timestamp;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Text,
    Json,
}

pub fn print(text: impl Display) {
    let _ = writeln!(std::io::stdout().lock(), "{text}");
}

pub fn complain(text: impl Display) {
    let _ = writeln!(std::io::stderr().lock(), "{text}");
}

impl Output {
    /// For people only.
    pub fn say(self, text: impl Display) {
        if self == Self::Text {
            print(text);
        }
    }

    /// For programs only, on one line.
    pub fn document(self, document: &impl Serialize) {
        if self == Self::Json {
            print(serde_json::to_string(document).expect("our types have string keys"));
        }
    }
}

/// In the largest unit of which there are at least two.
pub fn ago(at: Timestamp) -> String {
    let seconds = Timestamp::from(SystemTime::now()).since(at).as_millis() / 1000;
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit} ago", seconds / length)
}
