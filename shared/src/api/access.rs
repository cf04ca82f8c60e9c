//! Who may do what, and the record of who did.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::ids::{AuditId, OperationId, ServiceName, TokenName};
use crate::base::text::joined;
use crate::base::units::{Period, Timestamp};

pub const MAX_TOKEN_SERVICES: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum Role {
    Read,
    Deploy { services: BTreeSet<ServiceName> },
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read => f.write_str("read"),
            Self::Deploy { services } => write!(f, "deploy {}", joined(services, ", ")),
            Self::Admin => f.write_str("admin"),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AccessRequest {
    pub name: TokenName,
    #[serde(flatten)]
    pub role: Role,
    pub valid_for: Period,
}

/// Who a caller is, by the name that the audit log has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SignedIn {
    pub name: String,
    #[serde(flatten)]
    pub role: Role,
}

/// All of an access token but its secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Access {
    pub name: TokenName,
    #[serde(flatten)]
    pub role: Role,
    pub created_by: String,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub id: AuditId,
    pub at: Timestamp,
    pub who: String,
    pub action: String,
    pub operation: Option<OperationId>,
    pub plan_id: Option<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ListedJoinToken {
    pub name: String,
    pub grant: crate::wire::node::Grant,
    pub created_by: String,
    pub expires_at: Timestamp,
}
