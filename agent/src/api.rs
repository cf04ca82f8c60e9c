//! What the agent's HTTP routes do.

use std::fmt::Write;
use std::path::PathBuf;

use actix::{Addr, MailboxError};
use actix_web::web::{self, Data, Json, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse};
use shared::digest::Digest;
use shared::ids::{FleetId, ReplicaId};
use shared::recovery::Deposited;
use shared::units::Period;
use shared::wire::node::{NodeReport, ReportVersion, StateQuery};
use shared::wire::proxy::{ApplyAck, ApplyRequest, WireRender};
use shared::wire::replica::{LogQuery, ReplicaLog, RunState, WantedSet};
use shared::wire::{Fence, Problem, ProblemCode};
use tokio::sync::watch;
use tokio::time::Instant;
use transport::blobs::Blobs;
use transport::identity::Identity;
use transport::server::Answer;

use crate::proxy::{Apply, GetRender, Proxy};
use crate::replicas::{BlobStored, Replicas, Want, replica_dir};
use crate::reports::Reporter;

/// No artifact may take the room that the ballast gives up.
const RESERVE: shared::units::Size = shared::units::Size(1 << 20);
const LONGEST_WAIT: Period = Period::seconds(60);

#[derive(Clone)]
pub struct Shared {
    pub reporter: Reporter,
    pub replicas: Addr<Replicas>,
    pub proxy: Option<Addr<Proxy>>,
    pub blobs: Blobs,
    pub dir: PathBuf,
    pub fleet: FleetId,
    pub trust: crate::trust::Trust,
    /// By when the coordinator will have asked for the state again, if it still watches this node.
    pub next_call: watch::Sender<Instant>,
}

fn stopping(error: MailboxError) -> Problem {
    Problem::new(ProblemCode::Unavailable, error)
}

impl Shared {
    fn proxy(&self) -> Result<&Addr<Proxy>, Problem> {
        self.proxy
            .as_ref()
            .ok_or_else(|| Problem::new(ProblemCode::NotFound, "this node runs no proxy"))
    }

    fn check_fleet(&self, fence: Fence) -> Result<(), Problem> {
        if fence.fleet == self.fleet {
            return Ok(());
        }
        let detail = format_args!("the node is in fleet {}, not {}", self.fleet, fence.fleet);
        Err(Problem::new(ProblemCode::StaleFence, detail))
    }
}

pub async fn state(
    shared: Data<Shared>,
    request: HttpRequest,
    Query(query): Query<StateQuery>,
) -> HttpResponse {
    let wait = query.wait.unwrap_or_default().min(LONGEST_WAIT).duration();
    if request.conn_data() == Some(&Identity::Coordinator) && !wait.is_zero() {
        shared.next_call.send_replace(Instant::now() + wait + wait / 2);
        query.coordinator.into_iter().for_each(|address| shared.trust.note_coordinator(address));
    }
    let Some((boot, sequence)) = query.boot.zip(query.sequence) else {
        return HttpResponse::Ok().json(shared.reporter.current());
    };
    match tokio::time::timeout(wait, shared.reporter.next_after(ReportVersion { boot, sequence }))
        .await
    {
        Ok(report) => HttpResponse::Ok().json(report),
        Err(_) => HttpResponse::NotModified().finish(),
    }
}

pub async fn put_replicas(
    shared: Data<Shared>,
    Json(wanted): Json<WantedSet>,
) -> Answer<Json<NodeReport>> {
    shared.check_fleet(wanted.fence)?;
    shared.trust.revoke(&wanted.revocations)?;
    shared.replicas.send(Want(wanted)).await.map_err(stopping)??;
    Ok(Json(shared.reporter.current()))
}

pub async fn put_blob(
    shared: Data<Shared>,
    digest: Path<Digest>,
    body: Payload,
) -> Answer<HttpResponse> {
    shared.blobs.receive(*digest, body, RESERVE).await?;
    shared.replicas.send(BlobStored).await.map_err(stopping)?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn get_blob(shared: Data<Shared>, digest: Path<Digest>) -> Answer<HttpResponse> {
    let (_, chunks) =
        transport::blobs::chunks(&shared.blobs.path(*digest)).await.map_err(|why| {
            Problem::new(
                ProblemCode::NotFound,
                format_args!("cannot read artifact {}: {why}", digest.short()),
            )
        })?;
    Ok(HttpResponse::Ok().streaming(chunks))
}

pub async fn deposit(shared: Data<Shared>) -> Answer<Json<Deposited>> {
    let wanted = crate::replicas::stored_wanted_set(&shared.dir).unwrap_or_default();
    let deposit = wanted.and_then(|wanted| wanted.deposit);
    Ok(Json(Deposited { deposit, revocations: shared.trust.revocations() }))
}

pub async fn logs(
    shared: Data<Shared>,
    id: Path<ReplicaId>,
    Query(query): Query<LogQuery>,
) -> Answer<Json<ReplicaLog>> {
    if shared.reporter.current().workloads.replica(*id).is_none() {
        return Err(Problem::new(
            ProblemCode::NotFound,
            format_args!("the node has no replica {id}"),
        )
        .into());
    }
    let dir = replica_dir(&shared.dir, *id);
    let lines = web::block(move || crate::keeper::log::tail(&dir, query.line_count())).await;
    Ok(Json(ReplicaLog {
        lines: lines.map_err(|error| Problem::new(ProblemCode::Internal, error))?,
    }))
}

pub async fn apply(
    shared: Data<Shared>,
    Json(request): Json<ApplyRequest>,
) -> Answer<Json<ApplyAck>> {
    shared.check_fleet(request.fence)?;
    let outcome = shared.proxy()?.send(Apply(request)).await.map_err(stopping)??;
    Ok(Json(ApplyAck { outcome, report: shared.reporter.current() }))
}

pub async fn render(shared: Data<Shared>) -> Answer<Json<WireRender>> {
    let render = shared.proxy()?.send(GetRender).await.map_err(stopping)?;
    let render =
        render.ok_or_else(|| Problem::new(ProblemCode::NotFound, "the proxy has no render yet"))?;
    Ok(Json(WireRender::new(&render, None)))
}

/// In Prometheus's text format.
pub async fn metrics(shared: Data<Shared>) -> HttpResponse {
    let report = shared.reporter.current();
    let replicas = &report.workloads.replicas;
    let ready = replicas.iter().filter(|replica| replica.state == RunState::Ready).count();
    let mut series = vec![
        ("replicas", "gauge", "Replicas on this node.", replicas.len() as u64),
        ("replicas_ready", "gauge", "Replicas that pass their check.", ready as u64),
    ];
    if let Some(proxy) = &report.proxy {
        series.extend([
            (
                "proxy_up",
                "gauge",
                "Whether HAProxy has a worker that answers.",
                proxy.basis.worker.is_some().into(),
            ),
            (
                "proxy_reloads_total",
                "counter",
                "Reloads since the node joined.",
                proxy.reload_count,
            ),
            ("proxy_drift_total", "counter", "Times that drift was found.", proxy.drift_count),
            (
                "proxy_lingering_servers",
                "gauge",
                "Removed servers still reachable.",
                proxy.lingering.len() as u64,
            ),
        ]);
    }
    let mut text = String::new();
    for (name, kind, help, value) in series {
        let name = format!("tidewall_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
    }
    HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(text)
}
