//! The commands about one service, which are typed without a noun.

use clap::{Subcommand, value_parser};
use console::style;
use serde_json::json;
use shared::api::plan::Intent;
use shared::base::ids::{Revision, ServiceName};
use shared::base::text::printable;
use shared::spec::service::MAX_REPLICAS;
use transport::routes::coordinator::{GetServiceHistory, PromoteCanary};

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::follow;
use crate::output::Output;
use crate::output::plan::edit_lines;
use crate::output::table::or_dash;

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Set a service's number of replicas
    Scale {
        service: ServiceName,
        #[arg(value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_REPLICAS)))]
        count: u32,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Replace every replica of a service with a fresh one
    Restart {
        service: ServiceName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove a service, once its requests have finished
    Rm {
        service: ServiceName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Let a service's canary take over, and follow the rest of its roll-out
    Promote {
        service: ServiceName,
        /// Print the operation's id instead of following it
        #[arg(long)]
        no_wait: bool,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// List a service's revisions, with what each changed
    History { service: ServiceName },
    /// Return a service to an earlier definition
    Rollback {
        service: ServiceName,
        /// [default: the last one that differs and did not fail]
        #[arg(long, value_name = "REVISION")]
        to: Option<u64>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub async fn run(
    connection: &Connection,
    command: ServiceCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        ServiceCommand::Scale { service, count, flags } => {
            (Intent::Scale { service, count }, flags)
        }
        ServiceCommand::Restart { service, flags } => (Intent::Restart { service }, flags),
        ServiceCommand::Rm { service, flags } => (Intent::Remove { service }, flags),
        ServiceCommand::Promote { service, no_wait, .. } => {
            return promote(connection, service, no_wait, output).await;
        }
        ServiceCommand::History { service } => return history(connection, service, output).await,
        ServiceCommand::Rollback { service, to, flags } => {
            (Intent::Rollback { service, to: to.map(Revision) }, flags)
        }
    };
    change::run(connection, intent, &flags, output).await
}

async fn promote(
    connection: &Connection,
    service: ServiceName,
    no_wait: bool,
    output: Output,
) -> Result<(), Failure> {
    let mut operation = connection.execute(PromoteCanary::request(&service)).await?;
    if no_wait {
        output.say(operation.id);
    } else {
        let outcome = follow::to_the_end(connection, &mut operation, output).await;
        outcome.map_err(|failure| failure.within(json!({ "operation": operation })))?;
    }
    output.document(&json!({ "operation": operation }));
    Ok(())
}

async fn history(
    connection: &Connection,
    service: ServiceName,
    output: Output,
) -> Result<(), Failure> {
    let revisions = connection.execute(GetServiceHistory::request(&service)).await?;
    for past in &revisions {
        let by = past.approver.as_ref().map(|who| format!(" by {}", printable(who)));
        let mark = match (past.current, past.failed) {
            (true, _) => style("  current").green(),
            (_, true) => style("  failed").red(),
            _ => style(""),
        };
        output.say(format_args!(
            "{}  {}, operation {}{}{mark}",
            style(format!("revision {}", past.revision)).bold(),
            or_dash(past.at),
            past.operation,
            by.unwrap_or_default()
        ));
        for line in past.edits.iter().flat_map(edit_lines) {
            output.say(line);
        }
    }
    output.document(&json!({ "service": service, "revisions": revisions }));
    Ok(())
}
