//! `tidewall cert rotate-ca`. It also takes the command line's own files over to the new CA.

use std::time::Duration;

use serde_json::json;
use shared::api::plan::{Intent, Mode};
use shared::api::requests::WatchQuery;
use shared::api::status::OperationStatus;
use shared::base::ids::EventId;
use transport::routes::coordinator::{ListOperations, WatchOperation};

use crate::change::{self, ChangeFlags};
use crate::connection::{Connection, CredentialFiles};
use crate::failure::Failure;
use crate::follow;
use crate::output::Output;

const INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(
    connection: &Connection,
    flags: &ChangeFlags,
    output: Output,
) -> Result<(), Failure> {
    let files = connection.files().ok_or_else(|| {
        Failure::bad_input(
            "every token ends with the old CA, and this one would lock you out. Use a certificate; \
             `tidewall cert issue --admin` makes one",
        )
    })?;
    // A coordinator writes the files of its own folder.
    let copy = Some(files).filter(|files| files.is_copy());
    let only_plans = flags.dry_run || flags.out.is_some();
    let under_way = if only_plans { None } else { running(connection).await? };
    let change = async {
        match under_way {
            Some(operation) => rejoin(connection, operation, flags, output).await,
            None => {
                let intent = Intent::RotateCa { awaits_approver: copy.is_some() };
                change::run(connection, intent, flags, output).await
            }
        }
    };
    let Some(copy) = copy.filter(|_| !only_plans) else { return change.await };
    let mut change = std::pin::pin!(change);
    let mut carrying = std::pin::pin!(carry_over(connection, copy));
    let outcome = tokio::select! {
        outcome = &mut change => outcome,
        carried = &mut carrying => match carried {
            Ok(()) => {
                change.await?;
                return settle(connection, copy).await;
            }
            Err(failure) => Err(failure),
        },
    };
    outcome?;
    // The rotation still waits for this, unless it has gone past that.
    if flags.no_wait {
        tokio::select! {
            carried = carrying => carried?,
            ended = until_unneeded(connection) => ended?,
        }
    }
    settle(connection, copy).await
}

async fn running(connection: &Connection) -> Result<Option<OperationStatus>, Failure> {
    let all = connection.execute(ListOperations::request()).await?;
    Ok(all.into_iter().find(|it| it.mode == Mode::RotateCa && !it.state.has_ended()))
}

async fn rejoin(
    connection: &Connection,
    OperationStatus { id, .. }: OperationStatus,
    flags: &ChangeFlags,
    output: Output,
) -> Result<(), Failure> {
    let query = WatchQuery { after: Some(EventId(0)), wait: None };
    let mut operation = connection.execute(WatchOperation::request(&id, &query)).await?;
    if flags.no_wait {
        output.say(id);
    } else {
        output.say(format_args!("The CA is being replaced already, by operation {id}."));
        let outcome = follow::to_the_end(connection, &mut operation, output).await;
        outcome.map_err(|failure| failure.within(json!({ "operation": operation })))?;
    }
    output.document(&json!({ "operation": operation }));
    Ok(())
}

/// It asks until the rotation has come that far.
async fn carry_over(connection: &Connection, files: &CredentialFiles) -> Result<(), Failure> {
    loop {
        tokio::time::sleep(INTERVAL).await;
        match files.carry_over(&connection.client).await {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) => {
                let hint = "the rotation waits, since it would lock you out; run this again";
                return Err(error.context(hint).into());
            }
        }
    }
}

async fn until_unneeded(connection: &Connection) -> Result<(), Failure> {
    while running(connection).await?.is_some() {
        tokio::time::sleep(INTERVAL).await;
    }
    Ok(())
}

async fn settle(connection: &Connection, files: &CredentialFiles) -> Result<(), Failure> {
    Ok(files.drop_retired_ca(&connection.client).await?)
}
