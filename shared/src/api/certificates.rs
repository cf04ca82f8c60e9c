//! What is shown of the certificates that proxies serve.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::text::shown_as_json_name;
use crate::base::units::Timestamp;
use crate::spec::acme::Directory;
use crate::spec::route::Host;

/// A certificate that a plan will have ordered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedCertificate {
    pub host: Host,
    pub directory: Directory,
    /// Why the last attempt for it failed.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CertificateStatus {
    pub hosts: Vec<Host>,
    pub source: CertificateSource,
    pub state: CertificateState,
    pub expires_at: Option<Timestamp>,
    /// When the CA is next asked for one.
    pub renews_at: Option<Timestamp>,
    /// What its order waits for.
    pub wait: Option<String>,
    /// Why the last attempt failed.
    pub problem: Option<String>,
    /// Attempts that have failed in a row.
    pub failure_count: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CertificateSource {
    File,
    Acme,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CertificateState {
    /// There is none yet.
    Pending,
    Valid,
    Expired,
}

shown_as_json_name!(CertificateSource, CertificateState);
