//! Secrets, which the planner sees only sealed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shared::base::ids::{ProjectName, SecretVersion};
use shared::base::units::Timestamp;
use shared::spec::secret::{Opaque, SecretName};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub name: SecretName,
    /// Whose deploy tokens may give it to a service.
    pub project: Option<ProjectName>,
    /// `None` until a plan has put a value in force.
    pub current: Option<SecretVersion>,
    pub set_at: Timestamp,
    /// Those that were in force before, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<SecretVersion>,
    /// The current value, the earlier ones, those that something still runs with, and the last that was uploaded.
    pub sealed: BTreeMap<SecretVersion, Opaque>,
}
