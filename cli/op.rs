//! Operations: listing, following, pausing and aborting them. And stopping and resuming automatic change.

use reqwest::Method;
use serde_json::json;
use shared::api::requests::Resumed;
use shared::api::status::OperationStatus;
use shared::base::text::{joined, printable};
use shared::wire::Problem;

use crate::args::OpCommand;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::{change, follow, show};

pub async fn run(
    connection: &Connection,
    command: OpCommand,
    output: Output,
) -> Result<(), Failure> {
    let fetch = async |id: u64| {
        connection.get::<OperationStatus>(&format!("/v1/operations/{id}"), &()).await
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
            post(connection, id, "pause").await?;
            output.say(format_args!(
                "Paused. Handovers under way finish; `tidewall op resume {id}` goes on."
            ));
            fetch(id).await?
        }
        OpCommand::Resume { id, .. } => {
            post(connection, id, "resume").await?;
            output.say(format_args!("Resumed. `tidewall op watch {id}` follows it."));
            fetch(id).await?
        }
        OpCommand::Abort { id, yes } => {
            let mut operation = fetch(id).await?;
            if !yes && !operation.state.has_ended() {
                change::ask(
                    &format!("Return {} to how it was?", joined(&operation.targets, ", ")),
                    output,
                )?;
            }
            post(connection, id, "abort").await?;
            follow::watch(connection, &mut operation, output).await?;
            let aftermath = follow::aftermath(&operation);
            if operation.failure.as_ref().is_some_and(|failure| !failure.leftovers.is_empty()) {
                let failure = Failure::new("operation_failed", aftermath);
                return Err(failure.within(json!({ "operation": operation })));
            }
            output.say(aftermath);
            operation
        }
    };
    output.document(&json!({ "operation": operation }));
    Ok(())
}

async fn post(connection: &Connection, id: u64, action: &str) -> Result<(), Problem> {
    connection.send(Method::POST, &format!("/v1/operations/{id}/{action}")).await
}

pub async fn freeze(connection: &Connection, output: Output) -> Result<(), Failure> {
    let answer: serde_json::Value = connection.post("/v1/freeze", &()).await?;
    output.say("The fleet is frozen: nothing changes by itself until `tidewall resume`.");
    output.document(&answer);
    Ok(())
}

pub async fn resume(connection: &Connection, output: Output) -> Result<(), Failure> {
    let resumed: Resumed = connection.post("/v1/resume", &()).await?;
    output.say(match &resumed.brake {
        Some(cause) => format!("The brake is lifted. It was engaged because {cause}."),
        None if resumed.was_frozen => "The fleet is no longer frozen.".into(),
        None => "The brake was not engaged.".into(),
    });
    for group in &resumed.groups {
        output.say(format_args!("Group {group} reboots its nodes by itself again."));
    }
    output.document(&resumed);
    Ok(())
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let operations: Vec<OperationStatus> = connection.get("/v1/operations", &()).await?;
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
    output.say(show::table(
        &["ID", "STARTED", "CHANGE", "BY", "STATE", "NOTE"],
        operations.iter().map(row).collect(),
    ));
    output.document(&json!({ "operations": operations }));
    Ok(())
}
