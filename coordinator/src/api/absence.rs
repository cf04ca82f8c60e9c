//! A node's questions about itself. The node is the one that the certificate names.

use actix_web::HttpRequest;
use actix_web::web::{Data, Json};
use shared::api::absence::{Goal, Progress, Standing};
use shared::wire::firewall::{Reach, ReachRequest};
use transport::http::server::Answer;

use super::{Shared, calling_node};

pub async fn standing(shared: Data<Shared>, request: HttpRequest) -> Answer<Json<Standing>> {
    let node = calling_node(&request)?;
    Ok(Json(shared.fleet.read(move |engine, now| engine.standing_of(node, now)).await?))
}

pub async fn pursue(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(goal): Json<Goal>,
) -> Answer<Json<Progress>> {
    let (node, seed) = (calling_node(&request)?, files::random::random_bits());
    shared.fleet.await_roll_call().await;
    Ok(Json(shared.fleet.command(move |engine, now| engine.pursue(node, goal, seed, now)).await?))
}

pub async fn reach(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(asked): Json<ReachRequest>,
) -> Answer<Json<Vec<Reach>>> {
    let (node, address) = (calling_node(&request)?, asked.address);
    let peers = shared.fleet.read(move |engine, _| engine.peers_to_ask(node, address)).await?;
    let tries = peers.iter().map(async |peer| {
        let problem =
            shared.agent(peer.id, &peer.host).ok()?.post("/v1/reach", &asked).await.ok()?;
        Some(Reach { from: peer.name.clone(), problem })
    });
    Ok(Json(futures_util::future::join_all(tries).await.into_iter().flatten().collect()))
}
