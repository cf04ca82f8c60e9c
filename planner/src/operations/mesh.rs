//! `mesh enable`: tunnels first, then every replica is replaced by one that listens only in the mesh.

use shared::spec::service::Count;
use std::sync::Arc;

use shared::api::plan::{BlockerCode, Change, ChangeKind, Edit};
use shared::api::status::Failure;
use shared::base::digest::Digest;
use shared::base::units::{Now, Period};
use shared::haproxy::render::RenderFormat;
use shared::spec::port::PortKind;
use shared::wire::mesh::{MAX_MESH_NODES, MeshNetwork};
use shared::wire::node::Feature;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{
    Lifecycle, Mesh, MeshStage, Node, Operation, Service, Settings, Stage, Target,
};

use super::runner::{self, Advance, Turn};
use super::{Kind, firewall};
use crate::proposal::Proposer;
use crate::proposal::changes::update;
use crate::proposal::drafts::{Draft, OwnDraft};
use crate::proposal::slots::assign_slots;
use crate::proposal::versions::lacking;
use crate::step::Step;

/// WireGuard repeats a handshake every 5 s.
const TUNNEL_DEADLINE: Period = Period::seconds(60);

fn hosts(fleet: &Fleet) -> impl Iterator<Item = &Node> {
    fleet.nodes_by_name().map(Arc::as_ref).filter(|it| it.lifecycle != Lifecycle::Expected)
}

pub(super) fn propose(proposer: &mut Proposer, asked: Option<MeshNetwork>) {
    let (fleet, present) = (proposer.fleet, proposer.fleet.settings().mesh);
    let network = present.map(|it| it.network).or(asked).unwrap_or_default();
    if asked.is_some_and(|it| it != network) {
        let message = format!("the mesh has the network {network}, which cannot be changed");
        proposer.block(BlockerCode::NetworkInUse, Target::FleetTable, message);
    }
    if fleet.mesh_stage() == Some(MeshStage::Complete) {
        return;
    }
    proposer.drafts.own = Some(Box::new(MeshDraft { network }));
    check_hosts(proposer, network);
    firewall::check(proposer);
    let revision = proposer.revision();
    let may_run = |it: &&Arc<Service>| {
        !it.slots.is_empty()
            || it.count == Count::Global
            || fleet.operation_on_service(it.name()).is_some()
            || fleet.replicas_of(it.name()).next().is_some()
    };
    for old in fleet.services().filter(may_run) {
        // It could yet be kept, with replicas outside the mesh.
        if old.leaving {
            let message = format!("{} is being removed; wait until it has gone", old.name());
            proposer.block(BlockerCode::OperationInProgress, old.name(), message);
            continue;
        }
        let new = Service { revision, run_revision: revision, ..Service::clone(old) };
        proposer.drafts.services.push(Draft::after(old, ChangeKind::Restart, new));
        let mut ports = old.spec.run.ports.0.iter();
        if ports.any(|it| matches!(it.kind, PortKind::Udp { address: None, .. })) {
            proposer.warnings.push(format!(
                "only the fleet will reach the UDP ports of {}; for others, give an address in `published`",
                old.name()
            ));
        }
    }
    // Without a queue, a persistent service's requests would fail while it restarts.
    if fleet.settings().render_format < RenderFormat::V2 && !proposer.drafts.services.is_empty() {
        let message =
            "the mesh needs the proxies' new configuration; run `tidewall proxy upgrade` first";
        proposer.block(BlockerCode::UpgradeDue, Target::ProxyTable, message.into());
    }
    assign_slots(proposer);
}

fn check_hosts(proposer: &mut Proposer, network: MeshNetwork) {
    let (fleet, observed) = (proposer.fleet, proposer.observed);
    if let Some(why) = lacking(hosts(fleet), Feature::Mesh) {
        proposer.block(BlockerCode::AgentTooOld, Target::FleetTable, format!("the mesh {why}"));
    }
    if fleet.nodes().count() > MAX_MESH_NODES {
        let message = format!("a mesh has up to {MAX_MESH_NODES} nodes");
        proposer.block(BlockerCode::NoRoom, Target::FleetTable, message);
    }
    for node in hosts(fleet) {
        let (name, view) = (&node.name, observed.node(node.id));
        let problem = view.report().and_then(|it| it.host.mesh_problem.as_ref());
        let mut own = node.firewall_sources.iter().copied().chain([node.host_ip()]);
        if let Some(why) = view.trouble(name) {
            proposer.block(
                BlockerCode::NodeLost,
                name,
                format!("the mesh needs every node, and {why}"),
            );
        } else if let Some(why) = problem {
            proposer.block(
                BlockerCode::NodeCannotRun,
                name,
                format!("{name} cannot join a mesh: {why}"),
            );
        } else if let Some(address) = own.find(|it| network.contains(*it)) {
            let message = format!(
                "{name} has the address {address}, which is within {network}; choose another with --network"
            );
            proposer.block(BlockerCode::NetworkInUse, name, message);
        }
    }
}

struct MeshDraft {
    network: MeshNetwork,
}

impl OwnDraft for MeshDraft {
    fn targets(&self) -> Vec<Target> {
        vec![Target::FleetTable]
    }

    fn comes_first(&self) -> bool {
        true
    }

    fn changes(&self, fleet: &Fleet) -> Vec<Change> {
        let settings = fleet.settings();
        let edit = |key: &str, from: &str, to: String| Edit {
            key: key.into(),
            from: Some(from.into()),
            to: Some(to),
        };
        let mut edits = vec![edit(
            "traffic between nodes",
            "in clear",
            format!("through WireGuard, on {}", self.network),
        )];
        edits.extend(firewall::edits(fleet));
        let ports: std::collections::BTreeSet<_> =
            hosts(fleet).map(|it| it.host.address.port()).collect();
        let tunnels = format!(
            "a tunnel between every two nodes, on UDP port {}",
            shared::base::text::joined(&ports, ", ")
        );
        vec![Change {
            input_revision: settings.fleet_revision,
            result: Some(Digest::of_json(&(&settings.fleet, self.network))),
            preludes: Vec::from_iter((!ports.is_empty()).then_some(tunnels)),
            ..update(Target::FleetTable, edits)
        }]
    }

    fn accept(self: Box<Self>, fleet: &mut Fleet, operation: &mut Operation, _: Now) {
        let fleet_revision = fleet.counters().revision;
        fleet.set_settings(Settings { fleet_revision, ..fleet.settings().clone() });
        // The first node of a new fleet may join before this operation has ended.
        if hosts(fleet).next().is_none() {
            firewall::switch_on(fleet, operation);
            return fleet
                .set_mesh(Some(Mesh { network: self.network, stage: MeshStage::Complete }));
        }
        fleet.set_mesh(Some(Mesh { network: self.network, stage: MeshStage::Forming }));
        operation.gates.awaits_tunnels = true;
        for name in operation.services().cloned().collect::<Vec<_>>() {
            operation.gates.services.entry(name).or_default();
        }
    }
}

/// What keeps the mesh from carrying traffic, to follow "waiting for".
fn awaited_tunnel(fleet: &Fleet, observed: &Observed) -> Option<String> {
    let awaited_of = |node: &Node| {
        let (name, view) = (&node.name, observed.node(node.id));
        let host = view.report().map(|it| &it.host);
        let has_key = node.mesh.as_ref().is_some_and(|it| it.key.is_some());
        let report = host.and_then(|it| it.mesh.as_ref()).filter(|it| {
            has_key && view.answers() && it.peer_count == fleet.mesh_peers(node).count()
        });
        let Some(report) = report else {
            let why = view.trouble(name).or_else(|| host?.mesh_problem.clone());
            return Some(format!(
                "{name} to join the mesh{}",
                why.map(|it| format!(" ({it})")).unwrap_or_default()
            ));
        };
        let (other, port) = (fleet.node_name(*report.unreached.first()?), node.host.address.port());
        Some(format!("a tunnel between {name} and {other}, which needs UDP port {port}"))
    };
    // A node that is not in it at all is the cause of what the others lack.
    let is_outside =
        |it: &&Node| observed.node(it.id).report().is_none_or(|it| it.host.mesh.is_none());
    hosts(fleet).filter(is_outside).chain(hosts(fleet)).find_map(awaited_of)
}

fn set_stage(fleet: &mut Fleet, stage: MeshStage) {
    fleet.set_mesh(fleet.settings().mesh.map(|it| Mesh { stage, ..it }));
}

fn is_in_use(fleet: &Fleet) -> bool {
    hosts(fleet).any(|node| {
        let replicas = fleet.replicas_on(node.id).map(|it| it.plane);
        let mut planes = replicas.chain(fleet.local_ports_on(node.id).map(|it| it.plane));
        node.is_behind_nat() || planes.any(|it| !it.is_host())
    })
}

pub(super) struct EnableMesh;

impl Kind for EnableMesh {
    fn advance(&self, turn: Turn) -> Result<Advance, Failure> {
        if !turn.operation.gates.awaits_tunnels {
            return runner::advance_stages(turn);
        }
        let Turn { step, operation, clock, .. } = turn;
        let deadline = clock.began + TUNNEL_DEADLINE;
        match awaited_tunnel(step.fleet, step.observed) {
            Some(what) if step.now.moment >= deadline => Err(Failure::because(format!(
                "gave up after {TUNNEL_DEADLINE} of waiting for {what}"
            ))),
            Some(_) => {
                clock.wake_at = Some(deadline);
                Ok(Advance::Waits)
            }
            None => {
                step.fleet.log(step.now, Some(operation.id), "every tunnel is up".to_owned());
                set_stage(step.fleet, MeshStage::Moving);
                let mut operation = operation.clone();
                operation.gates.awaits_tunnels = false;
                firewall::switch_on(step.fleet, &mut operation);
                step.fleet.set_operation(operation);
                (clock.began, clock.active_at) = (step.now.moment, step.now.moment);
                Ok(Advance::Changed)
            }
        }
    }

    fn give_up(&self, step: &mut Step, operation: &Operation, failure: Failure) {
        if step.fleet.mesh_stage() == Some(MeshStage::Moving) {
            set_stage(step.fleet, MeshStage::Forming);
        }
        runner::roll_back(step, operation, failure);
    }

    fn describe(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Option<String> {
        operation.gates.awaits_tunnels.then(|| awaited_tunnel(fleet, observed))?
    }

    fn awaited_cleanup(
        &self,
        fleet: &Fleet,
        observed: &Observed,
        operation: &Operation,
    ) -> Option<String> {
        firewall::EnableFirewall
            .awaited_cleanup(fleet, observed, operation)
            .filter(|_| !operation.gates.awaits_tunnels)
    }

    fn on_stage(&self, step: &mut Step, operation: &Operation, stage: Stage) {
        let fleet = &mut *step.fleet;
        match (stage, &operation.failure) {
            (Stage::Counting, None) => set_stage(fleet, MeshStage::Complete),
            (Stage::Counting, Some(_)) if !is_in_use(fleet) => fleet.set_mesh(None),
            _ => {}
        }
    }
}
