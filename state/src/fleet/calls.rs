//! Who calls whom: `uses`, and the ports of the local proxies.

use std::collections::BTreeSet;

use shared::base::ids::{NodeId, ServiceName};
use shared::spec::service::RunSpec;
use shared::wire::node::NodeRole;

use super::Fleet;
use crate::records::{Admission, LocalPort, Node, Phase, Record, Service};

impl Fleet {
    pub fn local_port(&self, node: NodeId, service: &ServiceName) -> Option<&LocalPort> {
        self.local_ports.get(&(node, service.clone()))
    }

    pub fn local_ports_on(&self, node: NodeId) -> impl Iterator<Item = &LocalPort> {
        let called = self.index.called_on.get(&node).into_iter().flatten();
        called.filter_map(move |service| self.local_port(node, service))
    }

    /// The node may only be cut off, and its proxy hears of no withdrawal.
    pub fn note_lost_caller(&mut self, node: NodeId) {
        let known = self.local_ports_on(node).flat_map(|port| self.replicas_of(&port.service));
        let known =
            known.filter(|it| it.exposed && it.node != node && !it.lost_callers.contains(&node));
        for mut replica in known.cloned().collect::<Vec<_>>() {
            replica.lost_callers.insert(node);
            self.put(Record::Replica(replica));
        }
    }

    /// Ports have been kept for it, also of services that it no longer calls.
    pub fn note_returned_caller(&mut self, node: NodeId) {
        let all = self.nodes().flat_map(|it| self.replicas_on(it.id));
        let kept = all.filter(|it| it.lost_callers.contains(&node)).map(|it| it.service.clone());
        self.mark_services(kept.collect::<Vec<_>>());
    }

    /// The nodes whose proxy has a port for it.
    pub fn callers_of(&self, service: &ServiceName) -> impl Iterator<Item = NodeId> {
        self.index.callers_of.get(service).into_iter().flatten().copied()
    }

    pub fn is_called(&self, service: &ServiceName) -> bool {
        self.index.callers_of.contains_key(service)
    }

    /// Whether any proxy, edge or local, sends it traffic.
    pub fn is_proxied(&self, service: &Service) -> bool {
        service.has_backend() || self.is_called(service.name())
    }

    /// One whose last caller has gone still reports on its proxy, but has no render to load.
    pub fn has_proxy(&self, node: &Node) -> bool {
        node.has_role(NodeRole::Edge) || self.index.called_on.contains_key(&node.id)
    }

    /// The nodes that run a proxy and are no edges.
    pub fn local_proxies(&self) -> impl Iterator<Item = &std::sync::Arc<Node>> {
        let nodes = self.index.called_on.keys().filter_map(|id| self.node(*id));
        nodes.filter(|node| !node.has_role(NodeRole::Edge))
    }

    /// Every service that it uses, also through others.
    pub fn needs_of(&self, name: &ServiceName) -> BTreeSet<ServiceName> {
        let (mut found, mut open) = (BTreeSet::new(), vec![name]);
        while let Some(next) = open.pop() {
            let used = self.service(next).into_iter().flat_map(|service| &service.spec.run.uses);
            open.extend(used.filter(|used| found.insert((*used).clone())));
        }
        found
    }

    /// What may have a process on the node, each with its service.
    pub fn runs_on(&self, node: NodeId) -> impl Iterator<Item = (&ServiceName, &RunSpec)> {
        let replicas = self.replicas_on(node).filter(|replica| replica.phase != Phase::Gone);
        let replicas = replicas.filter_map(|replica| {
            Some((&replica.service, &**self.service(&replica.service)?.run_of(replica.revision)))
        });
        replicas.chain(self.tasks_on(node).map(|task| (&task.service, &*task.run)))
    }

    /// A job's next run may come to any open node, and a port that came or went would reload its proxy.
    pub fn is_kept_for_jobs(&self, port: &LocalPort) -> bool {
        self.jobs().any(|job| job.spec.run.uses.contains(&port.service))
            && self.keeps_job_ports(port.node)
    }

    /// They alone keep no proxy running on a node that gets no runs.
    pub fn keeps_job_ports(&self, id: NodeId) -> bool {
        self.node(id)
            .is_some_and(|node| node.admission == Admission::Open || node.has_role(NodeRole::Edge))
            || self.runs_on(id).any(|(_, run)| !run.uses.is_empty())
    }

    /// The nodes that may get a run of the job, and whose proxy a new port would reload.
    pub fn proxies_for_job<'a>(&'a self, job: &'a Service) -> impl Iterator<Item = NodeId> {
        let nodes = self.edges().chain(self.local_proxies());
        let sites = std::cell::LazyCell::new(|| super::nat::NatSites::of(self, |_| false));
        let nodes = nodes.filter(|node| job.may_run_on(node)).map(|node| node.id);
        nodes.filter(move |node| sites.out_of_reach(&job.spec, *node).is_none())
    }
}
