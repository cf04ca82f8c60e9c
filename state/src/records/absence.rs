//! What is kept of a node that has asked to be taken out of service.

use serde::{Deserialize, Serialize};
use shared::base::ids::OperationId;

use super::{Admission, Duty};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Absence {
    /// How the node was, and is to be again when it is back.
    pub admission: Admission,
    pub duty: Duty,
    /// Each is tried once.
    pub drain: Option<Attempt>,
    pub proxy_drain: Option<Attempt>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attempt {
    Begun(OperationId),
    Needless,
    Blocked,
}
