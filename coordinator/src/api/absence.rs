//! A node's questions about itself. The node is the one that the certificate names.

use actix_web::HttpRequest;
use actix_web::web::{Data, Json};
use shared::api::absence::{Goal, OwnStatus, Progress};
use shared::wire::firewall::{Reach, ReachRequest};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::agent as agent_routes;
use transport::routes::coordinator::{CheckReach, GetOwnStatus, StepAbsence, Who};

use super::ApiState;
use super::caller::calling_node;

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(GetOwnStatus, own_status),
        handle(StepAbsence, step_absence),
        handle(CheckReach, reach),
    ]
}

async fn own_status(api: Data<ApiState>, request: HttpRequest) -> Answer<Json<OwnStatus>> {
    let node = calling_node(&request)?;
    Ok(Json(api.fleet.read(move |engine, now| engine.own_status(node, now)).await?))
}

async fn step_absence(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(goal): Json<Goal>,
) -> Answer<Json<Progress>> {
    let node = calling_node(&request)?;
    api.fleet.await_first_reports().await;
    Ok(Json(api.fleet.step_absence(node, goal).await?))
}

async fn reach(
    api: Data<ApiState>,
    request: HttpRequest,
    Json(asked): Json<ReachRequest>,
) -> Answer<Json<Vec<Reach>>> {
    let (node, address) = (calling_node(&request)?, asked.address);
    let peers = api.fleet.read(move |engine, _| engine.peers_to_ask(node, address)).await?;
    let tries = peers.iter().map(async |peer| {
        let problem =
            api.agent(peer).ok()?.execute(agent_routes::TryReach::request(&asked)).await.ok()?;
        Some(Reach { from: peer.name.clone(), problem })
    });
    Ok(Json(futures_util::future::join_all(tries).await.into_iter().flatten().collect()))
}
