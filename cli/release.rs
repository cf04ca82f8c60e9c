//! Releases: promoting a canary, and a service's history.

use console::style;
use serde_json::json;
use shared::api::status::{OperationStatus, RevisionStatus};
use shared::base::ids::ServiceName;
use shared::base::text::printable;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::{follow, show};

pub async fn promote(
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

pub async fn history(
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
