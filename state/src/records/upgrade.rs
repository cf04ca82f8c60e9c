//! How far each host has come in `tidewall upgrade`.
//!
//! The versions on both sides of an upgrade read these, so a new field must be one that can be ignored.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use shared::base::ids::{NodeId, NodeName, ReplicaId};
use shared::wire::package::Package;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgrade {
    /// One for each architecture.
    pub packages: Vec<Package>,
    /// In the order of their turns.
    pub hosts: Vec<UpgradedHost>,
    /// What worked on the host whose turn it is, and must work again.
    pub baseline: WorkingParts,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpgradedHost {
    /// Its coordinator's, or else its node's.
    pub name: NodeName,
    pub has_coordinator: bool,
    pub node: Option<NodeId>,
    /// Its place among the packages.
    pub package: usize,
    pub step: HostStep,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingParts {
    pub replicas: BTreeSet<ReplicaId>,
    pub proxy: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostStep {
    Due,
    Preparing,
    Prepared,
    Installing,
    /// It has returned, and its installer is yet to hear that.
    Keeping,
    Kept,
    PuttingBack,
    /// It has the new package, and no way back any more.
    Upgraded,
    /// It has the old package, and nothing more is asked of it.
    Unchanged,
    /// It could not be put back.
    Stranded,
}

impl HostStep {
    /// Whether the host's daemons may be down because of it.
    pub fn restarts_daemons(self) -> bool {
        matches!(self, Self::Installing | Self::Keeping | Self::PuttingBack)
    }

    /// Whether a roll-back has work there.
    pub fn may_have_the_new(self) -> bool {
        self.restarts_daemons() || self == Self::Kept
    }
}

impl Upgrade {
    pub fn package_of(&self, host: &UpgradedHost) -> Option<&Package> {
        self.packages.get(host.package)
    }
}
