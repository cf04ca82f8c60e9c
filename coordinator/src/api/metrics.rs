//! The fleet's status, as OpenMetrics.

use std::collections::BTreeMap;

use actix_web::HttpResponse;
use actix_web::web::Data;
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::{
    NodeState, NodeStatus, OperationState, ProxyStatus, ReplicaState, Status,
};
use shared::base::ids::ServiceName;
use shared::base::text::joined;
use shared::base::units::Timestamp;
use state::fleet::disruptions::{Disruption, Disruptions};
use transport::http::handlers::{Handled, handle};
use transport::http::metrics::{Labels, MetricsPage, RequestCounts};
use transport::http::server::Answer;
use transport::routes::coordinator::{GetMetrics, Who};

use super::ApiState;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetMetrics, serve)]
}

async fn serve(api: Data<ApiState>, requests: Data<RequestCounts>) -> Answer<HttpResponse> {
    let read = api.fleet.read(|engine, _| {
        let fleet = engine.fleet();
        let failed =
            fleet.operations().filter(|operation| operation.state() == OperationState::Failed);
        let last_failure = failed.filter_map(|operation| operation.ended_at).max();
        Ok((engine.status(), engine.disruptions().clone(), last_failure, engine.cannot_store()))
    });
    let (mut status, disruptions, last_failure, cannot_store) = read.await?;
    api.coordinators.describe(&mut status);
    let mut page = MetricsPage::of_daemon(&requests, &api.blobs);
    page.value("store_failing", "Whether the last commit failed", cannot_store);
    fleet(&mut page, &status, last_failure);
    services(&mut page, &status, &disruptions);
    nodes(&mut page, &status);
    groups(&mut page, &status);
    edges(&mut page, &status);
    copies(&mut page, &status);
    page.response()
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

fn fleet(page: &mut MetricsPage, status: &Status, last_failure: Option<Timestamp>) {
    page.value("converged", "Whether the fleet is as it should be", status.converged);
    page.value(
        "holding",
        "Whether the coordinator holds, and gives no orders",
        status.hold.is_some(),
    );
    let is_up = |it: &CoordinatorStatus| {
        (label("coordinator", &it.name), f64::from(it.state != CoordinatorState::Down))
    };
    page.gauge(
        "coordinator_up",
        "Whether it leads or stands by",
        status.coordinators.iter().map(is_up),
    );
    page.value("frozen", "Whether automatic change is frozen", status.frozen);
    page.value("brake_engaged", "Whether the brake holds automatic moves", status.brake.is_some());
    page.value(
        "operations_running",
        "Operations that have not ended",
        status.operations.len() as f64,
    );
    page.value(
        "last_failed_operation_timestamp_seconds",
        "When an operation last failed or was aborted, or 0",
        last_failure.unwrap_or_default().unix_seconds() as f64,
    );
}

fn services(page: &mut MetricsPage, status: &Status, disruptions: &Disruptions) {
    use ReplicaState::{Draining, Failed, Pending, Serving, Starting, Stopping, Unhealthy};
    let services =
        || status.services.iter().map(|service| (label("service", service.stored_name()), service));
    let wanted = services().map(|(labels, service)| (labels, service.wanted as f64));
    page.gauge("service_replicas_wanted", "Replicas that a service should have", wanted);
    let by_state = services().flat_map(|(labels, service)| {
        [Pending, Starting, Serving, Unhealthy, Draining, Stopping, Failed].map(|state| {
            let count = service.replicas.iter().filter(|replica| replica.state == state).count();
            ([labels.clone(), label("state", state)].concat(), count as f64)
        })
    });
    page.gauge("service_replicas", "A service's replicas, by state", by_state);

    // Each starts at 0, or `increase` would miss the first.
    let mut counter = |name, help, disruption: fn(ServiceName) -> Disruption| {
        let counts = services().map(|(labels, service)| {
            (labels, disruptions.count(&disruption(service.stored_name().clone())))
        });
        page.counter(name, help, counts);
    };
    counter(
        "drains_expired",
        "Replicas stopped with requests that outlived `drain`",
        Disruption::DrainExpired,
    );
    counter(
        "replica_failures",
        "Crashes, failed starts and failed health checks",
        Disruption::Failure,
    );
    counter(
        "persistent_stops",
        "Serving replicas stopped ahead of their successors",
        Disruption::PersistentStop,
    );
    page.counter(
        "forced_operations",
        "Plans carried out with --force",
        [(vec![], disruptions.count(&Disruption::Forced))],
    );
}

fn nodes(page: &mut MetricsPage, status: &Status) {
    let mut gauge = |name, help, value: fn(&NodeStatus) -> f64| {
        page.gauge(
            name,
            help,
            status.nodes.iter().map(|node| (label("node", &node.name), value(node))),
        );
    };
    gauge("node_lost", "Whether a node is lost", |node| (node.state == NodeState::Lost).into());
    gauge("node_manual", "Whether an administrator drives a node", |node| {
        node.manual.is_some().into()
    });
    gauge("node_capacity_cpus", "A node's CPUs", |node| node.capacity.cpu.0 as f64 / 1000.0);
    gauge("node_reserved_cpus", "CPUs that its replicas reserve", |node| {
        node.reserved.cpu.0 as f64 / 1000.0
    });
    gauge("node_capacity_bytes", "A node's memory", |node| node.capacity.memory.0 as f64);
    gauge("node_reserved_bytes", "Memory that its replicas reserve", |node| {
        node.reserved.memory.0 as f64
    });
}

/// A time that has never been is 0.
fn copies(page: &mut MetricsPage, status: &Status) {
    let seconds = |at: Option<Timestamp>| at.map_or(0.0, |at| at.unix_seconds() as f64);
    let volumes = || status.volumes.iter().map(|it| (label("volume", &it.name), it));
    page.gauge(
        "volume_last_backup_timestamp_seconds",
        "The instant of the volume's last good backup",
        volumes()
            .filter(|(_, it)| it.needs_backup)
            .map(|(labels, it)| (labels, seconds(it.last_backup_at))),
    );
    page.gauge(
        "volume_missing_standbys",
        "Complete standby copies that the volume lacks",
        volumes().map(|(labels, it)| (labels, it.missing_standby_count)),
    );
    let standbys = || {
        volumes().flat_map(|(labels, volume)| {
            volume
                .standbys
                .iter()
                .map(move |it| ([labels.clone(), label("node", &it.node)].concat(), it))
        })
    };
    page.gauge(
        "volume_standby_timestamp_seconds",
        "The instant of a standby's complete copy",
        standbys().map(|(labels, it)| (labels, seconds(it.copied_at))),
    );
    page.gauge(
        "volume_standby_failing",
        "Whether a standby gets no new copy",
        standbys().map(|(labels, it)| (labels, f64::from(it.problem.is_some()))),
    );
    let backups = || status.backups.iter().map(|it| (label("subject", &it.subject), it));
    page.gauge(
        "backup_failing",
        "Whether the last backup, its trial restore or its pruning failed",
        backups().map(|(labels, it)| {
            let is_unpruned = it.last_good.as_ref().is_some_and(|it| it.prune_problem.is_some());
            (labels, f64::from(it.failure.is_some() || is_unpruned))
        }),
    );
    page.gauge(
        "backup_due_timestamp_seconds",
        "The first time of its schedule after the last good backup",
        backups().filter_map(|(labels, it)| Some((labels, seconds(Some(it.due_at?))))),
    );
    page.gauge(
        "backup_last_trial_timestamp_seconds",
        "When a backup was last restored on trial",
        backups().map(|(labels, it)| (labels, seconds(it.last_trial_at))),
    );
}

fn groups(page: &mut MetricsPage, status: &Status) {
    let mut count = |name, help, by: fn(&NodeStatus) -> Labels| {
        let nodes =
            status.nodes.iter().map(|node| ([label("group", &node.group), by(node)].concat(), 1));
        page.gauge(name, help, nodes);
    };
    count("nodes", "Nodes, by state", |node| label("state", node.state));
    count("nodes_by_verdict", "Nodes, by what scale-down makes of them", |node| {
        label("verdict", node.upkeep.verdict)
    });
    count("nodes_by_upkeep", "Nodes, by how far they are on their way out, and why", |node| {
        [
            label("state", node.upkeep.upkeep_state),
            label("reason", joined(node.upkeep.upkeep_reason, "")),
        ]
        .concat()
    });
    let desired = status
        .groups
        .iter()
        .filter_map(|group| Some((label("group", &group.name), group.desired?)));
    page.gauge("group_desired_nodes", "The size that the group's provider keeps", desired);
}

fn edges(page: &mut MetricsPage, status: &Status) {
    let mut gauge = |name, help, value: fn(&ProxyStatus) -> bool| {
        page.gauge(
            name,
            help,
            status.proxies.iter().map(|proxy| (label("node", &proxy.name), value(proxy))),
        );
    };
    gauge("proxy_in_sync", "Whether a proxy holds the render that it should", |proxy| {
        proxy.in_sync
    });
    gauge("proxy_in_service", "Whether an edge asks for traffic", |proxy| proxy.in_service);
    // Where a host has several, the first to expire is the one that matters.
    let mut expiries = BTreeMap::new();
    for certificate in &status.certificates {
        if let Some((host, at)) = certificate.hosts.first().zip(certificate.expires_at) {
            expiries.entry(host).and_modify(|first| *first = at.min(*first)).or_insert(at);
        }
    }
    let expiries =
        expiries.iter().map(|(host, at)| (label("host", host), at.unix_seconds() as f64));
    page.gauge(
        "site_certificate_expiry_timestamp_seconds",
        "When a certificate of the edges expires",
        expiries,
    );
}
