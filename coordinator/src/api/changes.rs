//! Plans, and the operations that carry them out.

use std::sync::Arc;

use actix_web::HttpResponse;
use actix_web::web::{Data, Json, Path, Query, ReqData};
use engine::Engine;
use planner::authority::{Printed, may_plan, may_steer};
use planner::proposal::Approval;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;
use shared::api::plan::{Intent, Plan};
use shared::api::requests::{Submission, WatchQuery};
use shared::api::status::{Event, OperationStatus};
use shared::base::ids::{EventId, OperationId};
use shared::base::units::{Now, Period, Size};
use shared::spec::edge::{Certificate, Keyring, MAX_CERTIFICATE_SIZE};
use shared::wire::{Problem, ProblemCode};
use state::records::{Key, Record};
use tokio::time::{Instant, timeout_at};
use transport::http::server::Answer;

use super::{Caller, Shared};

/// With less, no deploy begins. The ballast is for finishing those under way, and for making room.
const ROOM_TO_DEPLOY: Size = Size(2 << 20);
const LONGEST_WAIT: Period = Period::seconds(20);

pub async fn plan(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(mut intent): Json<Intent>,
) -> Answer<Json<Plan>> {
    shared.fleet.await_roll_call().await;
    let role = caller.confirmed(&shared)?.role;
    if matches!(&intent, Intent::Apply { file, .. } if super::images::has_tags(file)) {
        // First, since a look-up sends a secret to whichever registry the file names.
        let (role, unpinned) = (role.clone(), intent.clone());
        shared.fleet.read(move |engine, _| may_plan(&role, engine.fleet(), &unpinned)).await?;
    }
    if let Intent::Apply { file, .. } = &mut intent {
        super::images::pin(&shared, file).await?;
        shared.vault.seal_env_files(file);
    }
    let vault = shared.vault.clone();
    let plan = shared.fleet.read(move |engine, now| {
        may_plan(&role, engine.fleet(), &intent)?;
        super::secrets::check_urls(&vault, engine.fleet(), &intent)?;
        engine.preview(intent, now)
    });
    Ok(Json(plan.await?))
}

/// A plan as it was sent, since its id is the digest of that.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct PlanText(#[schemars(with = "Plan")] Box<RawValue>);

/// Says whether a saved plan would be accepted, and changes nothing.
pub async fn check(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(plan): Json<PlanText>,
) -> Answer<HttpResponse> {
    let plan = runnable(&shared, plan.0).await?;
    let role = caller.confirmed(&shared)?.role;
    shared
        .fleet
        .read(move |engine, now| {
            may_plan(&role, engine.fleet(), &plan.intent)?;
            engine.replan(&plan, now).map(drop)
        })
        .await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn runnable(shared: &Shared, json: Box<RawValue>) -> Result<Plan, Problem> {
    let plan = Plan::verified(json.get())?;
    drop(json);
    shared.fleet.await_roll_call().await;
    for artifact in &plan.artifacts {
        shared.artifacts.fetch(artifact.digest).await?;
    }
    if let Some(missing) =
        plan.artifacts.iter().find(|artifact| !shared.blobs.touch(artifact.digest))
    {
        let detail =
            format_args!("the coordinator does not have artifact {}. Plan again", missing.digest);
        return Err(Problem::new(ProblemCode::StalePlan, detail));
    }
    Ok(plan)
}

/// Those in use were on a majority when they came, so a roll-back needs no more than the leader.
async fn spread_new_artifacts(shared: &Shared, plan: &Plan) -> Result<(), Problem> {
    if plan.artifacts.is_empty() || shared.council.others().is_empty() {
        return Ok(());
    }
    let in_use = shared.fleet.read(|engine, _| Ok(engine.fleet().artifacts_in_use())).await?;
    for artifact in plan.artifacts.iter().filter(|it| !in_use.contains(&it.digest)) {
        shared.artifacts.spread(artifact.digest).await?;
    }
    Ok(())
}

/// The content of the plan's new certificates, checked to be what the plan says of them.
fn uploaded_keys(shared: &Shared, plan: &Plan) -> Result<Keyring, Problem> {
    let Intent::Apply { file, .. } = &plan.intent else { return Ok(Keyring::new()) };
    let load = |claimed: &Certificate| {
        let path = shared.blobs.path(claimed.pem.digest);
        anyhow::ensure!(
            std::fs::metadata(&path)?.len() <= MAX_CERTIFICATE_SIZE.0,
            "it is too large"
        );
        let bytes = std::fs::read(path)?;
        let (actual, pem) = transport::pki::site_certificate::read(&bytes, &bytes)?;
        anyhow::ensure!(actual == *claimed, "it is not what the plan says");
        Ok((claimed.pem.digest, pem))
    };
    let certificates = file.proxy.iter().flat_map(|spec| &spec.certificates);
    let keys = certificates
        .filter(|certificate| plan.artifacts.contains(&certificate.pem))
        .map(load)
        .collect::<anyhow::Result<_>>();
    keys.map_err(|error| Problem::new(ProblemCode::BadRequest, error.context("bad certificate")))
}

/// Answers `null` for a plan that changes nothing.
pub async fn submit(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Json(submission): Json<Submission>,
) -> Answer<Json<Option<OperationStatus>>> {
    let plan = runnable(&shared, submission.plan).await?;
    let keys = uploaded_keys(&shared, &plan)?;
    let is_full =
        files::ballast::free_space(&shared.state_dir).is_some_and(|free| free < ROOM_TO_DEPLOY);
    if is_full && matches!(plan.intent, Intent::Apply { .. }) && !plan.changes_nothing() {
        let detail = format_args!(
            "the coordinator's disk is full: {} has less than {ROOM_TO_DEPLOY} free",
            shared.state_dir.display()
        );
        return Err(Problem::new(ProblemCode::Storage, detail).into());
    }
    spread_new_artifacts(&shared, &plan).await?;
    let Caller { name: approver, role, .. } = caller.confirmed(&shared)?;
    let approval = Approval { approver, request: submission.request };
    let started = shared.fleet.command(move |engine, now| {
        may_plan(&role, engine.fleet(), &plan.intent)?;
        engine.submit(plan, keys, approval, now)
    });
    let Some(id) = started.await? else { return Ok(Json(None)) };
    Ok(Json(Some(shared.fleet.read(move |engine, _| engine.operation(id, EventId(0))).await?)))
}

pub async fn watch(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
    query: Query<WatchQuery>,
) -> Answer<Json<OperationStatus>> {
    let (id, after) = (*id, query.after.unwrap_or_default());
    let deadline = Instant::now() + query.wait.unwrap_or_default().min(LONGEST_WAIT).duration();
    let mut commits = shared.fleet.commits();
    loop {
        let role = caller.role.clone();
        let operation = shared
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

pub async fn list(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
) -> Answer<Json<Vec<OperationStatus>>> {
    let role = caller.into_inner().role;
    let list = shared.fleet.read(move |engine, _| {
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

/// One that the caller may steer. The audit log has the action if it succeeds.
async fn steer(
    shared: &Shared,
    caller: ReqData<Caller>,
    id: OperationId,
    action: &'static str,
    work: fn(&mut Engine, OperationId, Now) -> Result<(), Problem>,
) -> Answer<HttpResponse> {
    let Caller { name, role, .. } = caller.into_inner();
    let done = shared.fleet.command(move |engine, now| {
        may_steer(&role, engine.existing_operation(id)?)?;
        let before = engine.fleet().write_count();
        work(engine, id, now)?;
        if engine.fleet().write_count() != before {
            engine.audit(&name, action.into(), Some(id), now);
        }
        Ok(())
    });
    done.await?;
    Ok(HttpResponse::NoContent().finish())
}

pub async fn abort(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<HttpResponse> {
    steer(&shared, caller, *id, "op abort", Engine::abort).await
}

pub async fn pause(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<HttpResponse> {
    steer(&shared, caller, *id, "op pause", |engine, id, now| engine.set_paused(id, true, now))
        .await
}

pub async fn resume(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    id: Path<OperationId>,
) -> Answer<HttpResponse> {
    steer(&shared, caller, *id, "op resume", |engine, id, now| engine.set_paused(id, false, now))
        .await
}

pub async fn events(shared: Data<Shared>, query: Query<WatchQuery>) -> Answer<Json<Vec<Event>>> {
    let after = query.after.unwrap_or_default();
    Ok(Json(
        shared
            .fleet
            .read(move |engine, _| Ok(engine.fleet().events_after(after).cloned().collect()))
            .await?,
    ))
}

pub async fn stored_plan(shared: Data<Shared>, id: Path<OperationId>) -> Answer<Json<Arc<Plan>>> {
    match shared.fleet.stored(Key::Plan(*id)).await? {
        Some(Record::Plan(_, plan)) => Ok(Json(plan)),
        _ => {
            Err(Problem::new(ProblemCode::NotFound, format_args!("there is no operation {id}"))
                .into())
        }
    }
}
