//! Bringing a store that is empty, damaged or old together with a fleet that has run on.
//!
//! Every wanted set carries the [`NodeRecords`] behind it. Those of the nodes that are ahead of
//! the store say what has happened since.

mod differences;
mod merge;
mod migrations;
mod services;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use differences::compare;
pub use merge::resolve;
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::haproxy::render::Render;
use shared::wire::node::{HostFacts, NodeReport};
use state::records::{Mark, NodeRecords};

/// What one node has answered.
#[derive(Debug, Clone)]
pub struct NodeAnswer {
    pub host: HostFacts,
    pub report: Arc<NodeReport>,
    pub records: Option<NodeRecords>,
    /// What its proxy serves.
    pub render: Option<Arc<Render>>,
}

/// For each node that was asked: its answer, or why there is none.
pub type NodeAnswers = BTreeMap<NodeId, Result<NodeAnswer, String>>;

fn outcome_lost() -> Failure {
    Failure { rolled_back: false, ..Failure::because("its outcome was lost with the store") }
}

fn answers(node_answers: &NodeAnswers) -> impl Iterator<Item = (NodeId, &NodeAnswer)> {
    node_answers.iter().filter_map(|(id, answer)| Some((*id, answer.as_ref().ok()?)))
}

/// The records of the nodes that know more than the store, oldest first.
fn later_records(node_answers: &NodeAnswers, known: Mark) -> Vec<&NodeRecords> {
    let all = answers(node_answers).filter_map(|(_, answer)| answer.records.as_ref());
    let mut later: Vec<_> = all.filter(|it| Mark::of(it.counters).is_past(known)).collect();
    later.sort_by_key(|it| (it.counters.event, it.counters.revision));
    later
}

/// The artifacts that the nodes' services use, each with the nodes that have it.
pub fn artifacts(node_answers: &NodeAnswers) -> BTreeMap<Digest, Vec<NodeId>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for (id, answer) in answers(node_answers) {
        let services = answer.records.iter().flat_map(|records| &records.services);
        let runs = services.flat_map(|service| service.runs());
        let used = runs.flat_map(|run| run.artifacts()).map(|it| it.digest);
        for digest in used.filter(|digest| answer.report.workloads.blobs.contains(digest)) {
            holders.entry(digest).or_default().push(id);
        }
    }
    holders
}
