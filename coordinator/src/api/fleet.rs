//! The fleet as a whole: its status, its proxies, and whether it changes by itself.

use actix_web::web::{self, Data, Json, ReqData};
use planner::authority::Printed;
use shared::api::requests::{Frozen, Resumed};
use shared::api::status::Status;
use shared::base::ids::NodeName;
use shared::base::proxy_text::FileKind;
use shared::wire::proxy::{ProxyDiff, WireRender};
use transport::http::server::Answer;

use super::{Caller, Shared};

pub async fn status(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Status>> {
    let role = caller.into_inner().role;
    let mut status = shared
        .fleet
        .read(move |engine, _| Ok(engine.status().seen_by(&role, engine.fleet())))
        .await?;
    shared.council.describe(&mut status);
    Ok(Json(status))
}

pub async fn freeze(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Frozen>> {
    let who = caller.into_inner().name;
    let was_frozen = shared
        .fleet
        .command(|engine, now| {
            engine.audit(&who, "freeze".into(), None, now);
            Ok(engine.set_frozen(Some(who), now))
        })
        .await?;
    Ok(Json(Frozen { was_frozen }))
}

pub async fn resume(shared: Data<Shared>, caller: ReqData<Caller>) -> Answer<Json<Resumed>> {
    let who = caller.into_inner().name;
    let resumed = shared.fleet.command(move |engine, now| {
        engine.refuse_on_hold()?;
        engine.audit(&who, "resume".into(), None, now);
        Ok(Resumed {
            brake: engine.lift_brake(),
            was_frozen: engine.set_frozen(None, now),
            groups: engine.resume_reboots(),
        })
    });
    Ok(Json(resumed.await?))
}

pub async fn proxy_diffs(shared: Data<Shared>) -> Answer<Json<Vec<ProxyDiff>>> {
    Ok(Json(shared.fleet.read(|engine, _| Ok(engine.proxy_diffs())).await?))
}

/// Without the text of certificates, which holds their keys.
pub async fn proxy_config(
    shared: Data<Shared>,
    name: web::Path<NodeName>,
) -> Answer<Json<WireRender>> {
    let render = shared.fleet.read(move |engine, _| engine.applied_render(&name)).await?;
    let mut files = WireRender::new(&render, None);
    for file in files.files.iter_mut().filter(|file| file.name.kind() == FileKind::Certificate) {
        file.text = None;
    }
    Ok(Json(files))
}
