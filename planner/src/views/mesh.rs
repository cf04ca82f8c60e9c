//! The mesh, for people.

use std::collections::BTreeSet;

use shared::api::status::NodeMeshStatus;
use shared::base::ids::NodeId;
use shared::base::text::joined;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{MeshStage, Node, Target};

const SHOWN: usize = 5;

pub(super) fn status(fleet: &Fleet, observed: &Observed, node: &Node) -> Option<NodeMeshStatus> {
    let (address, view) = (node.mesh.as_ref()?.address, observed.node(node.id));
    let report = view.report().filter(|_| view.answers()).and_then(|it| it.host.mesh.as_ref());
    let unreached =
        report.into_iter().flat_map(|it| &it.unreached).filter_map(|id| fleet.node(*id));
    let mut unreached: Vec<_> = unreached.map(|it| it.name.clone()).collect();
    unreached.sort();
    Some(NodeMeshStatus {
        address,
        endpoint: node.mesh_endpoint(),
        wireguard: report.map(|it| it.wireguard),
        peer_count: report.map_or(0, |it| it.peer_count),
        unreached,
    })
}

/// Why the node is of no use, where that is the mesh's doing.
pub(super) fn problem(fleet: &Fleet, observed: &Observed, node: &Node) -> Option<String> {
    node.mesh.as_ref()?;
    let view = observed.node(node.id);
    let Some(silence) = &view.silence else {
        return Some(format!(
            "it is not in the mesh: {}",
            view.report()?.host.mesh_problem.as_ref()?
        ));
    };
    let is_in_mesh = |address| fleet.nodes().any(|it| it.host_ip() == address);
    node.is_behind_nat().then(|| match observed.coordinator.is_none_or(is_in_mesh) {
        true => format!(
            "{silence}; it is behind NAT, and must reach UDP port {} of the coordinator's host",
            node.host.address.port()
        ),
        false => {
            "it is behind NAT, which only a coordinator whose host is a node can reach through"
                .into()
        }
    })
}

pub(super) fn warnings(fleet: &Fleet, observed: &Observed) -> Vec<String> {
    let Some(stage) = fleet.mesh_stage() else { return Vec::new() };
    if stage != MeshStage::Complete {
        let is_left = fleet.operation_on(&Target::FleetTable).is_none();
        let warning = "the move to the mesh is unfinished, so some traffic is in clear; run `tidewall mesh enable` again";
        return Vec::from_iter(is_left.then(|| warning.into()));
    }
    let report = |id: NodeId| {
        let view = observed.node(id);
        view.report().filter(|_| view.answers())?.host.mesh.as_ref()
    };
    let warning = |node: &std::sync::Arc<Node>| {
        // A node that is down has its own warning.
        let others = report(node.id)?.unreached.iter().filter(|it| report(**it).is_some());
        let others: BTreeSet<_> = others.map(|it| fleet.node_name(*it)).collect();
        let others = joined(others.iter().take(SHOWN), ", ");
        let (name, port) = (&node.name, node.host.address.port());
        (!others.is_empty()).then(|| {
            format!("{name} has no tunnel to {others}; UDP port {port} must be open between them")
        })
    };
    fleet.nodes_by_name().filter_map(warning).take(SHOWN).collect()
}
