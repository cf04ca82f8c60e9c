//! The fleet as a whole: its status, its proxies, and whether it changes by itself.

use actix_web::web::{self, Data, Json, ReqData};
use planner::authority::Printed;
use shared::api::requests::{Frozen, Resumed};
use shared::api::status::Status;
use shared::base::ids::{FleetName, NodeName};
use shared::base::proxy_text::FileKind;
use shared::wire::proxy::{ProxyDiff, WireRender};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{
    FreezeFleet, GetProxyConfig, GetStatus, ListProxyDiffs, NameFleet, ResumeFleet, Who,
};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(GetStatus, status),
        handle(ListProxyDiffs, proxy_diffs),
        handle(GetProxyConfig, proxy_config),
        handle(NameFleet, name),
        handle(FreezeFleet, freeze),
        handle(ResumeFleet, resume),
    ]
}

async fn status(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<Json<Status>> {
    let role = caller.into_inner().role;
    let mut status =
        api.fleet.read(move |engine, _| Ok(engine.status().seen_by(&role, engine.fleet()))).await?;
    api.coordinators.describe(&mut status);
    Ok(Json(status))
}

async fn name(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: web::Path<FleetName>,
) -> Answer<NoContent> {
    api.fleet.name_fleet(name.into_inner(), caller.into_inner().name).await?;
    Ok(NoContent)
}

async fn freeze(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<Json<Frozen>> {
    Ok(Json(api.fleet.freeze(caller.into_inner().name).await?))
}

async fn resume(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<Json<Resumed>> {
    Ok(Json(api.fleet.resume(caller.into_inner().name).await?))
}

async fn proxy_diffs(api: Data<ApiState>) -> Answer<Json<Vec<ProxyDiff>>> {
    Ok(Json(api.fleet.read(|engine, _| Ok(engine.proxy_diffs())).await?))
}

/// Without the text of certificates, which holds their keys.
async fn proxy_config(api: Data<ApiState>, name: web::Path<NodeName>) -> Answer<Json<WireRender>> {
    let render = api.fleet.read(move |engine, _| engine.applied_render(&name)).await?;
    let mut files = WireRender::new(&render, None);
    for file in files.files.iter_mut().filter(|file| file.name.kind() == FileKind::Certificate) {
        file.text = None;
    }
    Ok(Json(files))
}
