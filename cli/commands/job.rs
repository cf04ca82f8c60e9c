//! `tidewall run` and `tidewall job`.

use std::ops::ControlFlow;
use std::time::Duration;

use clap::{Args, Subcommand};
use console::style;
use serde_json::json;
use shared::api::runs::{JobStatus, RunQuery, RunRequest, RunStatus};
use shared::base::ids::{ReplicaId, ServiceName};
use shared::base::text::printable;
use shared::base::units::Period;
use shared::spec::job::TaskState;
use shared::wire::logs::{FollowRequest, LogQuery, ServiceLog};
use transport::routes::coordinator::{BeginRun, GetRun, ListRuns, StopRun};

use super::logs;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::table::{note, or_dash, table};
use crate::output::{Output, complain, print};

/// A run is durable, so a coordinator that restarts is worth waiting for.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL_PAUSE: Duration = Duration::from_millis(100);
const OUTPUT_LINES: usize = 3;

#[derive(Args)]
pub struct RunFlags {
    #[arg(value_name = "JOB_OR_SERVICE")]
    service: ServiceName,
    /// In place of its own
    #[arg(last = true)]
    command: Vec<String>,
    /// The slot whose volumes it gets, if the service has several
    #[arg(long, value_name = "N")]
    slot: Option<u32>,
    /// It is stopped after this long [default: the job's own, or 1h]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Period>,
    /// Print the run's id instead of following it
    #[arg(long)]
    no_wait: bool,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// List jobs, each with its last and its next run
    Ls,
    /// List the runs that are kept
    Runs {
        #[arg(value_name = "JOB_OR_SERVICE")]
        service: Option<ServiceName>,
    },
    /// Stop a run
    Stop {
        id: ReplicaId,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

pub async fn run(
    connection: &Connection,
    command: JobCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        JobCommand::Ls => {
            let jobs = connection.status().await?.jobs;
            output.say(if jobs.is_empty() { "No jobs.".into() } else { jobs_table(&jobs) });
            output.document(&json!({ "jobs": jobs }));
        }
        JobCommand::Runs { service } => {
            let runs = connection.execute(ListRuns::request(&RunQuery { service })).await?;
            output.say(if runs.is_empty() { "No runs.".into() } else { runs_table(&runs) });
            output.document(&json!({ "runs": runs }));
        }
        JobCommand::Stop { id, .. } => {
            connection.execute(StopRun::request(&id)).await?;
            let run = until_ended(connection, id).await?;
            output.say(runs_table(std::slice::from_ref(&run)));
            output.document(&json!({ "run": run }));
        }
    }
    Ok(())
}

pub async fn start_run(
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
    let mut run = connection.execute(BeginRun::request(&request)).await?;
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
            for line in &run.output {
                output.say(printable(line));
            }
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
        for line in &batch.lines {
            print(logs::text_of(line));
        }
        logs::warn(batch);
        has_shown |= !batch.lines.is_empty();
        ControlFlow::Continue(())
    };
    logs::follow(connection, &run.service, request, show).await?;
    Ok(has_shown)
}

async fn until_ended(connection: &Connection, id: ReplicaId) -> Result<RunStatus, Failure> {
    loop {
        let run = connection.execute_within(PATIENCE, GetRun::request(&id)).await?;
        if run.state.has_ended() {
            return Ok(run);
        }
        tokio::time::sleep(POLL_PAUSE).await;
    }
}

pub fn jobs_table(jobs: &[JobStatus]) -> String {
    let mut rows = Vec::new();
    for job in jobs {
        rows.push(vec![
            job.unique_name.as_ref().unwrap_or(&job.name).to_string(),
            or_dash(job.schedule.as_ref()),
            or_dash(job.next_run_at),
            or_dash(job.last_run.as_ref().map(|run| format!("{} {}", run.created_at, state(run)))),
        ]);
        rows.extend(job.last_run.iter().flat_map(notes));
    }
    table(&["JOB", "SCHEDULE", "NEXT RUN", "LAST RUN"], rows)
}

fn runs_table(runs: &[RunStatus]) -> String {
    let mut rows = Vec::new();
    for run in runs {
        let took = run.ended_at.map(|at| shared::base::units::Period::from(at - run.created_at));
        rows.push(vec![
            run.id.to_string(),
            run.service.to_string(),
            run.created_at.to_string(),
            state(run),
            or_dash(took),
            or_dash(run.node.as_ref()),
            printable(&run.trigger.to_string()),
        ]);
        rows.extend(notes(run));
    }
    table(&["RUN", "OF", "BEGAN", "STATE", "TOOK", "NODE", "WHY"], rows)
}

fn state(run: &RunStatus) -> String {
    match run.state {
        TaskState::Succeeded => style(run.state).green(),
        TaskState::Failed => style(run.state).red(),
        TaskState::Queued | TaskState::Running | TaskState::Stopping | TaskState::Skipped => {
            style(run.state).yellow()
        }
    }
    .to_string()
}

fn notes(run: &RunStatus) -> impl Iterator<Item = Vec<String>> {
    let shown = if run.state == TaskState::Failed { OUTPUT_LINES } else { 0 };
    let last = &run.output[run.output.len().saturating_sub(shown)..];
    run.reason.iter().map(note).chain(last.iter().map(|line| note(format!("| {line}"))))
}
