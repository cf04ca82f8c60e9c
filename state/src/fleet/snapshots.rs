//! The records that each node keeps a copy of.

use std::collections::BTreeSet;

use shared::base::ids::NodeId;
use shared::wire::node::NodeRole;
use shared::wire::snapshot::RecoverySnapshot;

use super::Fleet;
use crate::records::{
    AcmeHost, EdgeRecords, NodeRecords, Record, SNAPSHOT_FORMAT, Secret, Service,
};

/// With more, edges keep none, so that the work for one change does not follow their number.
const MAX_IDLE_SERVICES: usize = 200;
/// A wanted set must always fit in a request, with or without its recovery snapshot.
const MAX_BYTES: usize = 16 << 20;

fn edge_records(fleet: &Fleet) -> EdgeRecords {
    let settings = fleet.settings();
    let idle = fleet.services().filter(|service| service.slots.is_empty());
    let idle: Vec<_> = idle.take(MAX_IDLE_SERVICES + 1).cloned().collect();
    let served = fleet.acme_hosts().values().filter(|it| it.in_use && it.issued.is_some());
    EdgeRecords {
        proxy: settings.proxy.clone(),
        proxy_revision: settings.proxy_revision,
        render_format: settings.render_format,
        outgoing_certificates: settings.outgoing_certificates.clone(),
        keyring: settings.keyring.clone(),
        automatic_certificates: served
            .map(|it| AcmeHost { order: None, ..AcmeHost::clone(it) })
            .collect(),
        idle_services: Some(idle).filter(|idle| idle.len() <= MAX_IDLE_SERVICES),
    }
}

/// The nodes whose recovery snapshot a write outdates, beyond those whose replicas it changes.
pub fn outdated_snapshots(
    fleet: &Fleet,
    old: Option<&Record>,
    new: Option<&Record>,
) -> Vec<NodeId> {
    let is_idle =
        |it: Option<&Record>| matches!(it, Some(Record::Service(it)) if it.slots.is_empty());
    let few_are_idle =
        || fleet.services().filter(|it| it.slots.is_empty()).nth(MAX_IDLE_SERVICES).is_none();
    let mut concerns_edges = (is_idle(old) || is_idle(new)) && few_are_idle();
    let mut nodes = Vec::new();
    match (old, new) {
        (Some(Record::Settings(old)), Some(Record::Settings(new))) => {
            concerns_edges = old.proxy_revision != new.proxy_revision;
        }
        (Some(Record::AcmeHost(old)), Some(Record::AcmeHost(new))) => {
            concerns_edges = old.issued != new.issued
        }
        (Some(Record::Service(old)), Some(Record::Service(new)))
            if (&old.spec, &old.project, old.leaving) != (&new.spec, &new.project, new.leaving) =>
        {
            nodes.extend(fleet.replicas_of(new.name()).map(|replica| replica.node));
        }
        _ => {}
    }
    if concerns_edges {
        nodes.extend(fleet.edges().map(|edge| edge.id));
    }
    nodes
}

fn secrets_on(fleet: &Fleet, node: NodeId) -> Vec<Secret> {
    let used: BTreeSet<_> = fleet.runs_on(node).flat_map(|(_, run)| &run.secret_versions).collect();
    let part = |(name, version): (_, &_)| {
        let secret = fleet.secret(name)?;
        let sealed = [(*version, secret.sealed.get(version)?.clone())].into();
        Some(Secret { sealed, ..Secret::clone(secret) })
    };
    used.into_iter().filter_map(part).collect()
}

/// It is sealed on its way out, since the planner lacks the key for that.
pub fn snapshot_for(fleet: &Fleet, id: NodeId) -> Option<RecoverySnapshot> {
    let node = fleet.node(id)?.clone();
    let wanted = fleet.replicas_on(id).filter(|replica| replica.phase.is_wanted_on_node());
    let replicas: Vec<_> = wanted.cloned().collect();
    let names: BTreeSet<_> = replicas.iter().map(|replica| &replica.service).collect();
    let services = names.into_iter().filter_map(|name| fleet.service(name)).map(|service| {
        Service { slots: Vec::new(), arrivals: Default::default(), ..Service::clone(service) }
    });
    let records = NodeRecords {
        format: SNAPSHOT_FORMAT,
        allow_from: (fleet.settings().has_firewall && !node.firewall_sources.is_empty())
            .then(|| fleet.settings().fleet.allow_from.clone()),
        mesh: fleet.settings().mesh,
        isolates_replicas: fleet.settings().isolates_replicas,
        counters: fleet.counters(),
        services: services.collect(),
        replicas,
        volumes: fleet.volumes_on(id).cloned().collect(),
        standbys: fleet.standbys().filter(|it| it.node == id).cloned().collect(),
        local_ports: fleet.local_ports_on(id).cloned().collect(),
        secrets: secrets_on(fleet, id),
        edge: node.has_role(NodeRole::Edge).then(|| edge_records(fleet)),
        node,
    };
    let text = serde_json::to_string(&records).ok().filter(|text| text.len() <= MAX_BYTES)?;
    Some(RecoverySnapshot { text, seal: None })
}
