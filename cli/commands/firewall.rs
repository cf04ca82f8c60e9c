//! `tidewall firewall`.

use clap::Subcommand;
use shared::api::plan::Intent;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

#[derive(Subcommand)]
pub enum FirewallCommand {
    /// In a fleet of the first release, close replicas' ports to strangers, and to services that do not use them
    Enable {
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub async fn run(
    connection: &Connection,
    command: FirewallCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        FirewallCommand::Enable { flags } => (Intent::EnableFirewall, flags),
    };
    change::run(connection, intent, &flags, output).await
}
