//! What holds while an upgrade runs.

use shared::api::plan::Mode;
use shared::base::ids::NodeId;

use super::Fleet;
use crate::records::{Operation, Upgrade};

impl Fleet {
    pub fn upgrade(&self) -> Option<(&Operation, &Upgrade)> {
        self.running_operations().find_map(|it| Some((&**it, it.gates.upgrade.as_ref()?)))
    }

    /// Whether a daemon of the version before may yet have to read what is stored now.
    pub fn may_go_back(&self) -> bool {
        self.upgrade().is_some()
    }

    pub fn has_last_upgrade_failed(&self) -> bool {
        self.operations()
            .rfind(|it| it.mode == Mode::Upgrade)
            .is_some_and(|it| it.failure.is_some())
    }

    pub fn is_restarting_for_upgrade(&self, node: NodeId) -> bool {
        let mut hosts = self.upgrade().into_iter().flat_map(|(_, upgrade)| &upgrade.hosts);
        hosts.any(|host| host.node == Some(node) && host.step.restarts_daemons())
    }
}
