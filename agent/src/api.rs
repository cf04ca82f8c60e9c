//! What the agent's routes share, and those that only look.

use std::path::PathBuf;
use std::sync::Arc;

use actix::{Addr, MailboxError};
use actix_web::web::{Data, Json, Path, Query};
use actix_web::{HttpRequest, HttpResponse};
use files::blobs::Blobs;
use shared::base::digest::Digest;
use shared::base::ids::FleetId;
use shared::base::units::Period;
use shared::haproxy::render::Render;
use shared::wire::node::{ReportVersion, StateQuery};
use shared::wire::proxy::WireRender;
use shared::wire::replica::WantedSet;
use shared::wire::snapshot::KeptSnapshot;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;
use tokio::time::Instant;
use transport::http::server::Answer;
use transport::pki::identity::Identity;

use crate::manual::ManualMode;
use crate::proxy::{GetRender, Proxy};
use crate::replicas::Replicas;
use crate::reports::Reporter;

const LONGEST_WAIT: Period = Period::seconds(60);

#[derive(Clone)]
pub struct Shared {
    pub reporter: Reporter,
    pub manual_mode: ManualMode,
    pub replicas: Addr<Replicas>,
    pub proxy: crate::proxy::ProxySlot,
    /// The set in force.
    pub wanted: watch::Receiver<Option<Arc<WantedSet>>>,
    pub blobs: Blobs,
    pub exec: crate::exec::Sessions,
    pub dir: PathBuf,
    pub fleet: FleetId,
    pub trust: crate::trust::Trust,
    /// By when the coordinator will have asked for the state again, if it still watches this node.
    pub next_call: watch::Sender<Instant>,
}

pub fn stopping(error: MailboxError) -> Problem {
    Problem::new(ProblemCode::Unavailable, error)
}

impl Shared {
    pub fn proxy(&self) -> Result<&Addr<Proxy>, Problem> {
        self.proxy.get()
    }

    pub async fn render(&self) -> Result<Arc<Render>, Problem> {
        let render = self.proxy()?.send(GetRender).await.map_err(stopping)?;
        render.ok_or_else(|| Problem::new(ProblemCode::NotFound, "the proxy has no render yet"))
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
        shared.trust.note_coordinators(query.coordinators());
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

pub async fn get_blob(shared: Data<Shared>, digest: Path<Digest>) -> Answer<HttpResponse> {
    let (_, chunks) = files::blobs::chunks(&shared.blobs.path(*digest)).await.map_err(|why| {
        Problem::new(
            ProblemCode::NotFound,
            format_args!("cannot read artifact {}: {why}", digest.short()),
        )
    })?;
    Ok(HttpResponse::Ok().streaming(chunks))
}

pub async fn recovery_snapshot(shared: Data<Shared>) -> Answer<Json<KeptSnapshot>> {
    let wanted = crate::replicas::stored_wanted_set(&shared.dir).unwrap_or_default();
    let recovery_snapshot = wanted.and_then(|wanted| wanted.recovery_snapshot);
    Ok(Json(KeptSnapshot { recovery_snapshot, revocations: shared.trust.revocations() }))
}

pub async fn render(shared: Data<Shared>) -> Answer<Json<WireRender>> {
    Ok(Json(WireRender::new(&*shared.render().await?, None)))
}
