//! What a node asks about itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use shared::api::absence::OwnStatus;
use shared::api::status::{ReplicaState, Status};
use shared::base::ids::NodeId;
use shared::base::units::Now;
use shared::wire::node::Feature;
use shared::wire::{Problem, ProblemCode};
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::Node;

const MOST_UPSTREAMS: usize = 64;
const MOST_PEERS_ASKED: usize = 8;

pub fn own_status(id: NodeId, status: Status, now: Now) -> Result<OwnStatus, Problem> {
    let behind_nat =
        status.nodes.iter().filter(|it| it.mesh.as_ref().is_some_and(|it| it.endpoint.is_none()));
    let behind_nat: Vec<_> = behind_nat.map(|it| it.name.clone()).collect();
    let is_behind_nat = |name: &_| behind_nat.contains(name);
    let node = status.nodes.into_iter().find(|node| node.id == id);
    let node = node.ok_or_else(|| Problem::new(ProblemCode::NotFound, "no such node"))?;
    let proxy = status.proxies.into_iter().find(|proxy| proxy.name == node.name);
    let upstreams: BTreeMap<_, _> = (status.services.iter())
        .filter(|service| proxy.is_some() && !service.routes.is_empty())
        .flat_map(|service| &service.replicas)
        .filter(|replica| replica.state == ReplicaState::Serving)
        .filter(|replica| {
            !is_behind_nat(&node.name) || replica.node == node.name || !is_behind_nat(&replica.node)
        })
        .filter_map(|replica| Some((&replica.node, replica.address?)))
        .collect();
    Ok(OwnStatus {
        fleet_name: status.fleet_name,
        name: node.name,
        state: node.state,
        roles: node.roles,
        problem: node.problem,
        proxy_problem: proxy.and_then(|proxy| proxy.problem),
        upstreams: upstreams.into_values().take(MOST_UPSTREAMS).collect(),
        mesh: node.mesh,
        time: now.wall,
    })
}

/// A few other nodes that answer, those with a proxy first.
pub fn peers_to_ask(
    id: NodeId,
    address: SocketAddr,
    fleet: &Fleet,
    observed: &Observed,
) -> Result<Vec<Arc<Node>>, Problem> {
    let node = fleet.member(id)?;
    let is_own = [Some(node.host_ip()), node.mesh_ip()].contains(&Some(address.ip()));
    if !is_own || !node.host.port_range.ports().contains(&address.port()) {
        return Err(Problem::new(
            ProblemCode::BadRequest,
            format_args!("{address} is no replica port of this node"),
        ));
    }
    let can_ask = |it: &&Arc<Node>| {
        it.id != id
            && it.can_reach(node)
            && observed.node(it.id).answers()
            && it.features.contains(&Feature::Firewall)
    };
    let mut peers: Vec<_> = fleet.members().filter(can_ask).cloned().collect();
    peers.sort_by_key(|it| (!fleet.has_proxy(it), it.name.clone()));
    peers.truncate(MOST_PEERS_ASKED);
    Ok(peers)
}
