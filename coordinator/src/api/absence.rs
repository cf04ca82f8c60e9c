//! A node's questions about itself. The node is the one that the certificate names.

use actix_web::HttpRequest;
use actix_web::web::{Data, Json};
use shared::wire::absence::{Goal, Progress, Standing};
use transport::server::Answer;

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
    let (node, seed) = (calling_node(&request)?, transport::random_bits());
    shared.fleet.await_roll_call().await;
    Ok(Json(shared.fleet.command(move |engine, now| engine.pursue(node, goal, seed, now)).await?))
}
