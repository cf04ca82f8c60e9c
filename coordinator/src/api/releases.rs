//! A service's past revisions, and promoting its canary.

use actix_web::web::{Data, Json, Path, ReqData};
use planner::authority::may_run;
use shared::ids::{EventId, ServiceName};
use shared::release::RevisionStatus;
use shared::status::OperationStatus;
use transport::server::Answer;

use super::{Caller, Shared};

/// It shows definitions, as a plan does, so it is for those who may plan the service.
pub async fn history(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
) -> Answer<Json<Vec<RevisionStatus>>> {
    may_run(&caller.role, &name)?;
    Ok(Json(shared.fleet.read(move |engine, _| engine.fleet().history_of(&name)).await?))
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
