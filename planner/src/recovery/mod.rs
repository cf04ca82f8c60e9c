//! Bringing a store that is empty, damaged or old together with a fleet that has run on.
//!
//! Every wanted set carries the [`NodeRecords`] behind it. Those of the nodes that are ahead of
//! the store say what has happened since.

mod deposit;
mod differences;
mod merge;
mod migrations;
mod services;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use deposit::depositaries;
pub use deposit::{NodeRecords, deposit_for};
pub use differences::compare;
pub use merge::resolve;
use serde::{Deserialize, Serialize};
use shared::ids::{EventId, NodeId, Revision};
use shared::proxy::render::Render;
use shared::recovery::HoldCause;
use shared::status::Failure;
use shared::wire::node::{HostFacts, NodeReport};

use crate::fleet::Counters;

/// How far a store had come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub revision: Revision,
    pub event: EventId,
}

impl Mark {
    pub fn of(counters: Counters) -> Self {
        Self { revision: counters.revision, event: counters.event }
    }

    fn is_past(self, other: Self) -> bool {
        self.revision > other.revision || self.event > other.event
    }
}

/// While there is one, the coordinator sends no order to any node or provider.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub cause: HoldCause,
    /// The store is trusted up to here.
    pub known: Mark,
}

/// What one node has answered.
#[derive(Debug, Clone)]
pub struct Testimony {
    pub host: HostFacts,
    pub report: Arc<NodeReport>,
    pub records: Option<NodeRecords>,
    /// What its proxy serves.
    pub render: Option<Arc<Render>>,
}

/// For each node that was asked: its answer, or why there is none.
pub type Inquiry = BTreeMap<NodeId, Result<Testimony, String>>;

fn outcome_lost() -> Failure {
    Failure { rolled_back: false, ..Failure::because("its outcome was lost with the store") }
}

fn answers(inquiry: &Inquiry) -> impl Iterator<Item = (NodeId, &Testimony)> {
    inquiry.iter().filter_map(|(id, answer)| Some((*id, answer.as_ref().ok()?)))
}

/// The records of the nodes that know more than the store, oldest first.
fn later_records(inquiry: &Inquiry, known: Mark) -> Vec<&NodeRecords> {
    let all = answers(inquiry).filter_map(|(_, testimony)| testimony.records.as_ref());
    let mut later: Vec<_> = all.filter(|it| Mark::of(it.counters).is_past(known)).collect();
    later.sort_by_key(|it| (it.counters.event, it.counters.revision));
    later
}

/// The artifacts that the nodes' services use, each with the nodes that have it.
pub fn artifacts(inquiry: &Inquiry) -> BTreeMap<shared::digest::Digest, Vec<NodeId>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for (id, testimony) in answers(inquiry) {
        let services = testimony.records.iter().flat_map(|records| &records.services);
        let runs = services.flat_map(|service| service.runs());
        let used = runs.filter_map(|run| Some(run.artifact?.digest));
        for digest in used.filter(|digest| testimony.report.workloads.blobs.contains(digest)) {
            holders.entry(digest).or_default().push(id);
        }
    }
    holders
}
