//! `tidewall op`: listing, following, pausing and aborting operations.

use clap::Subcommand;
use serde_json::json;
use shared::api::plan::Mode;
use shared::api::requests::WatchQuery;
use shared::api::status::OperationStatus;
use shared::base::ids::OperationId;
use shared::base::text::{joined, printable};
use transport::routes::coordinator::{
    AbortOperation, ListOperations, PauseOperation, ResumeOperation, WatchOperation,
};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::follow;
use crate::output::Output;
use crate::output::table::table;
use crate::prompt::confirm;

#[derive(Subcommand)]
pub enum OpCommand {
    /// List the running and the recent operations
    Ls,
    /// Follow an operation to its end, and exit as the command that began it would
    Watch { id: u64 },
    /// Let the handovers under way finish, begin no more, and stop the deadlines
    Pause {
        id: u64,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Let a paused operation go on
    Resume {
        id: u64,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Roll a running operation back
    Abort {
        id: u64,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

pub async fn run(
    connection: &Connection,
    command: OpCommand,
    output: Output,
) -> Result<(), Failure> {
    let fetch = async |id: u64| {
        connection.execute(WatchOperation::request(&OperationId(id), &WatchQuery::default())).await
    };
    let operation = match command {
        OpCommand::Ls => return list(connection, output).await,
        OpCommand::Watch { id } => {
            let mut operation = fetch(id).await?;
            let outcome = follow::to_the_end(connection, &mut operation, output).await;
            outcome.map_err(|failure| failure.within(json!({ "operation": operation })))?;
            operation
        }
        OpCommand::Pause { id, .. } => {
            connection.execute(PauseOperation::request(&OperationId(id))).await?;
            output.say(format_args!(
                "Paused. Handovers under way finish; `tidewall op resume {id}` goes on."
            ));
            fetch(id).await?
        }
        OpCommand::Resume { id, .. } => {
            connection.execute(ResumeOperation::request(&OperationId(id))).await?;
            output.say(format_args!("Resumed. `tidewall op watch {id}` follows it."));
            fetch(id).await?
        }
        OpCommand::Abort { id, yes } => {
            let mut operation = fetch(id).await?;
            if !yes && !operation.state.has_ended() {
                connection.name_the_fleet(output).await?;
                let question = match operation.mode {
                    Mode::RotateCa => "Stop the rotation where it is?".into(),
                    _ => format!("Return {} to how it was?", joined(&operation.targets, ", ")),
                };
                confirm(&question, output)?;
            }
            connection.execute(AbortOperation::request(&OperationId(id))).await?;
            follow::watch(connection, &mut operation, output).await?;
            let rollback = follow::describe_rollback(&operation);
            if operation.failure.as_ref().is_some_and(|failure| !failure.leftovers.is_empty()) {
                let failure = Failure::new("operation_failed", rollback);
                return Err(failure.within(json!({ "operation": operation })));
            }
            output.say(rollback);
            operation
        }
    };
    output.document(&json!({ "operation": operation }));
    Ok(())
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let operations = connection.execute(ListOperations::request()).await?;
    let row = |operation: &OperationStatus| {
        let waiting = operation.waits.first().map(|wait| format!("waiting for {wait}"));
        let note = waiting.or(operation.failure.as_ref().map(|failure| failure.reason.clone()));
        let more = if operation.targets.len() > 3 { ", …" } else { "" };
        vec![
            operation.id.to_string(),
            operation.started_at.to_string(),
            format!("{} {}{more}", operation.mode, joined(operation.targets.iter().take(3), ", ")),
            printable(&operation.approver),
            operation.state.to_string(),
            printable(&note.unwrap_or_default()),
        ]
    };
    output.say(table(
        &["ID", "STARTED", "CHANGE", "BY", "STATE", "NOTE"],
        operations.iter().map(row).collect(),
    ));
    output.document(&json!({ "operations": operations }));
    Ok(())
}
