//! Where a service's replicas may run, and how they are spread.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{BrokenRule, require};
use crate::base::ids::NodeName;
use crate::base::text::{Invalid, checked_text, joined, quoted};
use crate::{invalid, serde_as_text};

pub const MAX_LABELS: usize = 64;
pub const MAX_PINNED_NODES: usize = 1000;

pub type Labels = BTreeMap<Label, Label>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Placement {
    /// A node must have them all.
    pub labels: Labels,
    /// If there are any, no other node is permitted.
    pub nodes: BTreeSet<NodeName>,
    /// Slots are spread evenly over the values of this label.
    pub spread: Option<Label>,
}

impl Placement {
    pub fn permits(&self, node: &NodeName, labels: &Labels) -> bool {
        (self.nodes.is_empty() || self.nodes.contains(node))
            && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub fn is_constrained(&self) -> bool {
        !(self.labels.is_empty() && self.nodes.is_empty())
    }

    /// Completes "a worker that …".
    pub fn constraints(&self) -> String {
        let labels = (!self.labels.is_empty())
            .then(|| format!("has {}", joined(shown_labels(&self.labels), " and ")));
        let nodes = (!self.nodes.is_empty()).then(|| format!("is {}", joined(&self.nodes, " or ")));
        joined(labels.into_iter().chain(nodes), " and ")
    }

    pub(crate) fn check(&self) -> Result<(), BrokenRule> {
        let labels = format_args!("the limit is {MAX_LABELS}");
        require(self.labels.len() <= MAX_LABELS, "placement.labels", labels)?;
        let nodes = format_args!("the limit is {MAX_PINNED_NODES}");
        require(self.nodes.len() <= MAX_PINNED_NODES, "placement.nodes", nodes)
    }
}

/// Each as `key=value`.
pub fn shown_labels(labels: &Labels) -> Vec<String> {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect()
}

/// One node by its name, or all that have a label.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeSelector {
    Named(NodeName),
    Labelled(Label, Label),
}

impl FromStr for NodeSelector {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once('=') {
            Some((key, value)) => Ok(Self::Labelled(key.parse()?, value.parse()?)),
            None => text.parse().map(Self::Named),
        }
    }
}

impl fmt::Display for NodeSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Labelled(key, value) => write!(f, "{key}={value}"),
        }
    }
}

serde_as_text!(NodeSelector);

checked_text!(
    /// The key or the value of a node's label.
    Label,
    |text| {
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_./".contains(&b);
        if (1..=63).contains(&text.len()) && text.bytes().all(plain) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not a valid label: use up to 63 of A-Z, a-z, 0-9 and \"-_./\"", quoted(text)))
        }
    }
);
