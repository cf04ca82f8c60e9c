//! `tidewall token`: join tokens and access tokens.

use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;
use shared::api::access::{Access, AccessRequest, Role};
use shared::api::requests::IssuedToken;
use shared::base::ids::{GroupName, ServiceName, TokenName};
use shared::base::text::printable;
use shared::base::units::Period;
use shared::spec::placement::Label;
use shared::wire::node::{Grant, NodeRole};
use transport::routes::coordinator::{
    CreateAccessToken, ListAccessTokens, ListJoinTokens, RevokeToken,
};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::pair;
use crate::output::Output;
use crate::output::table::table;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a join token, for nodes; or with --role an access token, for people and programs
    Create(TokenFlags),
    /// List the access tokens
    Ls,
    /// Make a token stop working at once, with any that were made with it
    Revoke {
        name: TokenName,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum RoleName {
    Read,
    Deploy,
    Admin,
}

#[derive(Args)]
pub struct TokenFlags {
    /// How long it works [default: 1h for a join token, 90d for an access token]
    #[arg(long, value_name = "TIME")]
    valid_for: Option<Period>,
    /// The nodes run services (the default, unless --edge is given)
    #[arg(long, help_heading = "Join token")]
    worker: bool,
    /// The nodes run a proxy that faces users
    #[arg(long, help_heading = "Join token")]
    edge: bool,
    /// The group that the nodes belong to
    #[arg(long, default_value = "default", help_heading = "Join token")]
    group: GroupName,
    /// A label for the nodes; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE", value_parser = pair::<Label, Label>, help_heading = "Join token")]
    labels: Vec<(Label, Label)>,
    /// What its holder may do
    #[arg(long, requires = "name", conflicts_with_all = ["worker", "edge", "group", "labels"], help_heading = "Access token")]
    role: Option<RoleName>,
    /// By which the audit log and `token revoke` know it
    #[arg(long, requires = "role", help_heading = "Access token")]
    name: Option<TokenName>,
    /// A service that the deploy role may change; may be repeated
    #[arg(
        long = "service",
        value_name = "SERVICE",
        requires = "role",
        required_if_eq("role", "deploy"),
        help_heading = "Access token"
    )]
    services: Vec<ServiceName>,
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
            let tokens = connection.execute(ListAccessTokens::request()).await?;
            let row = |token: &Access| {
                vec![
                    token.name.to_string(),
                    token.expires_at.to_string(),
                    printable(&token.created_by),
                    token.role.to_string(),
                ]
            };
            let join_tokens = connection.execute(ListJoinTokens::request()).await?;
            let join_rows = join_tokens.iter().map(|it| {
                vec![
                    it.name.clone(),
                    it.expires_at.to_string(),
                    printable(&it.created_by),
                    format!("join as {}", shared::base::text::joined(&it.grant.roles, ", ")),
                ]
            });
            output.say(table(
                &["TOKEN", "EXPIRES", "MADE BY", "ROLE"],
                tokens.iter().map(row).chain(join_rows).collect(),
            ));
            output.document(&json!({ "tokens": tokens, "join_tokens": join_tokens }));
        }
        TokenCommand::Revoke { name, .. } => {
            connection.execute(RevokeToken::request(&name)).await?;
            output.say(format_args!(
                "The token {name} no longer works, nor does any token that was made with it."
            ));
            output.document(&json!({ "revoked": name }));
        }
    }
    Ok(())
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
        let valid_for = valid_for.unwrap_or(Period::seconds(3600));
        return Ok(connection.join_token(grant, valid_for).await?);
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
    Ok(connection.execute(CreateAccessToken::request(&request)).await?)
}
