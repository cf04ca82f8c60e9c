//! Text with holes for the variables that are known only once a replica is placed.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::secret::{EnvPiece, Opaque, SecretName};
use crate::base::digest::Digest;
use crate::base::ids::{PortName, ServiceName};
use crate::base::text::joined;
use crate::base::url;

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
#[serde(rename_all = "snake_case")]
pub enum Hole {
    Variable(Variable),
    /// Where the replica reaches a service that it uses.
    HostOf(ServiceName),
    PortOf(ServiceName),
    Secret(SecretName),
    /// Percent-encoded.
    SecretInUrl(SecretName),
    /// From an `env_file`. The coordinator seals it before it plans.
    Private(String),
    Sealed(Opaque),
    /// Where the replica is to listen for one of its named ports.
    Port(PortName),
    /// The names of all slots of a cluster.
    Peers,
}

fn shouted(name: &str) -> String {
    name.to_uppercase().replace(['-', '.'], "_")
}

impl Hole {
    pub fn address_of(service: &ServiceName) -> [Self; 2] {
        [Self::HostOf(service.clone()), Self::PortOf(service.clone())]
    }

    /// The variables for the service, if it is called `spelled`.
    pub fn address_variables(service: &ServiceName, spelled: &ServiceName) -> [(String, Self); 2] {
        let ([host, port], stem) = (Self::address_of(service), shouted(spelled.as_str()));
        [(format!("{stem}_HOST"), host), (format!("{stem}_PORT"), port)]
    }

    pub fn name(&self) -> String {
        let stem = |service: &ServiceName| shouted(service.bare().as_str());
        match self {
            Self::Variable(variable) => variable.name().into(),
            Self::HostOf(service) => format!("{}_HOST", stem(service)),
            Self::PortOf(service) => format!("{}_PORT", stem(service)),
            Self::Secret(name) => format!("secret {name}"),
            Self::SecretInUrl(name) => format!("secret {name}|url"),
            Self::Port(name) => format!("PORT_{}", shouted(name.as_str())),
            Self::Peers => "TIDEWALL_PEERS".into(),
            Self::Private(_) => "hidden".into(),
            Self::Sealed(sealed) => format!("hidden {}", Digest::of(&sealed.0).short()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Part {
    Text(String),
    Hole(Hole),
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

    pub fn append(&mut self, other: &Self) {
        for part in &other.0 {
            match part {
                Part::Text(text) => self.push_text(text),
                Part::Hole(_) => self.0.push(part.clone()),
            }
        }
    }

    pub fn holes(&self) -> impl Iterator<Item = &Hole> {
        self.0.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Hole(hole) => Some(hole),
        })
    }

    pub fn uses(&self, variable: Variable) -> bool {
        self.holes().any(|hole| *hole == Hole::Variable(variable))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &SecretName> {
        self.holes().filter_map(|hole| match hole {
            Hole::Secret(name) | Hole::SecretInUrl(name) => Some(name),
            Hole::Variable(_)
            | Hole::HostOf(_)
            | Hole::PortOf(_)
            | Hole::Port(_)
            | Hole::Peers
            | Hole::Private(_)
            | Hole::Sealed(_) => None,
        })
    }

    /// Whether any of its value must stay out of plans.
    pub fn is_hidden(&self) -> bool {
        self.secrets().next().is_some()
            || self.holes().any(|hole| matches!(hole, Hole::Private(_) | Hole::Sealed(_)))
    }

    /// With each value from an `env_file` replaced.
    #[must_use]
    pub fn map_private(&self, replace: impl Fn(&str) -> Self) -> Self {
        let mut mapped = Self::default();
        for part in &self.0 {
            mapped.append(&match part {
                Part::Hole(Hole::Private(text)) => replace(text),
                other => Self(vec![other.clone()]),
            });
        }
        mapped
    }

    #[must_use]
    pub fn map_holes(&self, map: impl Fn(&Hole) -> Hole) -> Self {
        let part = |part: &Part| match part {
            Part::Hole(hole) => Part::Hole(map(hole)),
            Part::Text(_) => part.clone(),
        };
        Self(self.0.iter().map(part).collect())
    }

    /// Fit to stand anywhere in a URL.
    #[must_use]
    pub fn url_encoded(&self) -> Self {
        let encoded = |part: &Part| match part {
            Part::Text(text) => Part::Text(url::encode(text)),
            Part::Hole(Hole::Private(text)) => Part::Hole(Hole::Private(url::encode(text))),
            Part::Hole(Hole::Secret(name)) => Part::Hole(Hole::SecretInUrl(name.clone())),
            Part::Hole(_) => part.clone(),
        };
        Self(self.0.iter().map(encoded).collect())
    }

    /// The first secret without the `url` filter whose value breaks the URL that it stands in.
    pub fn secret_that_breaks_url(
        &self,
        value: impl Fn(&SecretName) -> Option<String>,
    ) -> Option<&SecretName> {
        let sketch = |parts: &[Part]| Self(parts.to_vec()).fill(|_| "x".into());
        self.0.iter().enumerate().find_map(|(at, part)| {
            let Part::Hole(Hole::Secret(name)) = part else { return None };
            url::breaks(&sketch(&self.0[..at]), &value(name)?, &sketch(&self.0[at + 1..]))
                .then_some(name)
        })
    }

    /// As a plan shows it.
    pub fn quoted(&self) -> String {
        serde_json::Value::from(self.to_string()).to_string()
    }

    /// Bytes of text, with each hole counted as the length of its name.
    pub fn size(&self) -> usize {
        let size = |part: &Part| match part {
            Part::Text(text) | Part::Hole(Hole::Private(text)) => text.len(),
            Part::Hole(Hole::Sealed(sealed)) => sealed.0.len(),
            Part::Hole(hole) => hole.name().len(),
        };
        self.0.iter().map(size).sum()
    }

    /// For one that holds no secret.
    pub fn fill(&self, value: impl Fn(&Hole) -> String) -> String {
        let text = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Hole(hole) => value(hole),
        };
        self.0.iter().map(text).collect()
    }

    /// With all but its secrets filled in.
    pub fn pieces(&self, value: impl Fn(&Hole) -> String) -> Vec<EnvPiece> {
        let piece = |part: &Part| match part {
            Part::Text(text) | Part::Hole(Hole::Private(text)) => {
                EnvPiece::Text(text.as_str().into())
            }
            Part::Hole(Hole::Secret(name)) => EnvPiece::Secret(name.clone()),
            Part::Hole(Hole::SecretInUrl(name)) => EnvPiece::SecretInUrl(name.clone()),
            Part::Hole(Hole::Sealed(sealed)) => EnvPiece::Sealed(sealed.clone()),
            Part::Hole(hole) => EnvPiece::Text(value(hole).into()),
        };
        self.0.iter().map(piece).collect()
    }
}

impl From<Hole> for Template {
    fn from(hole: Hole) -> Self {
        Self(vec![Part::Hole(hole)])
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
            Part::Hole(hole) => write!(f, "${{{}}}", hole.name()),
        })
    }
}

/// A command as a plan shows it.
pub fn quoted_words(command: &[Template]) -> String {
    format!("[{}]", joined(command.iter().map(Template::quoted), ", "))
}
