//! The records that each node keeps a copy of.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::edge::{Certificate, Keyring, ProxySpec};
use shared::ids::{NodeId, Revision};
use shared::proxy::render::RenderFormat;
use shared::recovery::Deposit;
use shared::wire::node::NodeRole;

use crate::fleet::{
    AcmeHost, Counters, Fleet, LocalPort, Node, Record, Replica, Secret, Service, Volume,
};

const FORMAT: u32 = 1;
/// With more, edges keep none, so that the work for one change does not follow their number.
const MAX_IDLE_SERVICES: usize = 200;
/// A wanted set must always fit in a request, with or without its deposit.
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeRecords {
    format: u32,
    pub counters: Counters,
    pub node: Arc<Node>,
    /// As they were when the wanted set was made; a later change of phase sends none.
    pub replicas: Vec<Replica>,
    /// Those of its replicas. Without their slots, which the replicas of all nodes give.
    pub services: Vec<Service>,
    pub volumes: Vec<Volume>,
    #[serde(default)]
    pub local_ports: Vec<LocalPort>,
    /// Sealed, and only the versions that its replicas have.
    #[serde(default)]
    pub secrets: Vec<Secret>,
    pub edge: Option<EdgeRecords>,
    /// Whom its firewall admits beside the nodes, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_from: Option<Vec<shared::edge::Network>>,
}

/// Only an edge gets these, which has the keys anyway.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EdgeRecords {
    pub proxy: Arc<ProxySpec>,
    pub proxy_revision: Revision,
    #[serde(default = "RenderFormat::unnamed")]
    pub render_format: RenderFormat,
    pub outgoing_certificates: Vec<Certificate>,
    pub keyring: Keyring,
    /// Those that are served, without their orders.
    pub automatic_certificates: Vec<AcmeHost>,
    /// Every service that has no slot, and so no other node to keep it.
    pub idle_services: Option<Vec<Arc<Service>>>,
}

impl NodeRecords {
    pub fn read(deposit: &Deposit) -> Result<Self, String> {
        let records: Self = serde_json::from_str(&deposit.text).map_err(|why| why.to_string())?;
        match records.format {
            FORMAT => Ok(records),
            other => Err(format!("they have format {other}, from a newer Tidewall")),
        }
    }
}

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

/// The nodes whose deposit a write outdates, beyond those whose replicas it changes.
pub fn depositaries(fleet: &Fleet, old: Option<&Record>, new: Option<&Record>) -> Vec<NodeId> {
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
pub fn deposit_for(fleet: &Fleet, id: NodeId) -> Option<Deposit> {
    let node = fleet.node(id)?.clone();
    let wanted = fleet.replicas_on(id).filter(|replica| replica.phase.is_wanted_on_node());
    let replicas: Vec<_> = wanted.cloned().collect();
    let names: BTreeSet<_> = replicas.iter().map(|replica| &replica.service).collect();
    let services = names.into_iter().filter_map(|name| fleet.service(name)).map(|service| {
        Service { slots: Vec::new(), arrivals: Default::default(), ..Service::clone(service) }
    });
    let records = NodeRecords {
        format: FORMAT,
        allow_from: (fleet.settings().has_firewall && !node.firewall_sources.is_empty())
            .then(|| fleet.settings().fleet.allow_from.clone()),
        counters: fleet.counters(),
        services: services.collect(),
        replicas,
        volumes: fleet.volumes_on(id).cloned().collect(),
        local_ports: fleet.local_ports_on(id).cloned().collect(),
        secrets: secrets_on(fleet, id),
        edge: node.has_role(NodeRole::Edge).then(|| edge_records(fleet)),
        node,
    };
    let text = serde_json::to_string(&records).ok().filter(|text| text.len() <= MAX_BYTES)?;
    Some(Deposit { text, seal: None })
}
