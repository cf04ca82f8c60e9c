//! Gives out a node's ports. Its proxy gets one for a service before the first user starts, and
//! keeps it until the last has gone.

use std::collections::BTreeMap;
use std::collections::BTreeSet;

use rand::Rng;
use rand::rngs::SmallRng;
use shared::base::ids::PortName;
use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::Role;
use shared::spec::service::RunSpec;
use shared::wire::node::NodeRole;
use state::fleet::nat::NatSites;
use state::records::LocalPort;
use state::records::Service;

use crate::step::Step;

/// Searches from a random place, so that a port is rarely reused while it is in TIME_WAIT.
fn free_port(step: &Step, rng: &mut SmallRng, node: NodeId, chosen: &[u16]) -> Option<u16> {
    let ports = step.fleet.node(node)?.host.port_range.ports();
    let from = rng.random_range(ports.clone());
    let given = step.fleet.contents(node).map(|contents| &contents.ports);
    let taken = &step.observed.node(node).taken_ports;
    let mut search = (from..=*ports.end()).chain(*ports.start()..from);
    search.find(|port| {
        !taken.contains_key(port)
            && !chosen.contains(port)
            && !given.is_some_and(|it| it.contains(port))
    })
}

type FurtherPorts = BTreeMap<PortName, u16>;

/// Those in `known`, and a port beside `main` for each other name.
fn further_ports<'a>(
    step: &Step,
    rng: &mut SmallRng,
    (node, main): (NodeId, u16),
    names: impl Iterator<Item = &'a PortName>,
    known: &FurtherPorts,
) -> Option<FurtherPorts> {
    let mut chosen = vec![main];
    let choose = |name: &PortName| {
        let port = known.get(name).copied().or_else(|| free_port(step, rng, node, &chosen))?;
        chosen.push(port);
        Some((name.clone(), port))
    };
    let named: FurtherPorts = names.map(choose).collect::<Option<_>>()?;
    Some(known.clone().into_iter().chain(named).collect())
}

/// A new replica's main port and its further ones. `None` if the node is out of ports.
pub(crate) fn of_replica(
    step: &Step,
    rng: &mut SmallRng,
    node: NodeId,
    run: &RunSpec,
) -> Option<(Option<u16>, FurtherPorts)> {
    let further = run.ports.further();
    if run.role == Role::Worker {
        return Some((None, FurtherPorts::new()));
    } else if run.has_host_ports() {
        return Some((run.port_number(), further.map(|it| (it.name.clone(), it.number)).collect()));
    }
    let main = free_port(step, rng, node, &[])?;
    let names = further.map(|it| &it.name);
    Some((Some(main), further_ports(step, rng, (node, main), names, &FurtherPorts::new())?))
}

/// Its callers' proxies get a port for each that the service gains. One that it has lost is closed,
/// and kept from other use, since a running caller may still have it in a variable.
pub(crate) fn follow_further_ports(step: &mut Step, rng: &mut SmallRng, service: &Service) {
    let (name, wanted) = (service.name(), service.further_ports());
    let known = step.fleet.callers_of(name).filter_map(|node| step.fleet.local_port(node, name));
    let outdated =
        known.filter(|it| wanted.keys().any(|name| !it.further_ports.contains_key(*name)));
    for old in outdated.cloned().collect::<Vec<_>>() {
        let (at, names) = ((old.node, old.port), wanted.keys().copied());
        if let Some(further_ports) = further_ports(step, rng, at, names, &old.further_ports) {
            step.fleet.set_local_port(LocalPort { further_ports, ..old });
        }
    }
}

/// Returns false if the node is out of ports, or has yet to say where its containers reach it.
pub(crate) fn open_local_ports(
    step: &mut Step,
    rng: &mut SmallRng,
    node: NodeId,
    run: &RunSpec,
) -> bool {
    let starts_proxy =
        !run.uses.is_empty() && step.fleet.node(node).is_some_and(|it| !step.fleet.has_proxy(it));
    let is_open = open_ports_of(step, rng, node, run);
    if is_open && starts_proxy {
        open_ports_of_jobs(step, rng, node);
    }
    is_open
}

/// An edge that also runs workloads gets the jobs' ports with its first render.
pub(crate) fn prepare_new_edges(step: &mut Step, rng: &mut SmallRng) {
    let is_new = |id: &NodeId| {
        step.fleet.node(*id).is_some_and(|node| node.has_role(NodeRole::Edge))
            && step.observed.node(*id).proxy().is_some_and(|it| it.basis.applied.is_none())
    };
    for node in step.fleet.dirty_nodes().iter().copied().filter(is_new).collect::<Vec<_>>() {
        open_ports_of_jobs(step, rng, node);
    }
}

/// While a proxy has yet to start, they cost no reload.
fn open_ports_of_jobs(step: &mut Step, rng: &mut SmallRng, id: NodeId) {
    let sites = std::cell::LazyCell::new(|| NatSites::of(step.fleet, |_| false));
    let jobs = step.fleet.jobs().filter(|job| {
        step.fleet.node(id).is_some_and(|node| job.may_run_on(node))
            && sites.out_of_reach(&job.spec, id).is_none()
    });
    for run in jobs.map(|job| job.spec.run.clone()).collect::<Vec<_>>() {
        open_ports_of(step, rng, id, &run);
    }
}

fn open_ports_of(step: &mut Step, rng: &mut SmallRng, node: NodeId, run: &RunSpec) -> bool {
    let gateway = match step.observed.node(node).report() {
        _ if !run.is_on_bridge() || run.uses.is_empty() => None,
        Some(report) => report.host.container_gateway,
        None => return false,
    };
    for service in &run.uses {
        let known = step.fleet.local_port(node, service);
        let is_open = known.is_some_and(|known| known.gateway.is_some() || gateway.is_none());
        let Some(used) = step.fleet.service(service).filter(|_| !is_open) else { continue };
        let port = known.map(|known| known.port).or_else(|| free_port(step, rng, node, &[]));
        let Some(port) = port else { return false };
        let (names, kept) =
            (used.further_ports().into_keys(), known.map(|it| it.further_ports.clone()));
        let further_ports =
            further_ports(step, rng, (node, port), names, &kept.unwrap_or_default());
        let Some(further_ports) = further_ports else { return false };
        let (service, plane) = (service.clone(), known.map_or(step.fleet.plane(), |it| it.plane));
        step.fleet.set_local_port(LocalPort { node, service, port, gateway, further_ports, plane });
    }
    true
}

pub(crate) fn close_unused_ports(step: &mut Step) {
    for node in step.fleet.take_dirty_callers() {
        let (fleet, observed) = (&*step.fleet, step.observed);
        let services = fleet.services_on(node).into_iter().filter_map(|name| fleet.service(name));
        let services = services.filter(|service| {
            !service.spec.run.uses.is_empty()
                && service.slots.iter().any(|slot| slot.node == node)
                && (observed.node(node).lost || !observed.is_dormant(fleet, service, node))
        });
        let runs = services.map(|service| &*service.spec.run);
        let runs = runs.chain(fleet.runs_on(node).map(|(_, run)| run));
        let used: BTreeSet<_> = runs.flat_map(|run| &run.uses).collect();
        let unused = fleet.local_ports_on(node).filter(|port| {
            fleet.node(node).is_none()
                || fleet.service(&port.service).is_none()
                || !(used.contains(&port.service) || fleet.is_kept_for_jobs(port))
        });
        for service in unused.map(|port| port.service.clone()).collect::<Vec<_>>() {
            step.fleet.forget_local_port(node, service);
        }
    }
}

/// Where something that may call it still runs. Services that use each other leave together.
pub(crate) fn node_of_live_user(step: &Step, name: &ServiceName) -> Option<NodeId> {
    let needs = step.fleet.needs_of(name);
    step.observed.callers_of(step.fleet, name).find(|node| {
        let mut runs = step.fleet.runs_on(*node);
        runs.any(|(user, run)| run.uses.contains(name) && !needs.contains(user))
    })
}
