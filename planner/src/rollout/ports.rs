//! Gives out a node's ports. Its proxy gets one for a service before the first user starts, and
//! keeps it until the last has gone.

use std::collections::BTreeSet;

use rand::Rng;
use rand::rngs::SmallRng;
use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::RunSpec;
use shared::wire::node::NodeRole;
use state::records::LocalPort;

use super::Step;

impl Step<'_> {
    /// Searches from a random place, so that a port is rarely reused while it is in TIME_WAIT.
    pub(super) fn free_port(&self, rng: &mut SmallRng, node: NodeId) -> Option<u16> {
        let ports = self.fleet.node(node)?.host.port_range.ports();
        let from = rng.random_range(ports.clone());
        let given = self.fleet.contents(node).map(|contents| &contents.ports);
        let taken = &self.observed.node(node).taken_ports;
        let mut search = (from..=*ports.end()).chain(*ports.start()..from);
        search.find(|port| {
            !taken.contains_key(port) && !given.is_some_and(|given| given.contains(port))
        })
    }

    /// Returns false if the node is out of ports, or has yet to say where its containers reach it.
    pub(super) fn open_local_ports(
        &mut self,
        rng: &mut SmallRng,
        node: NodeId,
        run: &RunSpec,
    ) -> bool {
        let starts_proxy = !run.uses.is_empty()
            && self.fleet.node(node).is_some_and(|it| !self.fleet.has_proxy(it));
        let is_open = self.open_ports_of(rng, node, run);
        if is_open && starts_proxy {
            self.open_ports_of_jobs(rng, node);
        }
        is_open
    }

    /// An edge that also runs workloads gets the jobs' ports with its first render.
    pub(super) fn prepare_new_edges(&mut self, rng: &mut SmallRng) {
        let is_new = |id: &NodeId| {
            self.fleet.node(*id).is_some_and(|node| node.has_role(NodeRole::Edge))
                && self.observed.node(*id).proxy().is_some_and(|it| it.basis.applied.is_none())
        };
        for node in self.fleet.dirty_nodes().iter().copied().filter(is_new).collect::<Vec<_>>() {
            self.open_ports_of_jobs(rng, node);
        }
    }

    /// While a proxy has yet to start, they cost no reload.
    fn open_ports_of_jobs(&mut self, rng: &mut SmallRng, id: NodeId) {
        let jobs = self
            .fleet
            .jobs()
            .filter(|job| self.fleet.node(id).is_some_and(|node| job.may_run_on(node)));
        for run in jobs.map(|job| job.spec.run.clone()).collect::<Vec<_>>() {
            self.open_ports_of(rng, id, &run);
        }
    }

    fn open_ports_of(&mut self, rng: &mut SmallRng, node: NodeId, run: &RunSpec) -> bool {
        let gateway = match self.observed.node(node).report() {
            _ if run.container.is_none() || run.uses.is_empty() => None,
            Some(report) => report.host.container_gateway,
            None => return false,
        };
        for service in &run.uses {
            let known = self.fleet.local_port(node, service);
            if self.fleet.service(service).is_none()
                || known.is_some_and(|known| known.gateway.is_some() || gateway.is_none())
            {
                continue;
            }
            let port = known.map(|known| known.port).or_else(|| self.free_port(rng, node));
            let Some(port) = port else { return false };
            let service = service.clone();
            self.fleet.set_local_port(LocalPort { node, service, port, gateway });
        }
        true
    }

    pub(super) fn close_unused_ports(&mut self) {
        for node in self.fleet.take_dirty_callers() {
            let (fleet, observed) = (&*self.fleet, self.observed);
            let services_on =
                fleet.services_on(node).into_iter().filter_map(|name| fleet.service(name));
            let services_on = services_on.filter(|service| {
                !service.spec.run.uses.is_empty()
                    && service.slots.iter().any(|slot| slot.node == node)
                    && (observed.node(node).lost || !observed.is_dormant(fleet, service, node))
            });
            let runs = services_on.map(|service| &*service.spec.run);
            let runs = runs.chain(fleet.runs_on(node).map(|(_, run)| run));
            let used: BTreeSet<_> = runs.flat_map(|run| &run.uses).collect();
            let unused = fleet.local_ports_on(node).filter(|port| {
                fleet.node(node).is_none()
                    || fleet.service(&port.service).is_none()
                    || !(used.contains(&port.service) || fleet.is_kept_for_jobs(port))
            });
            for service in unused.map(|port| port.service.clone()).collect::<Vec<_>>() {
                self.fleet.forget_local_port(node, service);
            }
        }
    }

    /// Where something that may call it still runs. Services that use each other leave together.
    pub(super) fn node_of_live_user(&self, name: &ServiceName) -> Option<NodeId> {
        let needs = self.fleet.needs_of(name);
        self.observed.callers_of(self.fleet, name).find(|node| {
            let mut runs = self.fleet.runs_on(*node);
            runs.any(|(user, run)| run.uses.contains(name) && !needs.contains(user))
        })
    }
}
