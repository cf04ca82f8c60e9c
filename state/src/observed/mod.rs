//! What the agents and providers have reported. It may be stale, and it is lost when the coordinator restarts.

pub mod brake;
mod image_volumes;
pub mod installers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use brake::Brake;
use shared::api::status::Failure;
use shared::base::ids::{BackupNumber, GroupName, NodeId, NodeName, ReplicaId, ServiceName};
use shared::base::text::joined;
use shared::base::units::Moment;
use shared::haproxy::names::main_backend;
use shared::haproxy::names::{Endpoint, ServicePort};
use shared::haproxy::op::ServerRef;
use shared::haproxy::queue::Watch;
use shared::spec::backup::Subject;
use shared::spec::service::{Count, RunSpec, ServiceSpec};
use shared::spec::volume::SlotId;
use shared::wire::Fence;
use shared::wire::backup::BackedUp;
use shared::wire::copy::Copied;
use shared::wire::credentials::CaTrust;
use shared::wire::manual::Manual;
use shared::wire::node::{HostReport, NodeReport};
use shared::wire::provider::{Call, Instance, InstanceId, Inventory};
use shared::wire::proxy::{Activity, DrainState, ProxyReport};
use shared::wire::replica::{Cause, ReplicaReport, RunState};
use shared::wire::standby::{CompleteCopy, StandbyReport};
use shared::wire::workload::Gauge;

use crate::fleet::Fleet;
use crate::records::{Admission, Lifecycle, Node, Replica, Service, Standby, TransferId};

const TAKEN_PORT_MEMORY: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Default)]
pub struct NodeView {
    report: Option<Arc<NodeReport>>,
    /// When it last answered, or may have been able to, or when this coordinator began to ask.
    pub heard: Moment,
    /// Why it does not answer.
    pub silence: Option<String>,
    /// Why it answers, yet did not take the last order.
    pub refusal: Option<String>,
    pub lost: bool,
    /// Ports that something outside the fleet was found to have, and when.
    pub taken_ports: BTreeMap<u16, Moment>,
    /// Those of the report's replicas, in its order. Searching these touches far less memory.
    replica_ids: Vec<ReplicaId>,
    unrouted: BTreeMap<ReplicaId, String>,
    lingering: BTreeMap<ReplicaId, DrainState>,
}

impl NodeView {
    pub fn new(now: Moment) -> Self {
        Self { heard: now, ..Self::default() }
    }

    pub fn report(&self) -> Option<&Arc<NodeReport>> {
        self.report.as_ref()
    }

    fn replica(&self, id: ReplicaId) -> Option<&ReplicaReport> {
        self.report.as_ref()?.workloads.replicas.get(self.replica_ids.binary_search(&id).ok()?)
    }

    pub fn proxy(&self) -> Option<&ProxyReport> {
        self.report.as_ref()?.proxy.as_ref()
    }

    /// Set while an administrator drives it, when it gets no orders.
    pub fn manual(&self) -> Option<&Manual> {
        self.report.as_ref()?.host.manual.as_ref()
    }

    /// One that has not been asked yet is taken to.
    pub fn answers(&self) -> bool {
        self.silence.is_none() && !self.lost
    }

    /// Why orders are not getting through to the node, which is called `name`.
    pub fn trouble(&self, name: &NodeName) -> Option<String> {
        let silence = self.silence.as_ref().map(|why| format!("{name} is silent: {why}"));
        let manual = self.manual().map(|manual| {
            format!("{name} is {manual}, and is left alone until `tidewall node resume {name}`")
        });
        silence
            .or(manual)
            .or_else(|| self.refusal.as_ref().map(|why| format!("{name} says: {why}")))
    }

    pub fn set_report(&mut self, report: Arc<NodeReport>) {
        let (taken, now) = (report.workloads.replicas.iter().filter_map(taken_port), self.heard);
        self.taken_ports.retain(|_, found| now < *found + TAKEN_PORT_MEMORY);
        self.taken_ports.extend(taken.map(|port| (port, now)));
        let (unrouted, lingering) = (&mut self.unrouted, &mut self.lingering);
        unrouted.clear();
        lingering.clear();
        if let Some(proxy) = &report.proxy {
            let id = |server: &ServerRef| Endpoint::of_server(&server.server).map(|it| it.replica);
            unrouted
                .extend(proxy.unrouted.iter().filter_map(|s| Some((id(&s.at)?, s.why.clone()))));
            for (replica, drain_state) in
                proxy.lingering.iter().filter_map(|s| Some((id(&s.at)?, s.drain_state)))
            {
                lingering
                    .entry(replica)
                    .and_modify(|known| *known = both(*known, drain_state))
                    .or_insert(drain_state);
            }
        }
        self.replica_ids = report.workloads.replicas.iter().map(|replica| replica.id).collect();
        self.report = Some(report);
    }

    /// Whether its proxy has taken the render of `fence`, or a later one.
    pub fn has_acknowledged(&self, fence: Fence) -> bool {
        self.proxy().and_then(|proxy| proxy.acknowledged).is_some_and(|acked| acked.covers(fence))
    }

    /// Whether its live worker has all of the render of `fence`, or of a later one.
    pub fn has_loaded(&self, fence: Fence) -> bool {
        self.has_acknowledged(fence) && self.proxy().is_some_and(|proxy| !proxy.reload_pending)
    }

    /// Once it has ended. A failure's reason is to follow the task's name.
    pub fn task_outcome(&self, id: ReplicaId) -> Option<Result<(), Failure>> {
        let task = self
            .report
            .as_ref()?
            .workloads
            .replica(id)
            .filter(|task| task.state == RunState::Finished)?;
        Some(match &task.last_failure {
            Some(end) if end.cause == (Cause::Exited { code: 0 }) => Ok(()),
            Some(end) => Err(Failure {
                output: end.output.clone(),
                ..Failure::because(end.cause.to_string())
            }),
            None => Err(Failure::because("was interrupted")),
        })
    }

    pub fn gauge(&self, replica: ReplicaId) -> Option<&Gauge> {
        let gauges = &self.report.as_ref()?.gauges;
        gauges.get(gauges.binary_search_by_key(&replica, |gauge| gauge.replica).ok()?)
    }

    /// What it is known to lack for that, to follow its name.
    pub fn cannot_run(&self, needs: &Needs) -> Option<String> {
        needs.lack_in(&self.report.as_ref()?.host)
    }

    pub fn why_unrouted(&self, replica: ReplicaId) -> Option<&str> {
        self.unrouted.get(&replica).map(String::as_str)
    }

    /// For each of the service's backends. There is none until its proxy has taken that order.
    pub fn activity_of(
        &self,
        service: &ServiceName,
        watch: Watch,
    ) -> impl Iterator<Item = &Activity> {
        let backend = ServicePort::of(service).backend_name();
        let all = self.proxy().filter(|_| self.answers()).into_iter().flat_map(|it| &it.activity);
        all.filter(move |it| {
            it.watch == watch && main_backend(it.backend.as_str()) == backend.as_str()
        })
    }

    pub fn drain_state_of(&self, replica: ReplicaId) -> Option<DrainState> {
        self.lingering.get(&replica).copied()
    }
}

#[derive(Debug, Clone, Default)]
pub struct GroupView {
    pub provider: String,
    /// The last that it gave, with the instances in order of id.
    pub inventory: Option<Arc<Inventory>>,
    /// Why it has given none since.
    pub problem: Option<String>,
    pub calling: Option<Call>,
    /// Why each call that is still due failed when it was last made.
    pub failures: BTreeMap<Call, String>,
    /// Those whose pre-drain call has succeeded.
    pub prepared: BTreeSet<InstanceId>,
}

impl GroupView {
    /// The inventory, if it is later than every call.
    pub fn settled(&self) -> Option<&Arc<Inventory>> {
        self.inventory.as_ref().filter(|_| self.problem.is_none() && self.calling.is_none())
    }

    pub fn instance(&self, id: &InstanceId) -> Option<&Instance> {
        let instances = &self.inventory.as_ref()?.instances;
        instances.get(instances.binary_search_by(|instance| instance.id.cmp(id)).ok()?)
    }

    pub fn trouble(&self) -> Option<String> {
        let failed = self
            .failures
            .iter()
            .next()
            .map(|(call, why)| format!("the provider could not {call}: {why}"));
        let unlisted = self
            .problem
            .as_ref()
            .map(|why| format!("the provider could not list its instances: {why}"));
        failed.or(unlisted)
    }
}

/// A replica is drained only once all its servers are, in every worker.
fn both(first: DrainState, second: DrainState) -> DrainState {
    match (first, second) {
        (DrainState::StillRouted, _) | (_, DrainState::StillRouted) => DrainState::StillRouted,
        (DrainState::InFlight { count }, DrainState::InFlight { count: more }) => {
            DrainState::InFlight { count: count.saturating_add(more) }
        }
        (drain_state @ DrainState::InFlight { count: 1.. }, _)
        | (_, drain_state @ DrainState::InFlight { count: 1.. }) => drain_state,
        (drain_state @ DrainState::OldWorker { .. }, _) | (_, drain_state) => drain_state,
    }
}

/// The port that keeps a replica from starting, if that is why it is down.
pub fn taken_port(report: &ReplicaReport) -> Option<u16> {
    match report.last_failure.as_ref()?.cause {
        Cause::PortTaken { port } if report.state == RunState::Failed => Some(port),
        _ => None,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Ready,
    Unready,
    /// Its node has not been heard from, which never counts as "stopped".
    Unknown,
}

#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub nodes: HashMap<NodeId, NodeView>,
    /// When each last refused an order because it could not store it, until it takes one.
    pub cannot_store: BTreeMap<NodeId, (Moment, String)>,
    pub brake: Brake,
    /// Those that have a provider.
    pub groups: BTreeMap<GroupName, GroupView>,
    /// The coordinator's own address, unless that is loopback.
    pub coordinator: Option<IpAddr>,
    /// All of them, if there are several.
    pub coordinators: Vec<crate::observed::Coordinator>,
    pub transfers: BTreeMap<TransferId, Result<Copied, String>>,
    /// How the last backup of each subject that this coordinator ran has ended.
    pub backups: BTreeMap<Subject, (BackupNumber, Result<BackedUp, String>)>,
    pub keys: KeyReports,
    /// All the coordinators, also if there is one.
    pub coordinator_hosts: Vec<installers::CoordinatorHost>,
    /// For an upgrade, by each host's place in it.
    pub installers: BTreeMap<(shared::base::ids::OperationId, usize), installers::InstallerAnswer>,
    unheard: NodeView,
}

/// The CAs that coordinators have the keys of, or why they lack the leader's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyReports {
    /// The leader's.
    pub own: Option<Result<CaTrust, String>>,
    /// Of each, if there are several.
    pub by_name: BTreeMap<NodeName, Result<CaTrust, String>>,
}

impl Observed {
    pub fn node(&self, id: NodeId) -> &NodeView {
        self.nodes.get(&id).unwrap_or(&self.unheard)
    }

    pub fn replica(&self, replica: &Replica) -> Option<&ReplicaReport> {
        self.node(replica.node).replica(replica.id)
    }

    pub fn standby(&self, standby: &Standby) -> Option<&StandbyReport> {
        self.node(standby.node).report()?.host.standbys.get(&standby.id)
    }

    /// A slot whose standby on the node may be all that is left of it.
    pub fn orphaned_standby<'a>(&self, fleet: &'a Fleet, node: NodeId) -> Option<&'a SlotId> {
        let mut slots = fleet.standbys_on(node).map(|it| &it.slot);
        slots.find(|slot| fleet.owner_of(slot).is_some_and(|owner| self.is_absent(fleet, owner)))
    }

    pub fn copy_of(&self, standby: &Standby) -> Option<&CompleteCopy> {
        self.standby(standby)?.copy.as_ref()
    }

    /// Whether the service's slots on the node are meant to run nothing for now: a drain has stopped
    /// them, or they are global and so cannot leave a node that is gone.
    pub fn is_dormant(&self, fleet: &Fleet, service: &Service, node: NodeId) -> bool {
        fleet.is_stopped_on(service, node)
            || (service.count == Count::Global && self.is_absent(fleet, node))
    }

    pub fn is_balanced(&self, group: &GroupName) -> bool {
        self.groups.get(group).and_then(|it| it.inventory.as_ref()).is_some_and(|it| it.balanced)
    }

    /// Lost, removed, or only expected.
    pub fn is_absent(&self, fleet: &Fleet, node: NodeId) -> bool {
        self.node(node).lost
            || fleet.node(node).is_none_or(|node| node.lifecycle == Lifecycle::Expected)
    }

    /// The nodes whose proxies serve a service to their own replicas. A lost one does not count.
    pub fn callers_of(&self, fleet: &Fleet, service: &ServiceName) -> impl Iterator<Item = NodeId> {
        fleet.callers_of(service).filter(|node| !self.node(*node).lost)
    }

    /// The proxies that take part in its handover, each once.
    pub fn proxies_of(&self, fleet: &Fleet, replica: &Replica) -> impl Iterator<Item = NodeId> {
        let edges = move || fleet.edges().filter(|_| !replica.internal_only).map(|edge| edge.id);
        edges().chain(
            self.callers_of(fleet, &replica.service)
                .filter(move |node| edges().all(|edge| edge != *node)),
        )
    }

    pub fn traffic_to(&self, fleet: &Fleet, replica: &Replica) -> impl Iterator<Item = &Gauge> {
        self.proxies_of(fleet, replica).filter_map(|proxy| self.node(proxy).gauge(replica.id))
    }

    pub fn condition(&self, replica: &Replica) -> Condition {
        let node = self.node(replica.node);
        match node.replica(replica.id) {
            _ if node.lost || node.report.is_none() => Condition::Unknown,
            Some(report) if report.pid.is_some() && report.pid == replica.stale_pid => {
                Condition::Unready
            }
            Some(report) if report.state == RunState::Ready => Condition::Ready,
            _ => Condition::Unready,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Coordinator {
    pub name: NodeName,
    pub address: IpAddr,
    pub is_up: bool,
}

impl Coordinator {
    pub fn is_hosted_by(&self, node: &Node) -> bool {
        node.name == self.name || (!self.address.is_loopback() && node.host_ip() == self.address)
    }

    /// A drain, a recycle, a reboot and a shutdown all begin with a cordon.
    pub fn is_out_of_service(&self, fleet: &Fleet) -> bool {
        fleet.nodes().any(|node| node.admission != Admission::Open && self.is_hosted_by(node))
    }

    pub fn is_staying(&self, fleet: &Fleet) -> bool {
        let is_going = |node: &Node| fleet.upkeep(node.id).is_some_and(|it| it.removal.is_some());
        self.is_up
            && !self.is_out_of_service(fleet)
            && !fleet.nodes().any(|node| self.is_hosted_by(node) && is_going(node))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Needs {
    docker: bool,
    haproxy: bool,
    /// A cluster's slots have no other way to each other. On the host's network they get those of processes.
    container_names: bool,
    process_names: bool,
    /// Any one of them, if there are any.
    architectures: BTreeSet<String>,
}

impl Needs {
    pub fn of(run: &RunSpec, spec: Option<&ServiceSpec>) -> Self {
        let is_apart = run.is_on_bridge();
        let architectures = spec.map(|it| it.architectures.clone()).unwrap_or_default();
        Self {
            docker: run.container.is_some(),
            haproxy: !run.uses.is_empty(),
            container_names: run.cluster && is_apart,
            process_names: run.cluster && !is_apart,
            architectures,
        }
    }

    /// To follow the node's name.
    pub fn lack_in(&self, host: &HostReport) -> Option<String> {
        let docker = host.docker_problem.as_ref().filter(|_| self.docker);
        let haproxy = host.haproxy_problem.as_ref().filter(|_| self.haproxy);
        let other = host
            .architecture
            .as_ref()
            .filter(|own| !self.architectures.is_empty() && !self.architectures.contains(*own));
        let names = host.container_names_problem.as_ref().filter(|_| self.container_names);
        let names = names.or(host.process_names_problem.as_ref().filter(|_| self.process_names));
        (docker.map(|why| format!("has no Docker ({why})")))
            .or(haproxy.map(|why| format!("has no HAProxy for `uses` ({why})")))
            .or(names.map(|why| format!("cannot give a cluster its names ({why})")))
            .or(other.map(|own| {
                format!("is {own}, and the image is for {}", joined(&self.architectures, " or "))
            }))
    }
}
