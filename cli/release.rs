//! Releases: promoting a canary, a service's history, and the commands that go with them.

use console::style;
use serde_json::json;
use shared::ids::{Revision, ServiceName};
use shared::plan::Intent;
use shared::release::RevisionStatus;
use shared::status::OperationStatus;
use shared::text::printable;

use crate::args::WorkloadCommand;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::{change, follow, job, secret, show};

pub async fn run(
    connection: &Connection,
    command: WorkloadCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        WorkloadCommand::Promote { service, no_wait, .. } => {
            promote(connection, service, no_wait, output).await
        }
        WorkloadCommand::History { service } => history(connection, service, output).await,
        WorkloadCommand::Rollback { service, to, flags } => {
            let intent = Intent::Rollback { service, to: to.map(Revision) };
            change::run(connection, intent.into(), &flags, output).await
        }
        WorkloadCommand::Secret(command) => secret::run(connection, command, output).await,
        WorkloadCommand::Run(flags) => job::begin(connection, flags, output).await,
        WorkloadCommand::Job(command) => job::run(connection, command, output).await,
    }
}

async fn promote(
    connection: &Connection,
    service: ServiceName,
    no_wait: bool,
    output: Output,
) -> Result<(), Failure> {
    let mut operation: OperationStatus =
        connection.post(&format!("/v1/services/{service}/promote"), &()).await?;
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
    let revisions: Vec<RevisionStatus> =
        connection.get(&format!("/v1/services/{service}/history"), &()).await?;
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
            show::or_dash(past.at),
            past.operation,
            by.unwrap_or_default()
        ));
        past.edits.iter().flat_map(show::edit_lines).for_each(|line| output.say(line));
    }
    output.document(&json!({ "service": service, "revisions": revisions }));
    Ok(())
}
