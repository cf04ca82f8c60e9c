//! The way in to the views, and the status of the whole fleet.

use std::sync::Arc;

use shared::api::backups::BackupStatus;
use shared::api::certificates::CertificateStatus;
use shared::api::explanation::Explanation;
use shared::api::runs::RunStatus;
use shared::api::status::{OperationStatus, ReplicaState, ServiceStatus, Status};
use shared::base::ids::{EventId, ServiceName, Slot};
use shared::base::units::Now;
use shared::haproxy::render::RenderFormat;
use shared::wire::Problem;
use shared::wire::logs::LogQuery;
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::observed::Observed;
use state::records::{AcmeHost, Node, Operation, Replica, Task};

use super::certificates::{self, certificate_statuses, certificate_warnings};
use super::explain;
use super::nodes::{node_status, proxy_status};
use super::operations::operation_status;
use super::runs::{job_statuses, run_status};
use super::services::{is_written_off, service_status};
use super::sources::{self, LogSource};
use super::upkeep::group_statuses;
use super::volumes::{backup_status, volume_status};
use crate::controllers::groups::GroupController;
use crate::rollout::Rollout;

/// What the views read. Its methods are all that can be asked of them.
pub struct View<'a> {
    pub fleet: &'a Fleet,
    pub observed: &'a Observed,
    pub rollout: &'a Rollout,
    pub groups: &'a GroupController,
    pub now: Now,
}

impl View<'_> {
    pub fn status(&self, warnings: Vec<String>) -> Status {
        fleet_status(self, warnings)
    }

    pub fn why(&self, name: &str) -> Result<Explanation, Problem> {
        explain::why(self, name)
    }

    pub fn operation(&self, operation: &Operation, after: Option<EventId>) -> OperationStatus {
        operation_status(self, operation, after)
    }

    pub fn run(&self, task: &Task) -> RunStatus {
        run_status(self.fleet, self.observed, task)
    }

    pub fn backups(&self) -> Vec<BackupStatus> {
        self.fleet
            .scheduled_backups()
            .map(|it| backup_status(self.fleet, self.observed, it, self.now))
            .collect()
    }

    pub fn certificates(&self) -> Vec<CertificateStatus> {
        certificate_statuses(self)
    }

    pub fn automatic_certificate(&self, record: &AcmeHost) -> CertificateStatus {
        certificates::automatic_certificate(self, record)
    }

    pub fn log_sources(&self, name: &ServiceName, query: LogQuery) -> Vec<LogSource> {
        sources::log_sources(self.fleet, name, query)
    }

    pub fn nodes_with_logs(&self) -> Vec<Arc<Node>> {
        sources::nodes_with_logs(self.fleet, self.observed)
    }

    pub fn check_log_query(&self, name: &ServiceName, query: LogQuery) -> Result<(), Problem> {
        sources::check_log_query(self.fleet, name, query)
    }

    pub fn replica_to_enter(
        &self,
        name: &ServiceName,
        slot: Option<Slot>,
    ) -> Result<LogSource, Problem> {
        sources::replica_to_enter(self.fleet, self.observed, name, slot)
    }
}

fn fleet_status(view: &View, mut warnings: Vec<String>) -> Status {
    let members: Vec<_> = view.fleet.nodes_by_name().collect();
    let edges = members.iter().filter(|node| {
        let is_local = view.fleet.local_ports_on(node.id).next().is_some();
        node.has_role(NodeRole::Edge) || (is_local && !view.observed.node(node.id).lost)
    });
    let proxies: Vec<_> = edges.map(|node| proxy_status(view, node)).collect();
    let services: Vec<_> = view
        .fleet
        .services()
        .filter(|service| service.spec.job.is_none())
        .map(|service| service_status(view, service))
        .collect();
    let operations: Vec<_> =
        view.fleet.running_operations().map(|op| operation_status(view, op, None)).collect();
    let settled = |service: &ServiceStatus| {
        let answering = |r: &Replica| {
            view.observed.node(r.node).silence.is_none()
                || is_written_off(view.fleet, view.observed, r)
        };
        service.replicas.len() == service.wanted
            && service.waits.is_empty()
            && service.replicas.iter().all(|replica| replica.state == ReplicaState::Serving)
            && view.fleet.replicas_of(service.stored_name()).all(answering)
    };
    let is_steady = view.fleet.active_upkeeps().next().is_none()
        && view.fleet.groups().all(|group| group.launch.is_none() && group.to_terminate.is_empty());
    let manual = members.iter().map(|node| (node, view.observed.node(node.id)));
    let manual = manual.filter(|(_, seen)| seen.manual().is_some());
    warnings.extend(manual.filter_map(|(node, seen)| seen.trouble(&node.name)));
    let converged = operations.is_empty()
        && is_steady
        && warnings.is_empty()
        && services.iter().all(settled)
        && proxies.iter().all(|proxy| proxy.in_sync);
    let brake = view.observed.brake.cause().map(|cause| cause.to_string());
    warnings.extend(fleet_warnings(view.fleet, brake.as_deref()));
    warnings.extend(crate::operations::rotation::warnings(view.fleet));
    warnings.extend(super::risks::warnings(view.fleet, view.observed));
    let certificates = certificate_statuses(view);
    warnings.extend(certificate_warnings(view.now, &certificates));
    let volumes: Vec<_> =
        view.fleet.volumes().map(|it| volume_status(view.fleet, view.observed, it)).collect();
    let backups = view.backups();
    warnings.extend(super::volumes::warnings(&volumes, &backups));
    Status {
        leader: None,
        coordinators: Vec::new(),
        fleet: view.fleet.counters().fleet,
        fleet_name: view.fleet.settings().name.clone(),
        converged,
        brake,
        mesh: view.fleet.settings().mesh.map(|it| it.network),
        frozen: view.fleet.settings().frozen.is_some(),
        hold: view.fleet.hold().map(|hold| hold.cause.to_string()),
        jobs: job_statuses(view.fleet, view.observed),
        groups: group_statuses(view),
        volumes,
        backups,
        nodes: members.iter().map(|node| node_status(view, node)).collect(),
        services,
        proxies,
        certificates,
        operations,
        warnings,
    }
}

/// Of the brake, a freeze, and proxies that are yet to be upgraded.
fn fleet_warnings(fleet: &Fleet, brake: Option<&str>) -> Vec<String> {
    let mut warnings = Vec::new();
    warnings.extend(brake.map(|cause| {
        format!(
            "the brake holds all automatic moves, because {cause}. It lifts \
                 by itself, or with `tidewall resume`"
        )
    }));
    let frozen = fleet.settings().frozen.as_ref();
    warnings.extend(frozen.map(|(who, at)| {
        format!("{who} froze the fleet at {at}; nothing changes by itself until `tidewall resume`")
    }));
    if fleet.settings().render_format < RenderFormat::default() {
        warnings.push("the proxies have an earlier release's configuration, under which a reload can fail requests. Once every agent is upgraded, run `tidewall proxy upgrade`".into());
    }
    warnings
}
