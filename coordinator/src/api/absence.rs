//! A node's questions about itself. The node is the one that the certificate names.

use actix_web::HttpRequest;
use actix_web::web::{Data, Json};
use shared::ids::NodeId;
use shared::wire::absence::{Goal, Progress, Standing};
use shared::wire::{Problem, ProblemCode};
use transport::identity::Identity;
use transport::server::Answer;

use super::Shared;

fn caller(request: &HttpRequest) -> Result<NodeId, Problem> {
    match request.conn_data() {
        Some(&Identity::Node(node)) => Ok(node),
        _ => Err(Problem::new(ProblemCode::Forbidden, "only a node can ask this")),
    }
}

pub async fn standing(shared: Data<Shared>, request: HttpRequest) -> Answer<Json<Standing>> {
    let node = caller(&request)?;
    Ok(Json(shared.fleet.read(move |engine, now| engine.standing_of(node, now)).await?))
}

pub async fn pursue(
    shared: Data<Shared>,
    request: HttpRequest,
    Json(goal): Json<Goal>,
) -> Answer<Json<Progress>> {
    let (node, seed) = (caller(&request)?, transport::random_bits());
    Ok(Json(shared.fleet.command(move |engine, now| engine.pursue(node, goal, seed, now)).await?))
}
