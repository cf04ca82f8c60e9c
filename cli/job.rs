//! `tidewall run` and `tidewall job`.

use std::ops::ControlFlow;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use shared::api::runs::{RunQuery, RunRequest, RunStatus};
use shared::base::ids::ReplicaId;
use shared::base::text::printable;
use shared::spec::job::TaskState;
use shared::wire::logs::{FollowRequest, LogQuery, ServiceLog};

use crate::args::{JobCommand, RunFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::{Output, complain, print};
use crate::{logs, show};

/// A run is durable, so a coordinator that restarts is worth waiting for.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL_PAUSE: Duration = Duration::from_millis(100);

pub async fn begin(
    connection: &Connection,
    flags: RunFlags,
    output: Output,
) -> Result<(), Failure> {
    let RunFlags { service, command, timeout, no_wait, slot, .. } = flags;
    let request = RunRequest {
        slot: slot.map(shared::base::ids::Slot),
        id: ReplicaId::from_bits(files::random::random_bits()),
        service,
        command,
        timeout,
    };
    let mut run: RunStatus = connection.post("/v1/runs", &request).await?;
    if no_wait {
        output.say(run.id);
    } else {
        if output == Output::Text {
            let wait = run.reason.as_ref().map(|why| format!(" It {}.", printable(why)));
            complain(format_args!(
                "Run {0} goes on if you close this terminal; `tidewall job stop {0}` ends it.{1}",
                run.id,
                wait.unwrap_or_default()
            ));
        }
        let has_shown = output == Output::Text && show_output(connection, &run).await?;
        run = until_ended(connection, run.id).await?;
        if !has_shown {
            run.output.iter().for_each(|line| output.say(printable(line)));
        }
    }
    let document = json!({ "run": run });
    if run.state == TaskState::Failed {
        let message =
            format_args!("run {} of {} {}", run.id, run.service, run.reason.unwrap_or_default());
        return Err(Failure::new("run_failed", message).within(document));
    }
    output.document(&document);
    Ok(())
}

/// As it comes, to its end. Returns whether there was any.
async fn show_output(connection: &Connection, run: &RunStatus) -> Result<bool, Failure> {
    let query = LogQuery { run: Some(run.id), ..LogQuery::default() };
    let (request, mut has_shown) = (FollowRequest { query, ..FollowRequest::default() }, false);
    let show = |batch: &ServiceLog| {
        batch.lines.iter().for_each(|line| print(logs::text_of(line)));
        logs::warn(batch);
        has_shown |= !batch.lines.is_empty();
        ControlFlow::Continue(())
    };
    logs::follow(connection, &run.service, request, show).await?;
    Ok(has_shown)
}

async fn until_ended(connection: &Connection, id: ReplicaId) -> Result<RunStatus, Failure> {
    let path = format!("/v1/runs/{id}");
    loop {
        let run: RunStatus =
            connection.insist(PATIENCE, async |client| client.get(&path, &()).await).await?;
        if run.state.has_ended() {
            return Ok(run);
        }
        tokio::time::sleep(POLL_PAUSE).await;
    }
}

pub async fn run(
    connection: &Connection,
    command: JobCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        JobCommand::Ls => {
            let jobs = connection.status().await?.jobs;
            output.say(if jobs.is_empty() { "No jobs.".into() } else { show::jobs(&jobs) });
            output.document(&json!({ "jobs": jobs }));
        }
        JobCommand::Runs { service } => {
            let runs: Vec<RunStatus> = connection.get("/v1/runs", &RunQuery { service }).await?;
            output.say(if runs.is_empty() { "No runs.".into() } else { show::runs(&runs) });
            output.document(&json!({ "runs": runs }));
        }
        JobCommand::Stop { id, .. } => {
            connection.send(Method::POST, &format!("/v1/runs/{id}/stop")).await?;
            let run = until_ended(connection, id).await?;
            output.say(show::runs(std::slice::from_ref(&run)));
            output.document(&json!({ "run": run }));
        }
    }
    Ok(())
}
