//! A node's complete wanted set, with every variable filled in.

use shared::ids::{NodeId, ReplicaId, Slot};
use shared::service::{Probe, Role};
use shared::template::{Template, Variable};
use shared::units::Period;
use shared::wire::Fence;
use shared::wire::replica::{Check, Method, Restart, RunAs, Scheme, WantedReplica, WantedSet};

use crate::fleet::{Fleet, Node, RemovalPhase, Replica, Service};

pub fn wanted_set(fleet: &Fleet, node: NodeId, fence: Fence) -> WantedSet {
    let purge =
        fleet.volumes_on(node).filter(|volume| volume.purging).map(|volume| volume.id.clone());
    let reboot = match fleet.tenure(node).and_then(|tenure| tenure.phase()) {
        Some(RemovalPhase::Rebooting(id)) => Some(id),
        _ => None,
    };
    WantedSet {
        fence,
        replicas: wanted_replicas(fleet, node),
        purge: purge.collect(),
        reboot,
        revocations: fleet.revocations(),
        deposit: crate::recovery::deposit_for(fleet, node),
    }
}

pub fn wanted_replicas(fleet: &Fleet, node: NodeId) -> Vec<WantedReplica> {
    let wanted = fleet.replicas_on(node).filter(|replica| replica.phase.is_wanted_on_node());
    let resolve = |r: &Replica| Some(resolve(fleet.node(node)?, fleet.service(&r.service)?, r));
    let hook = fleet.node(node).and_then(|node| super::edge_service::hook_task(fleet, node));
    wanted.filter_map(resolve).chain(hook).chain(maintenance(fleet, node)).collect()
}

fn maintenance(fleet: &Fleet, node: NodeId) -> Option<WantedReplica> {
    let (node, RemovalPhase::Maintaining(id)) = (fleet.node(node)?, fleet.tenure(node)?.phase()?)
    else {
        return None;
    };
    task(id, "maintenance", node, &fleet.group_spec(&node.grant.group).reboot.command)
}

/// An operator's command, which the node runs at most once.
pub(super) fn task(
    id: ReplicaId,
    name: &str,
    node: &Node,
    command: &[String],
) -> Option<WantedReplica> {
    let env =
        [("HOST", node.host.address.ip().to_string()), ("TIDEWALL_NODE", node.name.to_string())];
    let (once, never) = (Period::seconds(1), Period::ZERO);
    Some(WantedReplica {
        id,
        service: name.parse().ok()?,
        slot: Slot(1),
        listen: None,
        command: command.to_vec(),
        env: env.map(|(name, value)| (name.to_owned(), value)).into(),
        artifact: None,
        check: Check {
            method: Method::Running,
            interval: once,
            timeout: once,
            min_uptime: never,
            ready_within: once,
        },
        stop_grace: Period::seconds(10),
        restart: Restart::Never,
        run_as: RunAs::Agent,
        limits: Default::default(),
        volumes: Default::default(),
    })
}

fn resolve(node: &Node, service: &Service, replica: &Replica) -> WantedReplica {
    let run = service.run_of(replica.revision);
    let value = |variable| match variable {
        Variable::Host => node.host.address.ip().to_string(),
        Variable::Port => replica.port.map(|port| port.to_string()).unwrap_or_default(),
        Variable::TidewallService => replica.service.to_string(),
        Variable::TidewallSlot => replica.slot.to_string(),
        Variable::TidewallNode => node.name.to_string(),
    };
    let fill = |words: &[Template]| words.iter().map(|word| word.fill(value)).collect();
    let given =
        Variable::ALL.into_iter().filter(|v| *v != Variable::Port || replica.port.is_some());
    let env = run.env.iter().map(|(name, text)| (name.to_string(), text.fill(value)));
    let method = match (&run.health.probe, run.role) {
        (Probe::Implicit, Role::Server) => Method::Connect,
        (Probe::Implicit, Role::Worker) => Method::Running,
        (Probe::Command { command }, _) => Method::Command { command: fill(command) },
        (Probe::Http { path, status, .. }, _) => Method::Http {
            path: path.clone(),
            origin: replica.origin.clone(),
            status: *status,
            over: if run.tls.is_some() { Scheme::Https } else { Scheme::Http },
        },
    };
    WantedReplica {
        id: replica.id,
        service: replica.service.clone(),
        slot: replica.slot,
        listen: replica.listen(node),
        command: fill(&run.command),
        env: env.chain(given.map(|v| (v.name().to_owned(), value(v)))).collect(),
        artifact: run.artifact.map(|artifact| artifact.digest),
        check: Check {
            method,
            interval: run.health.interval,
            timeout: run.health.timeout,
            min_uptime: run.health.min_uptime,
            // Later than the operation's own deadline, which gives the better account.
            ready_within: (2 * service.spec.update.deadline.duration()).into(),
        },
        stop_grace: run.stop_grace,
        restart: Restart::Always,
        run_as: RunAs::Service,
        limits: run.limits,
        volumes: run.volumes.clone(),
    }
}
