//! Services that share volumes. Those that are linked so are a *party*, which stays on one node.

use std::collections::BTreeSet;
use std::sync::Arc;

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::RunSpec;
use shared::spec::volume::{LENDING_SLOT, VolumeId};

use super::Fleet;
use crate::records::Service;

impl Fleet {
    pub fn borrowers_of(
        &self,
        lender: &ServiceName,
    ) -> impl Iterator<Item = &Arc<Service>> + use<'_> {
        self.index.borrowers_of.get(lender).into_iter().flatten().filter_map(|it| self.service(it))
    }

    /// A service that has the volume in a revision that runs, and is not its owner.
    pub fn borrower_of(&self, id: &VolumeId) -> Option<&Arc<Service>> {
        let mut all = self.borrowers_of(&id.service);
        all.find(|it| it.runs().any(|run| run.borrowed_volumes().any(|it| it == *id)))
    }

    /// With itself, and with jobs. Empty for a service that shares nothing.
    pub fn party_of(&self, name: &ServiceName) -> BTreeSet<ServiceName> {
        let (mut found, mut open) = (BTreeSet::new(), vec![name]);
        while let Some(next) = open.pop() {
            let runs = self.service(next).into_iter().flat_map(|it| it.runs());
            let lenders = runs.flat_map(|run| run.borrowed.values()).map(|it| &it.from);
            let linked = lenders.chain(self.borrowers_of(next).map(|it| it.name()));
            open.extend(linked.filter(|it| found.insert((*it).clone())));
        }
        found
    }

    /// The node that has all that it borrows, or is to make that. `None` also if it borrows nothing.
    pub fn node_of_borrowed(&self, run: &RunSpec) -> Option<NodeId> {
        let node = |id: VolumeId| match self.volume(&id) {
            Some(volume) => Some(volume.node).filter(|_| !volume.purging),
            None => {
                let lender = self.service(&id.service)?;
                lender
                    .home_of(LENDING_SLOT)
                    .filter(|_| lender.spec.run.volumes.contains_key(&id.name))
            }
        };
        let mut nodes = run.borrowed_volumes().map(node);
        let first = nodes.next()?;
        first.filter(|_| nodes.all(|it| it == first))
    }

    /// A borrower may be the first to write to them.
    pub fn record_borrowed(&mut self, run: &RunSpec, node: NodeId) {
        for id in run.borrowed_volumes() {
            if let Some(lender) =
                self.service(&id.service).filter(|_| self.volume(&id).is_none()).cloned()
            {
                self.record_volumes(&lender, LENDING_SLOT, node);
            }
        }
    }
}
