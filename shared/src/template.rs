//! Text with holes for the variables that are known only once a replica is placed.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Variable {
    Host,
    Port,
    TidewallService,
    TidewallSlot,
    TidewallNode,
}

impl Variable {
    pub const ALL: [Self; 5] =
        [Self::Host, Self::Port, Self::TidewallService, Self::TidewallSlot, Self::TidewallNode];

    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "HOST",
            Self::Port => "PORT",
            Self::TidewallService => "TIDEWALL_SERVICE",
            Self::TidewallSlot => "TIDEWALL_SLOT",
            Self::TidewallNode => "TIDEWALL_NODE",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|variable| variable.name() == name)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Part {
    Text(String),
    Hole { variable: Variable },
}

/// Kept in parts, so that text which looks like `${PORT}` is never expanded a second time.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Template(Vec<Part>);

impl Template {
    pub fn push_text(&mut self, text: &str) {
        match self.0.last_mut() {
            _ if text.is_empty() => {}
            Some(Part::Text(last)) => last.push_str(text),
            _ => self.0.push(Part::Text(text.to_owned())),
        }
    }

    pub fn push_variable(&mut self, variable: Variable) {
        self.0.push(Part::Hole { variable });
    }

    pub fn append(&mut self, other: &Self) {
        for part in &other.0 {
            match part {
                Part::Text(text) => self.push_text(text),
                Part::Hole { variable } => self.push_variable(*variable),
            }
        }
    }

    pub fn uses(&self, variable: Variable) -> bool {
        self.0.contains(&Part::Hole { variable })
    }

    /// Bytes of text, with each hole counted as the length of its name.
    pub fn size(&self) -> usize {
        let size = |part: &Part| match part {
            Part::Text(text) => text.len(),
            Part::Hole { variable } => variable.name().len(),
        };
        self.0.iter().map(size).sum()
    }

    pub fn fill(&self, value: impl Fn(Variable) -> String) -> String {
        let text = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Hole { variable } => value(*variable),
        };
        self.0.iter().map(text).collect()
    }
}

impl From<&str> for Template {
    fn from(text: &str) -> Self {
        let mut template = Self::default();
        template.push_text(text);
        template
    }
}

/// As it would be written in a fleet file.
impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(&text.replace("${", "$${")),
            Part::Hole { variable } => write!(f, "${{{}}}", variable.name()),
        })
    }
}
