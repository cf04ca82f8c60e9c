//! Runs of jobs and of one-off commands.

use actix_web::HttpResponse;
use actix_web::web::{Data, Json, Path, Query, ReqData};
use planner::authority::{Printed, may_run};
use shared::api::access::Role;
use shared::api::runs::{RunQuery, RunRequest, RunStatus};
use shared::base::ids::ReplicaId;
use shared::wire::Problem;
use transport::http::server::Answer;

use super::{Caller, Shared};

async fn status(shared: &Shared, role: Role, id: ReplicaId) -> Result<RunStatus, Problem> {
    shared
        .fleet
        .read(move |engine, _| {
            Ok(engine.view().run(engine.existing_task(id)?).seen_by(&role, engine.fleet()))
        })
        .await
}

pub async fn begin(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(request): Json<RunRequest>,
) -> Answer<Json<RunStatus>> {
    let (Caller { name, role, .. }, id) = (caller.confirmed(&shared)?, request.id);
    let begun = shared.fleet.command(move |engine, now| {
        may_run(&role, &request.service)?;
        engine.request_run(request, &name, now)
    });
    begun.await?;
    Ok(Json(status(&shared, caller.into_inner().role, id).await?))
}

pub async fn one(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<ReplicaId>,
) -> Answer<Json<RunStatus>> {
    Ok(Json(status(&shared, caller.into_inner().role, *id).await?))
}

/// Oldest first.
pub async fn list(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Query(query): Query<RunQuery>,
) -> Answer<Json<Vec<RunStatus>>> {
    let role = caller.into_inner().role;
    let runs = shared.fleet.read(move |engine, _| {
        let fleet = engine.fleet();
        let mut tasks: Vec<_> = match &query.service {
            Some(name) => fleet.tasks_of(fleet.existing_service(name)?.name()).collect(),
            None => fleet.tasks().collect(),
        };
        tasks.sort_by_key(|task| (task.created_at, task.number));
        Ok(tasks.into_iter().map(|task| engine.view().run(task).seen_by(&role, fleet)).collect())
    });
    Ok(Json(runs.await?))
}

pub async fn stop(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<ReplicaId>,
) -> Answer<HttpResponse> {
    let (Caller { name, role, .. }, id) = (caller.into_inner(), *id);
    let stopped = shared.fleet.command(move |engine, now| {
        may_run(&role, &engine.existing_task(id)?.service)?;
        engine.stop_run(id, &name, now);
        Ok(())
    });
    stopped.await?;
    Ok(HttpResponse::NoContent().finish())
}
