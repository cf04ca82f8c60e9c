//! Jobs and their runs, as tables.

use console::style;
use shared::api::runs::{JobStatus, RunStatus};
use shared::base::text::printable;
use shared::spec::job::TaskState;

use super::status::{note, or_dash};
use super::table;

const OUTPUT_LINES: usize = 3;

fn state(run: &RunStatus) -> String {
    match run.state {
        TaskState::Succeeded => style(run.state).green(),
        TaskState::Failed => style(run.state).red(),
        _ => style(run.state).yellow(),
    }
    .to_string()
}

fn notes(run: &RunStatus) -> impl Iterator<Item = Vec<String>> {
    let shown = if run.state == TaskState::Failed { OUTPUT_LINES } else { 0 };
    let last = &run.output[run.output.len().saturating_sub(shown)..];
    run.reason.iter().map(note).chain(last.iter().map(|line| note(format!("| {line}"))))
}

pub fn jobs(jobs: &[JobStatus]) -> String {
    let mut rows = Vec::new();
    for job in jobs {
        rows.push(vec![
            job.name.to_string(),
            or_dash(job.schedule.as_ref()),
            or_dash(job.next_run_at),
            or_dash(job.last_run.as_ref().map(|run| format!("{} {}", run.created_at, state(run)))),
        ]);
        rows.extend(job.last_run.iter().flat_map(notes));
    }
    table(&["JOB", "SCHEDULE", "NEXT RUN", "LAST RUN"], rows)
}

pub fn runs(runs: &[RunStatus]) -> String {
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
