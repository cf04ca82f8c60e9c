//! Who a certificate says that its holder is.

use std::path::Path;
use std::{fmt, fs};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use shared::base::ids::NodeId;

/// A certificate carries the role as its organisational unit, and the id as its common name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    Coordinator,
    Node(NodeId),
    Admin(String),
}

impl Identity {
    pub(crate) fn role_and_id(&self) -> (&'static str, String) {
        match self {
            Self::Coordinator => ("coordinator", "coordinator".into()),
            Self::Node(id) => ("node", id.to_string()),
            Self::Admin(name) => ("admin", name.clone()),
        }
    }

    /// The name that a client verifies, whatever address it dialled. People serve nothing.
    pub(crate) fn server_name(&self) -> Option<String> {
        match self {
            Self::Coordinator => Some("coordinator.tidewall.internal".into()),
            Self::Node(id) => Some(format!("node-{id}.tidewall.internal")),
            Self::Admin(_) => None,
        }
    }

    /// Only for a certificate that TLS has already verified.
    pub(crate) fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let subject = certificate.subject();
        let id = subject.iter_common_name().next()?.as_str().ok()?;
        match subject.iter_organizational_unit().next()?.as_str().ok()? {
            "coordinator" => Some(Self::Coordinator),
            "node" => id.parse().ok().map(Self::Node),
            "admin" => Some(Self::Admin(id.to_owned())),
            _ => None,
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("a coordinator"),
            Self::Node(id) => write!(f, "node {id}"),
            Self::Admin(name) => write!(f, "administrator {name}"),
        }
    }
}

/// All in PEM. There is no `Debug`, so that the key cannot end up in a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// The CA of `certificate`, and during a rotation the other one after it.
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Credential {
    pub fn read(ca: &Path, certificate: &Path, key: &Path) -> anyhow::Result<Self> {
        let read = |path: &Path| {
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(Self { ca: read(ca)?, certificate: read(certificate)?, key: read(key)? })
    }
}
