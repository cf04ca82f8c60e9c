//! Runs of jobs and of one-off commands.

use actix_web::web::{Data, Json, Path, Query, ReqData};
use planner::authority::Printed;
use shared::api::access::Role;
use shared::api::runs::{RunQuery, RunRequest, RunStatus};
use shared::base::ids::ReplicaId;
use shared::wire::Problem;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{BeginRun, GetRun, ListRuns, StopRun, Who};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(BeginRun, begin),
        handle(ListRuns, list),
        handle(GetRun, one),
        handle(StopRun, stop),
    ]
}

async fn status(api: &ApiState, role: Role, id: ReplicaId) -> Result<RunStatus, Problem> {
    api.fleet
        .read(move |engine, _| {
            Ok(engine.view().run(engine.existing_task(id)?).seen_by(&role, engine.fleet()))
        })
        .await
}

async fn begin(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(request): Json<RunRequest>,
) -> Answer<Json<RunStatus>> {
    let (Caller { name, role, .. }, id) = (caller.confirmed(&api)?, request.id);
    api.fleet.begin_run(request, role, name).await?;
    Ok(Json(status(&api, caller.into_inner().role, id).await?))
}

async fn one(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<ReplicaId>,
) -> Answer<Json<RunStatus>> {
    Ok(Json(status(&api, caller.into_inner().role, *id).await?))
}

/// Oldest first.
async fn list(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Query(query): Query<RunQuery>,
) -> Answer<Json<Vec<RunStatus>>> {
    let role = caller.into_inner().role;
    let runs = api.fleet.read(move |engine, _| {
        let fleet = engine.fleet();
        let mut tasks: Vec<_> = match &query.service {
            Some(name) => {
                fleet.tasks_of(fleet.existing_service(&fleet.find_service(name)?)?.name()).collect()
            }
            None => fleet.tasks().collect(),
        };
        tasks.sort_by_key(|task| (task.created_at, task.number));
        Ok(tasks.into_iter().map(|task| engine.view().run(task).seen_by(&role, fleet)).collect())
    });
    Ok(Json(runs.await?))
}

async fn stop(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<ReplicaId>,
) -> Answer<NoContent> {
    let (Caller { name, role, .. }, id) = (caller.into_inner(), *id);
    api.fleet.stop_run(id, role, name).await?;
    Ok(NoContent)
}
