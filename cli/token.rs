//! Join tokens.

use shared::units::Period;
use shared::wire::Problem;
use shared::wire::api::{IssuedToken, TokenRequest};
use shared::wire::node::{Grant, NodeRole};

use crate::args::TokenCommand;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

pub async fn create(
    connection: &Connection,
    grant: Grant,
    valid_for: Period,
) -> Result<IssuedToken, Problem> {
    let request = TokenRequest { grant, valid_for };
    connection.post("/v1/tokens", &request).await
}

pub async fn run(
    connection: &Connection,
    command: TokenCommand,
    output: Output,
) -> Result<(), Failure> {
    let TokenCommand::Create { worker, edge, group, labels, valid_for } = command;
    let roles = [(worker || !edge).then_some(NodeRole::Worker), edge.then_some(NodeRole::Edge)];
    let grant = Grant {
        roles: roles.into_iter().flatten().collect(),
        group,
        labels: labels.into_iter().collect(),
    };
    let issued = create(connection, grant, valid_for).await?;
    output.say(&issued.token);
    output.document(&issued);
    Ok(())
}
