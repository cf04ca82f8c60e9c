//! The coordinator's HTTP routes.

mod access;
mod changes;
mod explaining;
mod joining;
mod logs;
mod metrics;

use std::sync::Arc;

use access::Caller;
pub use access::admit;

use actix_web::web::{self, Data, Json, ReqData, ServiceConfig};
use shared::ids::NodeName;
use shared::proxy::FileKind;
use shared::status::{ProxyDiff, Status};
use shared::units::Size;
use shared::wire::api::Resumed;
use shared::wire::proxy::WireRender;
use transport::blobs::Blobs;
use transport::ca::Authority;
use transport::identity::Credential;
use transport::server::{Answer, json_limit};

use crate::fleet_actor::FleetHandle;

/// For the routes that nodes, and would-be nodes, call.
const SMALL_BODY: Size = Size(16 << 10);

#[derive(Clone)]
pub struct Shared {
    pub fleet: FleetHandle,
    pub authority: Arc<Authority>,
    pub credential: Arc<Credential>,
    pub blobs: Blobs,
}

pub fn routes(routes: &mut ServiceConfig, shared: &Shared) {
    let small = |path| web::resource(path).app_data(json_limit(SMALL_BODY));
    routes
        .app_data(Data::new(shared.clone()))
        .route("/healthz", web::get().to(async || "ok\n"))
        .route("/metrics", web::get().to(metrics::serve))
        .route("/v1/status", web::get().to(status))
        .route("/v1/plans", web::post().to(changes::plan))
        .route("/v1/plans/check", web::post().to(changes::check))
        .route("/v1/operations", web::post().to(changes::submit))
        .route("/v1/operations", web::get().to(changes::list))
        .route("/v1/operations/{id}/abort", web::post().to(changes::abort))
        .route("/v1/operations/{id}/pause", web::post().to(changes::pause))
        .route("/v1/operations/{id}/resume", web::post().to(changes::resume))
        .route("/v1/freeze", web::post().to(freeze))
        .route("/v1/resume", web::post().to(resume))
        .route("/v1/why", web::get().to(explaining::why))
        .route("/v1/plans/loss", web::post().to(explaining::loss))
        .route("/v1/events", web::get().to(changes::events))
        .route("/v1/operations/{id}", web::get().to(changes::watch))
        .route("/v1/operations/{id}/plan", web::get().to(changes::stored_plan))
        .route("/v1/blobs/{digest}", web::head().to(changes::has_blob))
        .route("/v1/blobs/{digest}", web::put().to(changes::put_blob))
        .route("/v1/services/{name}/logs", web::get().to(logs::of_service))
        .route("/v1/proxies/diff", web::get().to(proxy_diffs))
        .route("/v1/proxies/{name}/config", web::get().to(proxy_config))
        .route("/v1/audit", web::get().to(access::audit_log))
        .route("/v1/access-tokens/{name}", web::delete().to(access::revoke))
        .service(small("/v1/access-tokens").get(access::list).post(access::create))
        .service(small("/v1/tokens").post(joining::create_token))
        .service(small("/v1/join").post(joining::join))
        .service(small("/v1/hello").post(joining::hello));
}

async fn status(shared: Data<Shared>) -> Answer<Json<Status>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.status())).await?))
}

async fn freeze(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<serde_json::Value>> {
    let who = caller.into_inner().name;
    let was_frozen = shared
        .fleet
        .command(|engine, now| {
            engine.audit(&who, "freeze".into(), None, now);
            Ok(engine.set_frozen(Some(who), now))
        })
        .await?;
    Ok(Json(serde_json::json!({ "was_frozen": was_frozen })))
}

async fn resume(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Resumed>> {
    let who = caller.into_inner().name;
    let resumed = shared.fleet.command(move |engine, now| {
        engine.audit(&who, "resume".into(), None, now);
        Ok(Resumed {
            brake: engine.lift_brake(),
            was_frozen: engine.set_frozen(None, now),
            groups: engine.resume_reboots(),
        })
    });
    Ok(Json(resumed.await?))
}

async fn proxy_diffs(shared: Data<Shared>) -> Answer<Json<Vec<ProxyDiff>>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.proxy_diffs())).await?))
}

/// Without the text of certificates, which holds their keys.
async fn proxy_config(shared: Data<Shared>, name: web::Path<NodeName>) -> Answer<Json<WireRender>> {
    let render = shared.fleet.read(move |engine, _| engine.applied_render(&name)).await?;
    let mut files = WireRender::new(&render, None);
    for file in files.files.iter_mut().filter(|file| file.name.kind() == FileKind::Certificate) {
        file.text = None;
    }
    Ok(Json(files))
}
