//! Join tokens and access tokens.

use reqwest::Method;
use serde_json::json;
use shared::api::access::{Access, AccessRequest, Role};
use shared::api::requests::{IssuedToken, TokenRequest};
use shared::base::text::printable;
use shared::base::units::Period;
use shared::wire::Problem;
use shared::wire::node::{Grant, NodeRole};

use crate::args::{RoleName, TokenCommand, TokenFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::show;

pub async fn create(
    connection: &Connection,
    grant: Grant,
    valid_for: Period,
) -> Result<IssuedToken, Problem> {
    let request = TokenRequest { grant, valid_for };
    connection.post("/v1/tokens", &request).await
}

async fn issue(connection: &Connection, flags: TokenFlags) -> Result<IssuedToken, Failure> {
    let TokenFlags { valid_for, worker, edge, group, labels, role, name, services } = flags;
    let Some((role, name)) = role.zip(name) else {
        let roles = [(worker || !edge).then_some(NodeRole::Worker), edge.then_some(NodeRole::Edge)];
        let grant = Grant {
            roles: roles.into_iter().flatten().collect(),
            group,
            labels: labels.into_iter().collect(),
        };
        return Ok(create(connection, grant, valid_for.unwrap_or(Period::seconds(3600))).await?);
    };
    let role = match role {
        RoleName::Deploy => Role::Deploy { services: services.into_iter().collect() },
        _ if !services.is_empty() => {
            return Err(Failure::bad_input("only the deploy role is limited by --service"));
        }
        RoleName::Read => Role::Read,
        RoleName::Admin => Role::Admin,
    };
    let request =
        AccessRequest { name, role, valid_for: valid_for.unwrap_or(Period::seconds(90 * 86_400)) };
    Ok(connection.post("/v1/access-tokens", &request).await?)
}

pub async fn run(
    connection: &Connection,
    command: TokenCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        TokenCommand::Create(flags) => {
            let issued = issue(connection, flags).await?;
            output.say(&issued.token);
            output.document(&issued);
        }
        TokenCommand::Ls => {
            let tokens: Vec<Access> = connection.get("/v1/access-tokens", &()).await?;
            let row = |token: &Access| {
                vec![
                    token.name.to_string(),
                    token.expires_at.to_string(),
                    printable(&token.created_by),
                    token.role.to_string(),
                ]
            };
            let join_tokens: Vec<shared::api::access::ListedJoinToken> =
                connection.get("/v1/tokens", &()).await?;
            let join_rows = join_tokens.iter().map(|it| {
                vec![
                    it.name.clone(),
                    it.expires_at.to_string(),
                    printable(&it.created_by),
                    format!("join as {}", shared::base::text::joined(&it.grant.roles, ", ")),
                ]
            });
            output.say(show::table(
                &["TOKEN", "EXPIRES", "MADE BY", "ROLE"],
                tokens.iter().map(row).chain(join_rows).collect(),
            ));
            output.document(&json!({ "tokens": tokens, "join_tokens": join_tokens }));
        }
        TokenCommand::Revoke { name, .. } => {
            connection.send(Method::DELETE, &format!("/v1/access-tokens/{name}")).await?;
            output.say(format_args!(
                "The token {name} no longer works, nor does any token that was made with it."
            ));
            output.document(&json!({ "revoked": name }));
        }
    }
    Ok(())
}
