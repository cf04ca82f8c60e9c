//! A service's past revisions, and promoting its canary.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::status::{OperationStatus, RevisionStatus};
use shared::base::ids::{EventId, ServiceName};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{GetServiceHistory, PromoteCanary, Who};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetServiceHistory, history), handle(PromoteCanary, promote)]
}

/// It shows definitions, as a plan does, so it is for those who may plan the service.
async fn history(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
) -> Answer<Json<Vec<RevisionStatus>>> {
    let name = api.fleet.own_service(caller.role.clone(), name.into_inner()).await?;
    Ok(Json(
        api.fleet
            .read(move |engine, _| planner::proposal::history::history_of(engine.fleet(), &name))
            .await?,
    ))
}

async fn promote(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<ServiceName>,
) -> Answer<Json<OperationStatus>> {
    let name = api.fleet.own_service(caller.role.clone(), name.into_inner()).await?;
    let who = caller.into_inner().name;
    let id = api.fleet.promote(name, who).await?;
    Ok(Json(api.fleet.read(move |engine, _| engine.operation(id, EventId(0))).await?))
}
