//! What an upgrade needs to know beside the nodes' reports.

use shared::base::ids::NodeName;
use shared::wire::Problem;
use shared::wire::package::{Installation, InstallerReport};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CoordinatorHost {
    pub name: NodeName,
    pub is_up: bool,
    pub is_leader: bool,
    /// `None` for one of the first release.
    pub installation: Option<Installation>,
}

/// The last from one host's installer.
#[derive(Debug, Clone)]
pub struct InstallerAnswer {
    /// How many it has given.
    pub count: u64,
    pub result: Result<InstallerReport, Problem>,
}
