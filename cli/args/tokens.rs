//! The commands about tokens.

use clap::{Args, Subcommand, ValueEnum};
use shared::base::ids::{GroupName, ServiceName, TokenName};
use shared::base::units::Period;
use shared::spec::placement::Label;

use super::pair;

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
    pub valid_for: Option<Period>,
    /// The nodes run services (the default, unless --edge is given)
    #[arg(long, help_heading = "Join token")]
    pub worker: bool,
    /// The nodes run a proxy that faces users
    #[arg(long, help_heading = "Join token")]
    pub edge: bool,
    /// The group that the nodes belong to
    #[arg(long, default_value = "default", help_heading = "Join token")]
    pub group: GroupName,
    /// A label for the nodes; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE", value_parser = pair::<Label, Label>, help_heading = "Join token")]
    pub labels: Vec<(Label, Label)>,
    /// What its holder may do
    #[arg(long, requires = "name", conflicts_with_all = ["worker", "edge", "group", "labels"], help_heading = "Access token")]
    pub role: Option<RoleName>,
    /// By which the audit log and `token revoke` know it
    #[arg(long, requires = "role", help_heading = "Access token")]
    pub name: Option<TokenName>,
    /// A service that the deploy role may change; may be repeated
    #[arg(
        long = "service",
        value_name = "SERVICE",
        requires = "role",
        required_if_eq("role", "deploy"),
        help_heading = "Access token"
    )]
    pub services: Vec<ServiceName>,
}
