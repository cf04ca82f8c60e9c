//! Uploading a secret, and what is shown of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{ProjectName, SecretVersion, ServiceName};
use crate::base::units::Timestamp;
use crate::spec::secret::{Opaque, SecretName};

/// The body of `PUT /v1/secrets/{name}`. No service gets the value until a plan says so.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretUpload {
    pub value: Opaque,
    /// Whose own it is. Without it, the shared one is meant, or else the only one of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<ProjectName>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StagedSecret {
    /// For the plan that puts it in force.
    pub name: SecretName,
    pub version: SecretVersion,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretStatus {
    pub name: SecretName,
    pub project: Option<ProjectName>,
    pub version: SecretVersion,
    pub set_at: Timestamp,
    pub services: Vec<ServiceName>,
}
