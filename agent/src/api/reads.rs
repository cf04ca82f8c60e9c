//! The routes that only look.

use std::time::Duration;

use actix_web::web::{Data, Json, Path, Query};
use actix_web::{HttpRequest, HttpResponse};
use shared::base::digest::Digest;
use shared::base::units::Period;
use shared::wire::firewall::ReachRequest;
use shared::wire::node::{NodeReport, ReportVersion, StateQuery};
use shared::wire::proxy::WireRender;
use shared::wire::snapshot::KeptSnapshot;
use shared::wire::{Problem, ProblemCode};
use tokio::time::Instant;
use transport::http::server::Answer;
use transport::pki::identity::Identity;
use transport::routes::content::IfChanged;

use super::state::ApiState;
use crate::wanted::stored_wanted_set;

const LONGEST_WAIT: Period = Period::seconds(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn report(
    state: Data<ApiState>,
    request: HttpRequest,
    Query(query): Query<StateQuery>,
) -> IfChanged<NodeReport> {
    let wait = query.wait.unwrap_or_default().min(LONGEST_WAIT).duration();
    if request.conn_data() == Some(&Identity::Coordinator) && !wait.is_zero() {
        state.next_poll.send_replace(Instant::now() + wait + wait / 2);
        state.trust.note_coordinators(query.coordinators());
    }
    let Some((boot, sequence)) = query.boot.zip(query.sequence) else {
        return IfChanged(Some(state.reporter.current()));
    };
    let next = state.reporter.next_after(ReportVersion { boot, sequence });
    IfChanged(tokio::time::timeout(wait, next).await.ok())
}

pub async fn get_blob(state: Data<ApiState>, digest: Path<Digest>) -> Answer<HttpResponse> {
    let (_, chunks) = files::blobs::chunks(&state.blobs.path(*digest)).await.map_err(|why| {
        Problem::new(
            ProblemCode::NotFound,
            format_args!("cannot read artifact {}: {why}", digest.short()),
        )
    })?;
    Ok(HttpResponse::Ok().streaming(chunks))
}

pub async fn recovery_snapshot(state: Data<ApiState>) -> Answer<Json<KeptSnapshot>> {
    let wanted = stored_wanted_set(&state.dir).unwrap_or_default();
    let recovery_snapshot = wanted.and_then(|wanted| wanted.recovery_snapshot);
    Ok(Json(KeptSnapshot { recovery_snapshot, revocations: state.trust.revocations() }))
}

pub async fn render(state: Data<ApiState>) -> Answer<Json<WireRender>> {
    Ok(Json(WireRender::new(&*state.render().await?, None)))
}

pub async fn reach(Json(ReachRequest { address }): Json<ReachRequest>) -> Json<Option<String>> {
    let connected =
        tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::TcpStream::connect(address)).await;
    Json(connected.map_or(Some("timed out".into()), |it| it.err().map(|error| error.to_string())))
}
