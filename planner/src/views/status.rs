//! What is wanted and what was seen, put together for people.

use shared::api::plan::Mode;
use shared::api::status::{
    ExternalStatus, NodeState, NodeStatus, OperationStatus, ProxyStatus, ReplicaState,
    ReplicaStatus, ServiceStatus, Status, VolumeStatus,
};
use shared::base::ids::{EventId, NodeId};
use shared::base::units::Now;
use shared::haproxy::render::RenderFormat;
use shared::spec::service::{Count, Limits};
use shared::wire::node::NodeRole;
use shared::wire::replica::RunState;
use state::fleet::Fleet;
use state::observed::{Condition, Observed};
use state::records::{
    Admission, Lifecycle, Node, Operation, Phase, ProxyServer, Replica, Service, Stage, Target,
};

use crate::controllers::groups::GroupController;
use crate::handover::WaitKind;
use crate::rollout::Rollout;

pub struct View<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub rollout: &'a Rollout,
    pub groups: &'a GroupController,
    pub now: Now,
}

impl View<'_> {
    fn folder_of(&self, volume: &state::records::Volume) -> Option<String> {
        let own = || {
            let root = self.observed.node(volume.node).report()?.host.volumes_dir.as_ref()?;
            let stored = volume.stored_as();
            let is_in_use = |it: &&state::records::Volume| {
                self.fleet.volume_state(it) == shared::api::status::VolumeState::InUse
            };
            let name = &self.fleet.twin_of(volume).filter(is_in_use).unwrap_or(volume).id;
            Some(match name.copy {
                None => format!("{root}/{name}"),
                Some(_) => format!("{root}/{}", stored.numbered(stored.copy.unwrap_or(0))),
            })
        };
        volume.host_path.as_ref().map(ToString::to_string).or_else(own)
    }

    pub fn status(&self, mut warnings: Vec<String>) -> Status {
        let members: Vec<_> = self.fleet.nodes_by_name().collect();
        let edges = members.iter().filter(|node| {
            let is_local = self.fleet.local_ports_on(node.id).next().is_some();
            node.has_role(NodeRole::Edge) || (is_local && !self.observed.node(node.id).lost)
        });
        let proxies: Vec<_> = edges.map(|node| self.proxy(node)).collect();
        let services: Vec<_> = self
            .fleet
            .services()
            .filter(|service| service.spec.job.is_none())
            .map(|service| self.service(service))
            .collect();
        let operations: Vec<_> =
            self.fleet.running_operations().map(|op| self.operation(op, None)).collect();
        let settled = |service: &ServiceStatus| {
            let answering = |r: &Replica| {
                self.observed.node(r.node).silence.is_none() || self.is_written_off(r)
            };
            service.replicas.len() == service.wanted
                && service.waits.is_empty()
                && service.replicas.iter().all(|replica| replica.state == ReplicaState::Serving)
                && self.fleet.replicas_of(&service.name).all(answering)
        };
        let is_steady = self.fleet.active_upkeeps().next().is_none()
            && self.fleet.groups().all(|group| group.launch.is_none() && group.doomed.is_empty());
        let manual = members.iter().map(|node| (node, self.observed.node(node.id)));
        let manual = manual.filter(|(_, view)| view.manual().is_some());
        warnings.extend(manual.filter_map(|(node, view)| view.trouble(&node.name)));
        let converged = operations.is_empty()
            && is_steady
            && warnings.is_empty()
            && services.iter().all(settled)
            && proxies.iter().all(|proxy| proxy.in_sync);
        let brake = self.observed.brake.cause().map(|cause| cause.to_string());
        warnings.extend(brake.iter().map(|cause| {
            format!(
                "the brake holds all automatic moves, because {cause}. It lifts \
                 by itself, or with `tidewall resume`"
            )
        }));
        let frozen = self.fleet.settings().frozen.as_ref();
        warnings.extend(frozen.map(|(who, at)| {
            format!(
                "{who} froze the fleet at {at}; nothing changes by itself until `tidewall resume`"
            )
        }));
        if self.fleet.settings().render_format < RenderFormat::default() {
            warnings.push("the proxies have an earlier release's configuration, under which a reload can fail requests. Once every agent is upgraded, run `tidewall proxy upgrade`".into());
        }
        warnings.extend(crate::views::risks::warnings(self.fleet, self.observed));
        let certificates = self.certificates();
        warnings.extend(self.certificate_warnings(&certificates));
        let volume = |volume: &state::records::Volume| VolumeStatus {
            name: volume.id.clone(),
            node: self.fleet.node_name(volume.node),
            state: self.fleet.volume_state(volume),
            host_path: volume.host_path.clone(),
            folder: self.folder_of(volume),
        };
        Status {
            leader: None,
            coordinators: Vec::new(),
            fleet: self.fleet.counters().fleet,
            converged,
            brake,
            frozen: frozen.is_some(),
            hold: self.fleet.hold().map(|hold| hold.cause.to_string()),
            jobs: self.jobs(),
            groups: self.groups(),
            volumes: self.fleet.volumes().map(volume).collect(),
            nodes: members.iter().map(|node| self.node(node)).collect(),
            services,
            proxies,
            certificates,
            operations,
            warnings,
        }
    }

    /// It is on a lost node, and the service does without it.
    fn is_written_off(&self, replica: &Replica) -> bool {
        self.observed.node(replica.node).lost
            && self.fleet.service(&replica.service).is_some_and(|service| {
                let replaced = replica.phase == Phase::Stopping
                    && !service.run_of(replica.revision).persistent;
                replaced || self.observed.is_dormant(self.fleet, service, replica.node)
            })
    }

    /// A shutdown has stopped a slot that has nowhere else to run. Nobody asked for it to be down.
    fn is_down_with_host(&self, service: &Service, node: NodeId) -> bool {
        let absence = self.fleet.upkeep(node).and_then(|upkeep| upkeep.absence);
        service.count != Count::Global && absence.is_some_and(|it| !it.admission.stops(service))
    }

    fn notes(&self, service: &Service) -> Vec<String> {
        const SHOWN: usize = 10;
        let (fleet, name) = (self.fleet, service.name());
        let dormant =
            service.slots.iter().filter(|slot| self.observed.is_dormant(fleet, service, slot.node));
        let dormant = dormant.map(|slot| {
            let (number, node) = (slot.slot, fleet.node_name(slot.node));
            match fleet.node(slot.node) {
                None => format!("{name}/{number} had its data on {node}, which has been removed"),
                Some(host) if host.lifecycle == Lifecycle::Expected => {
                    format!("{name}/{number} starts once {node} has joined")
                }
                Some(host) if host.lifecycle == Lifecycle::Leaving => {
                    format!("{name}/{number} goes with {node}, which is being deleted")
                }
                Some(_) if self.is_down_with_host(service, slot.node) => {
                    format!("{name}/{number} is down until {node} is back")
                }
                Some(_) if self.observed.node(slot.node).lost => {
                    format!("{name}/{number} is not counted while {node} is lost")
                }
                Some(_) => format!("{name}/{number} is stopped until {node} is uncordoned"),
            }
        });
        let shortage =
            self.rollout.handovers.progress(name).and_then(|progress| progress.shortage.as_ref());
        let shortage = shortage.map(|why| format!("a slot cannot move: {why}"));
        let limits = service.spec.run.limits;
        let limited = service.slots.iter().filter(|_| limits != Limits::default());
        let nodes: std::collections::BTreeSet<_> = limited.map(|slot| slot.node).collect();
        let unenforced = nodes.into_iter().flat_map(|node| {
            limits.kinds().filter_map(move |kind| {
                let why = self.observed.node(node).report()?.host.unenforced.get(&kind)?;
                Some(format!("limits.{kind} is not enforced on {}: {why}", fleet.node_name(node)))
            })
        });
        shortage.into_iter().chain(dormant.take(SHOWN)).chain(unenforced.take(SHOWN)).collect()
    }

    pub(crate) fn service(&self, service: &Service) -> ServiceStatus {
        let name = service.name();
        let mut replicas: Vec<_> = self
            .fleet
            .replicas_of(name)
            .filter(|r| !self.is_written_off(r))
            .filter_map(|r| self.replica(r))
            .collect();
        replicas.sort_by_key(|replica| (replica.slot, replica.revision));
        let waits =
            self.rollout.handovers.progress(name).into_iter().flat_map(|progress| &progress.waits);
        let waits = waits.filter(|wait| {
            !matches!(
                wait.kind,
                WaitKind::Turn | WaitKind::Gate | WaitKind::Quarantine | WaitKind::Stranded
            )
        });
        ServiceStatus {
            name: name.clone(),
            project: service.project.clone(),
            revision: service.revision,
            wanted: service
                .slots
                .iter()
                .filter(|slot| {
                    !self.observed.is_dormant(self.fleet, service, slot.node)
                        || self.is_down_with_host(service, slot.node)
                })
                .count(),
            notes: self.notes(service),
            routes: service.published.iter().map(ToString::to_string).collect(),
            replicas,
            externals: ProxyServer::externals_in_transit(service)
                .iter()
                .map(|member| self.external(member))
                .collect(),
            waits: waits
                .take(10)
                .map(|wait| wait.describe(name, self.fleet, self.observed))
                .collect(),
        }
    }

    fn external(&self, member: &ProxyServer) -> ExternalStatus {
        let problem = self.fleet.edges().find_map(|edge| {
            let mut unrouted = self.observed.node(edge.id).proxy()?.unrouted.iter();
            unrouted
                .find(|server| server.at.server == member.name)
                .map(|server| format!("on {}, {}", edge.name, server.why))
        });
        ExternalStatus { address: member.address, weight: member.weight, problem }
    }

    pub(crate) fn replica(&self, replica: &Replica) -> Option<ReplicaStatus> {
        let node = self.fleet.node(replica.node)?;
        let report = self.observed.replica(replica);
        let unknown = self.observed.condition(replica) == Condition::Unknown;
        let routed = || {
            self.observed
                .proxies_of(self.fleet, replica)
                .all(|it| self.observed.node(it).why_unrouted(replica.id).is_none())
        };
        let state = match (replica.phase, report.map(|report| report.state)) {
            (Phase::Gone, _) => return None,
            (Phase::Stopping, _) | (_, Some(RunState::Stopping)) => ReplicaState::Stopping,
            (Phase::Withdrawn | Phase::Restarting, _) => ReplicaState::Draining,
            _ if unknown => ReplicaState::Pending,
            (Phase::Serving, Some(RunState::Ready)) if routed() => ReplicaState::Serving,
            (_, Some(RunState::Ready | RunState::Starting | RunState::Launching)) => {
                ReplicaState::Starting
            }
            (_, Some(RunState::Unhealthy | RunState::Stuck)) => ReplicaState::Unhealthy,
            (_, Some(RunState::Failed | RunState::Finished)) => ReplicaState::Failed,
            (_, Some(RunState::AwaitingArtifact | RunState::Unknown) | None) => {
                ReplicaState::Pending
            }
        };
        let trouble = report.and_then(|report| {
            let present = report.unready.as_ref().filter(|_| state == ReplicaState::Unhealthy);
            present.or(report.last_failure.as_ref()).or(report.unready.as_ref())
        });
        let unheard =
            unknown.then(|| format!("may be running, but there is no report from {}", node.name));
        Some(ReplicaStatus {
            id: replica.id,
            slot: replica.slot,
            node: node.name.clone(),
            revision: replica.revision,
            pid: report.and_then(|report| report.pid),
            state,
            address: replica.listen(node),
            failure_count: report.map_or(0, |report| report.failure_count),
            reason: unheard.or(trouble.map(|trouble| trouble.cause.to_string())),
            output: trouble.map(|trouble| trouble.output.clone()).unwrap_or_default(),
        })
    }

    pub(crate) fn node(&self, node: &Node) -> NodeStatus {
        let operation = self.fleet.operation_on(&Target::Node(node.name.clone()));
        let view = self.observed.node(node.id);
        NodeStatus {
            name: node.name.clone(),
            id: node.id,
            state: match node.lifecycle {
                Lifecycle::Expected | Lifecycle::Joining => NodeState::Joining,
                Lifecycle::Leaving => NodeState::Draining,
                _ if view.lost => NodeState::Lost,
                _ if node.admission == Admission::Open => NodeState::Ready,
                _ if operation.is_some_and(|operation| operation.mode == Mode::Drain) => {
                    NodeState::Draining
                }
                Lifecycle::Ready => NodeState::Cordoned,
            },
            address: node.control_address(),
            roles: node.grant.roles.clone(),
            group: node.grant.group.clone(),
            labels: shared::spec::placement::shown_labels(&node.grant.labels),
            capacity: node.host.capacity,
            reserved: self
                .fleet
                .contents(node.id)
                .map(|contents| contents.reserved)
                .unwrap_or_default(),
            replica_count: self
                .fleet
                .replicas_on(node.id)
                .filter(|r| r.phase != Phase::Gone)
                .count(),
            agent_version: view.report().map(|report| report.agent_version.clone()),
            problem: view.silence.clone().or(view.refusal.clone()),
            manual: view.manual().cloned(),
            upkeep: self.upkeep_of(node),
        }
    }

    fn proxy(&self, node: &Node) -> ProxyStatus {
        let view = self.observed.node(node.id);
        let report = view.proxy().cloned().unwrap_or_default();
        let problem =
            view.silence.clone().or(report.rejection.map(|r| r.message)).or(report.problem).or(
                report
                    .is_full
                    .then(|| "HAProxy is at its limit of connections, so new clients wait".into()),
            );
        ProxyStatus {
            name: node.name.clone(),
            edge: node.has_role(NodeRole::Edge),
            calls: self.fleet.local_ports_on(node.id).map(|port| port.service.clone()).collect(),
            in_sync: view.has_loaded(self.rollout.routing.fence_of(node)) && problem.is_none(),
            in_service: node.duty == state::records::Duty::InService,
            reloads: report.reload_count,
            verdict: report
                .last_reload_decision
                .as_ref()
                .map(|reload_decision| reload_decision.verdict),
            reasons: report
                .last_reload_decision
                .map(|reload_decision| reload_decision.reasons)
                .unwrap_or_default(),
            listeners: report.listeners,
            haproxy_version: report.haproxy_version,
            master_pid: report.master_pid,
            worker_pid: report.basis.worker.map(|worker| worker.pid),
            old_worker_pids: report.old_worker_pids,
            render: report.basis.applied,
            running_render: report.running,
            worker_render: report.basis.worker_ops,
            reload_pending: report.reload_pending,
            drift_count: report.drift_count,
            last_drift: report.last_drift,
            problem,
        }
    }

    /// With `after`, it also lists the operation's later events.
    pub fn operation(&self, operation: &Operation, after: Option<EventId>) -> OperationStatus {
        let ended = operation.stage == Stage::Ended;
        let services = || operation.services().filter_map(|name| self.fleet.service(name));
        let slot_count =
            services().filter(|service| !service.leaving).map(|s| s.slots.len()).sum::<usize>();
        let to_go = services()
            .filter_map(|s| self.rollout.handovers.progress(s.name()))
            .map(|p| p.slots_to_go)
            .sum();
        let request_waits = self.request_waits(operation);
        let (slot_count, to_go) = if operation.mode.is_upkeep() {
            (operation.targets.len(), request_waits.len())
        } else {
            (slot_count, to_go)
        };
        let events = after.into_iter().flat_map(|after| self.fleet.events_after(after));
        OperationStatus {
            id: operation.id,
            mode: operation.mode,
            plan_id: operation.plan_id,
            targets: operation.subjects(),
            approver: operation.approver.clone(),
            state: operation.state(),
            started_at: operation.started_at,
            ended_at: operation.ended_at,
            done_count: slot_count.saturating_sub(to_go),
            slot_count,
            waits: if ended {
                Vec::new()
            } else if operation.mode.is_upkeep() {
                request_waits.into_iter().take(10).collect()
            } else {
                self.rollout.operation_waits(operation, self.fleet, self.observed)
            },
            failure: operation.failure.clone(),
            cuts: operation.cuts,
            events: events.filter(|event| event.operation == Some(operation.id)).cloned().collect(),
        }
    }
}
