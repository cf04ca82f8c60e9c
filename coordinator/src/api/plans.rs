//! Making plans, checking them, and submitting them to be carried out.

use actix_web::web::{Data, Json, ReqData};
use planner::authority::may_plan;
use planner::proposal::Approval;
use serde_json::value::RawValue;
use shared::api::plan::{Intent, Plan};
use shared::api::requests::Submission;
use shared::api::status::OperationStatus;
use shared::base::ids::EventId;
use shared::base::units::Size;
use shared::spec::edge::{Certificate, Keyring, MAX_CERTIFICATE_SIZE};
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::content::NoContent;
use transport::routes::coordinator::{CheckPlan, CreatePlan, PlanText, SubmitPlan, Who};

use super::{ApiState, Caller};

/// With less, no deploy begins. The ballast is for finishing those under way, and for making room.
const ROOM_TO_DEPLOY: Size = Size(2 << 20);

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(CreatePlan, plan), handle(CheckPlan, check), handle(SubmitPlan, submit)]
}

async fn plan(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(mut intent): Json<Intent>,
) -> Answer<Json<Plan>> {
    api.fleet.await_first_reports().await;
    let role = caller.confirmed(&api)?.role;
    if matches!(&intent, Intent::Apply { file, .. } if super::images::has_tags(file)) {
        // First, since a look-up sends a secret to whichever registry the file names.
        let (role, unpinned) = (role.clone(), intent.clone());
        api.fleet.read(move |engine, _| may_plan(&role, engine.fleet(), &unpinned)).await?;
    }
    if let Intent::Apply { file, .. } = &mut intent {
        super::images::pin(&api, file).await?;
    }
    let keys = api.keys.clone();
    let plan = api.fleet.read(move |engine, now| {
        let vault = keys.vault(engine.fleet());
        if let Intent::Apply { file, .. } = &mut intent {
            vault.seal_env_files(engine.fleet(), file);
        }
        may_plan(&role, engine.fleet(), &intent)?;
        super::secrets::check_urls(&vault, engine.fleet(), &intent)?;
        engine.preview(intent, now)
    });
    Ok(Json(plan.await?))
}

/// Says whether a saved plan would be accepted, and changes nothing.
async fn check(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(plan): Json<PlanText>,
) -> Answer<NoContent> {
    let plan = runnable(&api, plan.0).await?;
    let (role, keys) = (caller.confirmed(&api)?.role, api.keys.clone());
    super::packages::confirm(&api, &role, &plan).await?;
    api.fleet
        .read(move |engine, now| {
            may_plan(&role, engine.fleet(), &plan.intent)?;
            keys.check_sealed_values(engine.fleet(), &plan.intent)?;
            engine.replan(&plan, now).map(drop)
        })
        .await?;
    Ok(NoContent)
}

async fn runnable(api: &ApiState, json: Box<RawValue>) -> Result<Plan, Problem> {
    let plan = Plan::verified(json.get())?;
    drop(json);
    api.fleet.await_first_reports().await;
    for artifact in &plan.artifacts {
        api.artifacts.fetch(artifact.digest).await?;
    }
    if let Some(missing) = plan.artifacts.iter().find(|artifact| !api.blobs.touch(artifact.digest))
    {
        let detail =
            format_args!("the coordinator does not have artifact {}. Plan again", missing.digest);
        return Err(Problem::new(ProblemCode::StalePlan, detail));
    }
    Ok(plan)
}

/// Those in use were on a majority when they came, so a roll-back needs no more than the leader.
async fn spread_new_artifacts(api: &ApiState, plan: &Plan) -> Result<(), Problem> {
    if plan.artifacts.is_empty() || api.coordinators.others().is_empty() {
        return Ok(());
    }
    let in_use = api.fleet.read(|engine, _| Ok(engine.fleet().artifacts_in_use())).await?;
    for artifact in plan.artifacts.iter().filter(|it| !in_use.contains(&it.digest)) {
        api.artifacts.spread(artifact.digest).await?;
    }
    Ok(())
}

/// The content of the plan's new certificates, checked to be what the plan says of them.
fn uploaded_keys(api: &ApiState, plan: &Plan) -> Result<Keyring, Problem> {
    let Intent::Apply { file, .. } = &plan.intent else { return Ok(Keyring::new()) };
    let load = |claimed: &Certificate| {
        let path = api.blobs.path(claimed.pem.digest);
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
async fn submit(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(submission): Json<Submission>,
) -> Answer<Json<Option<OperationStatus>>> {
    let plan = runnable(&api, submission.plan).await?;
    if matches!(plan.intent, Intent::RotateCa { .. }) && caller.has_token() {
        let detail = "every token ends with the old CA, so a rotation needs a certificate";
        return Err(Problem::new(ProblemCode::Forbidden, detail).into());
    }
    let keys = uploaded_keys(&api, &plan)?;
    let is_full =
        files::ballast::free_space(&api.state_dir).is_some_and(|free| free < ROOM_TO_DEPLOY);
    if is_full && matches!(plan.intent, Intent::Apply { .. }) && !plan.changes_nothing() {
        let detail = format_args!(
            "the coordinator's disk is full: {} has less than {ROOM_TO_DEPLOY} free",
            api.state_dir.display()
        );
        return Err(Problem::new(ProblemCode::Storage, detail).into());
    }
    super::packages::confirm(&api, &caller.role, &plan).await?;
    spread_new_artifacts(&api, &plan).await?;
    let Caller { name: approver, role, .. } = caller.confirmed(&api)?;
    let approval = Approval { approver, request: submission.request };
    let started = api.fleet.submit(plan, keys, role, approval, api.keys.clone()).await?;
    let Some(id) = started else { return Ok(Json(None)) };
    Ok(Json(Some(api.fleet.read(move |engine, _| engine.operation(id, EventId(0))).await?)))
}
