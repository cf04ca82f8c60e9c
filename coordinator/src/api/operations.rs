//! Watching and steering operations.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path, Query, ReqData};
use planner::authority::Printed;
use shared::api::plan::Plan;
use shared::api::requests::WatchQuery;
use shared::api::status::OperationStatus;
use shared::base::ids::OperationId;
use shared::base::units::Period;
use shared::wire::{Problem, ProblemCode};
use state::records::{Key, Record};
use tokio::time::{Instant, timeout_at};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{
    AbortOperation, GetOperationPlan, ListOperations, PauseOperation, ResumeOperation,
    WatchOperation, Who,
};

use super::{ApiState, Caller};
use crate::actors::Steering;

const LONGEST_WAIT: Period = Period::seconds(20);

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(ListOperations, list),
        handle(WatchOperation, watch),
        handle(GetOperationPlan, stored_plan),
        handle(AbortOperation, abort),
        handle(PauseOperation, pause),
        handle(ResumeOperation, resume),
    ]
}

async fn watch(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
    query: Query<WatchQuery>,
) -> Answer<Json<OperationStatus>> {
    let (id, after) = (*id, query.after.unwrap_or_default());
    let deadline = Instant::now() + query.wait.unwrap_or_default().min(LONGEST_WAIT).duration();
    let mut commits = api.fleet.commits();
    loop {
        let role = caller.role.clone();
        let operation = api
            .fleet
            .read(move |engine, _| Ok(engine.operation(id, after)?.seen_by(&role, engine.fleet())))
            .await?;
        if operation.state.has_ended() || !operation.events.is_empty() || Instant::now() >= deadline
        {
            return Ok(Json(operation));
        }
        if let Ok(Err(_ending)) = timeout_at(deadline, commits.changed()).await {
            return Ok(Json(operation));
        }
    }
}

async fn list(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<Json<Vec<OperationStatus>>> {
    let role = caller.into_inner().role;
    let list = api.fleet.read(move |engine, _| {
        Ok(engine
            .fleet()
            .operations()
            .map(|operation| {
                engine.view().operation(operation, None).seen_by(&role, engine.fleet())
            })
            .collect())
    });
    Ok(Json(list.await?))
}

async fn steer(
    api: &ApiState,
    caller: ReqData<Caller>,
    id: OperationId,
    steering: Steering,
) -> Answer<NoContent> {
    let Caller { name, role, .. } = caller.into_inner();
    api.fleet.steer(id, steering, role, name).await?;
    Ok(NoContent)
}

async fn abort(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<NoContent> {
    steer(&api, caller, *id, Steering::Abort).await
}

async fn pause(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<NoContent> {
    steer(&api, caller, *id, Steering::Pause).await
}

async fn resume(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<NoContent> {
    steer(&api, caller, *id, Steering::Resume).await
}

async fn stored_plan(api: Data<ApiState>, id: Path<OperationId>) -> Answer<Json<Arc<Plan>>> {
    match api.fleet.stored(Key::Plan(*id)).await? {
        Some(Record::Plan(_, plan)) => Ok(Json(plan)),
        _ => {
            Err(Problem::new(ProblemCode::NotFound, format_args!("there is no operation {id}"))
                .into())
        }
    }
}
