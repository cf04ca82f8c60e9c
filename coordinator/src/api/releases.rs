//! A service's past revisions, and promoting its canary.

use actix_web::web::{Data, Json, Path, ReqData};
use planner::authority::may_run;
use shared::api::status::{OperationStatus, RevisionStatus};
use shared::base::ids::{EventId, ServiceName};
use transport::http::server::Answer;

use super::{Caller, Shared};

/// It shows definitions, as a plan does, so it is for those who may plan the service.
pub async fn history(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
) -> Answer<Json<Vec<RevisionStatus>>> {
    may_run(&caller.role, &name)?;
    Ok(Json(
        shared
            .fleet
            .read(move |engine, _| planner::proposal::history::history_of(engine.fleet(), &name))
            .await?,
    ))
}

pub async fn promote(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
) -> Answer<Json<OperationStatus>> {
    may_run(&caller.role, &name)?;
    let who = caller.into_inner().name;
    let id = shared.fleet.command(move |engine, now| engine.promote(&name, &who, now)).await?;
    Ok(Json(shared.fleet.read(move |engine, _| engine.operation(id, EventId(0))).await?))
}
