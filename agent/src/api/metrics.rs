//! The node's metrics, and those of HAProxy's own exporter.

use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Data, Query};
use shared::api::requests::ExporterQuery;
use shared::haproxy::METRICS_SOCKET;
use shared::wire::replica::RunState;
use shared::wire::{Problem, ProblemCode};
use transport::client::{in_flight, root_cause};
use transport::http::metrics::{MetricsPage, RequestCounts, relay};
use transport::http::server::Answer;

use super::state::ApiState;
use crate::layout::proxy_dir;
use crate::proxy::Sockets;

const EXPORTER_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn of_node(state: Data<ApiState>, requests: Data<RequestCounts>) -> Answer<HttpResponse> {
    let report = state.reporter.current();
    let replicas = &report.workloads.replicas;
    let ready = replicas.iter().filter(|replica| replica.state == RunState::Ready).count();
    let failures = replicas.iter().map(|replica| f64::from(replica.failure_count)).sum::<f64>();
    let mut page = MetricsPage::of_daemon(&requests, &state.blobs);
    page.value("replicas", "Replicas on this node", replicas.len() as f64);
    page.value("replicas_ready", "Replicas that pass their check", ready as f64);
    page.value("replicas_failures", "How often the present replicas have failed", failures);
    page.value("manual", "Whether an administrator drives this node", report.host.manual.is_some());
    if let Some(proxy) = &report.proxy {
        page.value(
            "proxy_up",
            "Whether HAProxy has a worker that answers",
            proxy.basis.worker.is_some(),
        );
        page.counter(
            "proxy_reloads",
            "Reloads since the node joined",
            [(vec![], proxy.reload_count)],
        );
        page.counter("proxy_drift", "Times that drift was found", [(vec![], proxy.drift_count)]);
        page.value(
            "proxy_lingering_servers",
            "Removed servers still reachable",
            proxy.lingering.len() as f64,
        );
        page.value(
            "proxy_old_workers",
            "Workers from before a reload",
            proxy.old_worker_pids.len() as f64,
        );
    }
    page.response()
}

/// The exporter listens only on a socket in the proxy's folder, so this is the one way to it.
pub async fn of_haproxy(
    state: Data<ApiState>,
    Query(query): Query<ExporterQuery>,
) -> Answer<HttpResponse> {
    state.proxy()?;
    let unavailable = |cause: &dyn std::fmt::Display| {
        let detail = format_args!(
            "HAProxy's exporter does not answer ({cause}): HAProxy is down, or was built without it"
        );
        Problem::new(ProblemCode::Unavailable, detail)
    };
    let sockets = Sockets::new(&proxy_dir(&state.dir)).map_err(|error| unavailable(&error))?;
    let socket = sockets.path(METRICS_SOCKET);
    let client =
        reqwest::Client::builder().unix_socket(socket).no_proxy().timeout(EXPORTER_TIMEOUT);
    let client = client.tls_certs_only([]).build();
    let scopes: Vec<_> = query.scopes().map(|scope| ("scope", scope)).collect();
    let answer =
        async { in_flight::send(client?.get("http://haproxy/metrics").query(&scopes)).await };
    let answer = answer.await.map_err(|error| unavailable(&root_cause(&error)))?;
    if !answer.status().is_success() {
        let detail = format_args!("HAProxy's exporter answered {}; check `scope`", answer.status());
        return Err(Problem::new(ProblemCode::BadRequest, detail).into());
    }
    Ok(relay(answer))
}
