//! A fleet that exists only as the planner's records, for tests and benchmarks of its decisions.

use std::sync::Arc;

use planner::controllers::groups::Deletions;
use planner::controllers::groups::scale_down::{Input, ScaleDownDecision, ScaleDownPlanner};
use planner::proposal::{self, Approval, Proposal};
use planner::proxy::render::{Contribution, Renderer};
use shared::api::plan::{Intent, Plan};
use shared::base::digest::Digest;
use shared::base::ids::{BootId, FleetId, NodeId, NodeName, ReplicaId, RequestId, Slot};
use shared::base::text::joined;
use shared::base::units::{Now, Period, Resources};
use shared::fleet_file::{self, FleetFile, NoAttachments};
use shared::haproxy::op::Capabilities;
use shared::wire::node::{Grant, HostFacts, NodeReport, NodeRole, ReportVersion, Workloads};
use shared::wire::provider::{Instance, Inventory};
use shared::wire::proxy::{Basis, ProxyReport, WorkerId};
use shared::wire::replica::{ReplicaReport, RunState, WantedReplica, WantedSet};
use state::fleet::{Applicant, Fleet};
use state::observed::{GroupView, Observed};
use state::records::{
    Assignment, JoinToken, Node, Operation, Phase, Replica, Service, Stage, origin_of,
};

#[track_caller]
pub fn file(text: &str) -> FleetFile {
    fleet_file::read("model", text.as_bytes(), &Default::default(), &mut NoAttachments).unwrap()
}

#[track_caller]
pub fn apply(text: &str) -> Intent {
    Intent::Apply { file: file(text), prune: false, start_empty: false }
}

/// A service table, followed by `more` lines.
pub fn table(name: &str, more: &str) -> String {
    format!("[service.{name}]\ncommand = [\"x\"]\n{more}\n")
}

/// From words such as `ash elm`.
pub fn names(names: &str) -> Vec<NodeName> {
    names.split_whitespace().map(|name| name.parse().unwrap()).collect()
}

pub fn drain(nodes: &str) -> Intent {
    Intent::Drain {
        nodes: names(nodes),
        stop_persistent: false,
        move_volumes: false,
        destinations: Vec::new(),
    }
}

pub fn resources(cpu: &str, memory: &str) -> Resources {
    Resources { cpu: cpu.parse().unwrap(), memory: memory.parse().unwrap() }
}

/// That of a worker whose replicas are ready as soon as they are wanted.
pub fn instant_report(sequence: u64, set: Option<&WantedSet>) -> NodeReport {
    let ready = |wanted: &WantedReplica| ReplicaReport {
        id: wanted.id,
        state: RunState::Ready,
        pid: Some(1000),
        failure_count: 0,
        last_failure: None,
        unready: None,
    };
    let mut replicas: Vec<_> = set.iter().flat_map(|set| &set.replicas).map(ready).collect();
    replicas.sort_by_key(|replica| replica.id);
    NodeReport {
        version: ReportVersion { boot: BootId::from_bits(1), sequence },
        agent_version: env!("CARGO_PKG_VERSION").into(),
        workloads: Workloads { fence: set.map(|set| set.fence), replicas, ..Workloads::default() },
        proxy: None,
        host: Default::default(),
        gauges: Vec::new(),
    }
}

#[derive(Clone)]
pub struct Model {
    pub fleet: Fleet,
    pub observed: Observed,
    pub now: Now,
    renderer: Renderer,
    last_id: u64,
}

impl Model {
    /// Workers of 4 CPUs and 16 GiB, which join in this order.
    pub fn of(workers: &str) -> Self {
        let fleet = Fleet::open(FleetId::from_bits(1), []);
        let mut model = Self {
            fleet,
            observed: Default::default(),
            now: Now::default(),
            renderer: Default::default(),
            last_id: 0,
        };
        for name in workers.split_whitespace() {
            model.join(name, NodeRole::Worker, resources("4", "16G"), "");
        }
        model
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// `labels` are words such as `zone=a`.
    pub fn join(&mut self, name: &str, role: NodeRole, capacity: Resources, labels: &str) {
        let (number, key) = (self.next_id(), Digest::of(name));
        let labels = labels.split_whitespace().map(|label| label.split_once('=').unwrap());
        let labels = labels.map(|(key, value)| (key.parse().unwrap(), value.parse().unwrap()));
        let grant =
            Grant { roles: vec![role], group: Default::default(), labels: labels.collect() };
        let (secret, expires_at) = (Digest::of([]), self.now.wall + Period::seconds(1));
        self.fleet
            .add_join_token(
                JoinToken { created_by: String::new(), secret, grant, expires_at },
                self.now,
            )
            .unwrap();
        let host = HostFacts {
            address: (((127 << 24) + number as u32).to_be_bytes(), 1).into(),
            capacity,
            port_range: "20000-29999".parse().unwrap(),
            listen: Default::default(),
        };
        let (id, name) = (NodeId::from_bits(number), name.parse().unwrap());
        let applicant = Applicant { secret, id, name, key, host, haproxy_problem: None };
        let id = self.fleet.admit(applicant, self.now).unwrap().id;
        self.fleet.welcome(id);
        self.fleet.confirm();
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> &Node {
        self.fleet.node_named(name).unwrap()
    }

    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let mut node = self.node(name).clone();
        edit(&mut node);
        self.fleet.set_node(node);
        self.fleet.confirm();
    }

    /// Gives the default group a provider which has all its nodes, and a table with these keys.
    pub fn manage(&mut self, keys: &str) {
        let nodes: Vec<_> = self.fleet.nodes().cloned().collect();
        let instance = |node: &Arc<Node>| Instance {
            id: node.name.as_str().parse().unwrap(),
            name: Some(node.name.clone()),
            address: None,
            state: Default::default(),
            launched_at: None,
            outdated: false,
            warm: false,
        };
        let mut instances: Vec<_> = nodes.iter().map(instance).collect();
        for (node, instance) in nodes.iter().zip(&instances) {
            self.fleet.edit_upkeep(node.id, |upkeep| upkeep.instance = Some(instance.id.clone()));
        }
        instances.sort_by(|a, b| a.id.cmp(&b.id));
        let inventory = Some(Arc::new(Inventory {
            desired: nodes.len() as u32,
            instances,
            ..Default::default()
        }));
        self.observed
            .groups
            .insert(Default::default(), GroupView { inventory, ..Default::default() });
        assert!(self.carry_out(apply(&format!("[group.default]\n{keys}"))).executable);
    }

    /// One pass, in which any node may go and any may take slots.
    pub fn scale_down(&self, planner: &mut ScaleDownPlanner) -> ScaleDownDecision {
        let (Self { fleet, observed, .. }, now) = (self, self.now.moment);
        let (all, deletions) = (fleet.nodes().map(|node| node.id).collect(), &Deletions::of(fleet));
        planner.plan(&Input {
            fleet,
            observed,
            candidates: &all,
            destinations: &all,
            deletions,
            now,
        })
    }

    pub fn cordon(&mut self, nodes: &str) {
        self.carry_out(Intent::Cordon { nodes: names(nodes) });
    }

    /// A service whose slots are already as in `1:ash 2:elm`, whatever its rules say.
    pub fn put(&mut self, name: &str, more: &str, slots: &str) {
        let slot = |word: &str| {
            let (slot, node) = word.split_once(':').unwrap();
            Assignment { slot: Slot(slot.parse().unwrap()), node: self.node(node).id }
        };
        let mut slots: Vec<_> = slots.split_whitespace().map(slot).collect();
        slots.sort();
        let count = if more.contains("replicas") {
            String::new()
        } else {
            format!("replicas = {}", slots.len())
        };
        let spec = file(&table(name, &format!("{more}\n{count}"))).services.remove(0);
        self.fleet.set_service(Service {
            project: Default::default(),
            revision: Default::default(),
            count: spec.count,
            run_revision: Default::default(),
            older_runs: Vec::new(),
            slots,
            published: spec.routes.clone(),
            published_externals: Vec::new(),
            published_weight: spec.traffic.weight,
            leaving: false,
            arrivals: Default::default(),
            spec,
        });
        self.fleet.confirm();
    }

    #[track_caller]
    pub fn service(&self, name: &str) -> &Service {
        self.fleet.service(&name.parse().unwrap()).unwrap()
    }

    /// As `1:ash 2:elm`.
    #[track_caller]
    pub fn slots(&self, service: &str) -> String {
        let shown =
            |slot: &Assignment| format!("{}:{}", slot.slot, self.fleet.node_name(slot.node));
        joined(self.service(service).slots.iter().map(shown), " ")
    }

    #[track_caller]
    fn propose(&self, intent: Intent) -> Proposal {
        planner::operations::propose(&self.fleet, &self.observed, &self.renderer, intent, self.now)
            .unwrap()
    }

    #[track_caller]
    pub fn plan(&self, intent: Intent) -> Plan {
        self.propose(intent).plan
    }

    /// Starts the plan's operation, unless it is blocked or changes nothing.
    #[track_caller]
    pub fn begin(&mut self, intent: Intent) -> Plan {
        let proposal = self.propose(intent);
        let plan = proposal.plan.clone();
        if plan.executable && !plan.changes_nothing() {
            let approval =
                Approval { approver: String::new(), request: RequestId::from_bits(self.next_id()) };
            proposal::accept(
                &mut self.fleet,
                &self.observed,
                proposal,
                plan.clone(),
                Default::default(),
                approval,
                self.now,
            );
            self.fleet.confirm();
        }
        plan
    }

    /// Binds the slots as the plan says, and ends every operation with no handover.
    #[track_caller]
    pub fn carry_out(&mut self, intent: Intent) -> Plan {
        let plan = self.begin(intent);
        for operation in self.fleet.running_operations().cloned().collect::<Vec<_>>() {
            for service in operation
                .services()
                .filter_map(|name| self.fleet.service(name).cloned())
                .collect::<Vec<_>>()
            {
                self.fleet.set_service(service.switched());
            }
            self.fleet
                .set_operation(Operation { stage: Stage::Ended, ..Operation::clone(&operation) });
        }
        self.fleet.confirm();
        plan
    }

    /// What the node's agent says of its host.
    pub fn hear_from(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut shared::wire::node::HostReport),
    ) {
        let mut report = instant_report(0, None);
        edit(&mut report.host);
        self.observed.nodes.entry(self.node(name).id).or_default().set_report(Arc::new(report));
    }

    /// So that plans forecast their ops, as for HAProxy 3.4.
    pub fn hear_from_edges(&mut self) {
        let basis =
            Basis { worker: Some(WorkerId { pid: 1, started: String::new() }), ..Basis::default() };
        let proxy = ProxyReport {
            basis,
            capabilities: Capabilities::of("3.4".parse().unwrap()),
            ..ProxyReport::default()
        };
        let report = Arc::new(NodeReport {
            gauges: Default::default(),
            version: ReportVersion { boot: BootId::from_bits(1), sequence: 0 },
            agent_version: String::new(),
            workloads: Default::default(),
            proxy: Some(proxy),
            host: Default::default(),
        });
        for edge in self.fleet.edges() {
            self.observed.nodes.entry(edge.id).or_default().set_report(report.clone());
        }
    }

    /// Gives each slot a serving replica, and the proxies their render.
    pub fn start_replicas(&mut self) {
        for service in self.fleet.services().cloned().collect::<Vec<_>>() {
            for &Assignment { slot, node } in &service.slots {
                let taken = self.fleet.contents(node).map_or(0, |contents| contents.ports.len());
                let replica = Replica {
                    plane: Default::default(),
                    internal_only: false,
                    id: ReplicaId::from_bits(self.next_id().wrapping_mul(0x9e37_79b9_7f4b)),
                    service: service.name().clone(),
                    slot,
                    node,
                    port: Some(20_000 + taken as u16),
                    revision: service.run_revision,
                    reserve: service.spec.run.reserve,
                    origin: origin_of(&service.spec),
                    phase: Phase::Serving,
                    exposed: true,
                    failed_starts: 0,
                    has_exited: false,
                    lost_callers: Default::default(),
                    restart_pid: None,
                    stale_pid: None,
                    further_ports: Default::default(),
                    operation: None,
                };
                self.fleet.set_replica(replica);
            }
            self.renderer
                .set_service(service.name(), Contribution::of(&self.fleet, service.name()));
        }
        self.renderer.render(Default::default());
        self.fleet.confirm();
    }
}
