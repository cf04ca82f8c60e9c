//! Asks every node what it runs, to show how that differs from the store, or to end a hold.

use std::sync::Arc;
use std::time::Duration;

use actix_web::web::{Data, Json, ReqData};
use futures_util::{StreamExt, stream};
use planner::recovery::{self, NodeAnswer, NodeAnswers};
use shared::api::recovery::{HoldReport, ResolutionRequest};
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::wire::credentials::Revocations;
use shared::wire::node::HostFacts;
use shared::wire::snapshot::{KeptSnapshot, RecoverySnapshot};
use shared::wire::{Problem, ProblemCode};
use state::records::NodeRecords;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::agent as agent_routes;
use transport::routes::coordinator::{EndHold, GetHold, Who};

use super::{ApiState, Caller};
use crate::artifacts::RESERVE;
use crate::effects::agent::{current_report, fetch_render};

const CALLS_AT_ONCE: usize = 64;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MESH_TIMEOUT: Duration = Duration::from_secs(2);
/// Taking on a higher one could leave no number above it.
const HIGHEST_CREDIBLE_COUNT: u64 = 1 << 48;

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetHold, show), handle(EndHold, end)]
}

fn unseal(api: &ApiState, id: NodeId, snapshot: &RecoverySnapshot) -> Result<NodeRecords, Problem> {
    let records = match snapshot.seal {
        Some(seal) if api.keys.has_sealed(id, &snapshot.text, seal) => NodeRecords::read(snapshot),
        _ => {
            Err("they have been altered, or were sealed with keys that this coordinator lacks"
                .into())
        }
    };
    records.map_err(|why| {
        Problem::new(ProblemCode::Conflict, format_args!("its records cannot be used: {why}"))
    })
}

/// A node that the store lacks may be behind NAT. Its address in the mesh follows from its id.
async fn agent(
    api: &ApiState,
    id: NodeId,
    host: &HostFacts,
) -> Result<transport::client::Client, Problem> {
    let read = api.fleet.read(move |engine, _| {
        Ok((engine.fleet().node(id).cloned(), engine.fleet().settings().mesh))
    });
    let (known, mesh) = read.await?;
    if let Some(node) = known.filter(|it| it.host == *host) {
        return api.agent(&node);
    }
    if let Some(address) = mesh.and_then(|it| it.network.addresses_for(id).next()) {
        let agent = api.agent_at(id, (address, host.address.port()).into())?;
        if agent.execute(agent_routes::Health::request().timeout(MESH_TIMEOUT)).await.is_ok() {
            return Ok(agent);
        }
    }
    api.agent_at(id, host.address)
}

async fn ask_node(
    api: &ApiState,
    id: NodeId,
    host: HostFacts,
) -> Result<(NodeAnswer, Revocations), Problem> {
    let agent = agent(api, id, &host).await?;
    let mut report = current_report(&agent, CALL_TIMEOUT).await?;
    let proxy = report.proxy.as_mut().map(|proxy| &mut proxy.acknowledged);
    for fence in proxy.into_iter().chain([&mut report.workloads.fence]) {
        fence.take_if(|fence| fence.epoch.0.max(fence.history.0) > HIGHEST_CREDIBLE_COUNT);
    }
    let KeptSnapshot { recovery_snapshot: snapshot, revocations } =
        agent.execute(agent_routes::GetRecoverySnapshot::request().timeout(CALL_TIMEOUT)).await?;
    // Its fences must count even if its records cannot. What it runs then shows as unexplained.
    let records = snapshot.and_then(|snapshot| {
        unseal(api, id, &snapshot).inspect_err(|why| tracing::warn!("node {id}: {why}")).ok()
    });
    let render = match report.proxy.as_ref().and_then(|proxy| proxy.basis.applied) {
        Some(_) => Some(fetch_render(&agent).await?),
        None => None,
    };
    Ok((NodeAnswer { host, report: Arc::new(report), records, render }, revocations))
}

/// Also returns the revocations that most nodes know. No single one can lock an administrator out.
async fn ask_all_nodes(api: &ApiState) -> Result<(NodeAnswers, Revocations), Problem> {
    let nodes = api.fleet.read(|engine, _| Ok(engine.nodes_to_ask())).await?;
    let ask = async |(id, host)| (id, ask_node(api, id, host).await);
    let mut pending = stream::iter(nodes).map(ask).buffer_unordered(CALLS_AT_ONCE);
    let (mut answers, mut votes) =
        (NodeAnswers::new(), std::collections::BTreeMap::<_, usize>::new());
    while let Some((id, answer)) = pending.next().await {
        let answer = answer.map(|(answer, revocations)| {
            for revocation in revocations.0 {
                *votes.entry(revocation).or_default() += 1;
            }
            answer
        });
        answers.insert(id, answer.map_err(|problem| problem.detail));
    }
    let voters = answers.values().flatten().count();
    let agreed = votes.into_iter().filter(|(_, count)| 2 * count > voters).map(|(it, _)| it);
    Ok((answers, Revocations(agreed.collect())))
}

async fn show(api: Data<ApiState>) -> Answer<Json<HoldReport>> {
    let (answers, _) = ask_all_nodes(&api).await?;
    Ok(Json(api.fleet.read(move |engine, now| Ok(engine.compare(&answers, now))).await?))
}

async fn fetch(
    api: &ApiState,
    id: NodeId,
    host: &HostFacts,
    digest: Digest,
) -> Result<(), Problem> {
    agent(api, id, host)
        .await?
        .download_blob(agent_routes::GetBlob, digest, &api.blobs, RESERVE)
        .await
}

/// Those that were uploaded after the backup. Returns what could not be had.
async fn recover_artifacts(api: &ApiState, answers: &NodeAnswers) -> Vec<String> {
    let mut warnings = Vec::new();
    for (digest, nodes) in recovery::artifacts(answers) {
        let mut problem = None;
        for (id, answer) in nodes.iter().filter_map(|id| Some((id, answers[id].as_ref().ok()?))) {
            if !api.blobs.touch(digest) {
                problem = fetch(api, *id, &answer.host, digest).await.err();
            }
        }
        warnings.extend(problem.map(|why| {
            format!("artifact {} is only on the nodes that run it: {why}", digest.short())
        }));
    }
    warnings
}

async fn end(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(ResolutionRequest { resolution }): Json<ResolutionRequest>,
) -> Answer<Json<HoldReport>> {
    let (answers, revocations) = ask_all_nodes(&api).await?;
    let missing = recover_artifacts(&api, &answers).await;
    let who = caller.confirmed(&api)?.name;
    let mut report =
        api.fleet.end_hold(answers, revocations, resolution, who, api.keys.clone()).await?;
    report.warnings.extend(missing);
    // The first administrator may be among those revoked since the backup.
    report.warnings.extend(
        api.client_files.refresh(&api.fleet.revocations()).err().map(|it| format!("{it:#}")),
    );
    Ok(Json(report))
}
