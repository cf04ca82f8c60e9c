//! `tidewall status`: the services, and the table of each other noun.

use console::style;
use shared::api::plan::{Mode, fleet_label};
use shared::api::status::{ReplicaState, ServiceStatus, Status};
use shared::base::text::{counted, joined, printable};

use super::{cert, ha, job, node, proxy, volume};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::plan::fleet_line;
use crate::output::table::{note, or_dash, table};

const OUTPUT_LINES: usize = 3;

pub async fn run(connection: &Connection, output: Output) -> Result<(), Failure> {
    let status = connection.status().await?;
    let fleet = fleet_line(&fleet_label(status.fleet, status.fleet_name.as_ref()));
    output.say(format_args!("{fleet}\n\n{}", describe(&status)));
    output.document(&status);
    Ok(())
}

pub fn describe(status: &Status) -> String {
    let mut blocks: Vec<_> = status.services.iter().map(service).collect();
    if blocks.is_empty() {
        blocks.push("No services yet. Deploy one with: tidewall apply fleet.toml".into());
    }
    if !status.jobs.is_empty() {
        blocks.push(job::jobs_table(&status.jobs));
    }
    if status.coordinators.len() > 1 {
        blocks.push(ha::coordinators_table(&status.coordinators));
    }
    blocks.push(node::summary_table(&status.nodes));
    if !status.volumes.is_empty() {
        blocks.push(volume::volumes_table(&status.volumes));
    }
    if !status.proxies.is_empty() {
        blocks.push(proxy::proxies_table(&status.proxies));
    }
    if !status.certificates.is_empty() {
        blocks.push(cert::summary_table(&status.certificates));
    }
    let mut closing: Vec<_> = status
        .warnings
        .iter()
        .map(|text| format!("{} {text}", style("warning:").yellow()))
        .collect();
    for group in &status.groups {
        closing.extend(
            group.notes.iter().map(|text| format!("Group {}: {}.", group.name, printable(text))),
        );
    }
    for operation in &status.operations {
        let (id, mode, targets) = (operation.id, operation.mode, joined(&operation.targets, ", "));
        let (state, done, all) = (
            operation.state.to_string().replace('_', " "),
            operation.done_count,
            operation.slot_count,
        );
        closing.push(format!(
            "Operation {id} ({mode} {targets}) is {state}: {done} of {all} {} done.",
            match mode {
                Mode::Upgrade => "hosts",
                _ if mode.is_upkeep() => "nodes",
                _ => "slots",
            }
        ));
        closing.extend(
            operation.waits.iter().map(|wait| format!("  waiting for {}", printable(wait))),
        );
    }
    closing.push(
        if status.converged {
            style("Converged.").green()
        } else {
            style("Not converged.").yellow()
        }
        .to_string(),
    );
    blocks.push(closing.join("\n"));
    blocks.join("\n\n")
}

fn service(service: &ServiceStatus) -> String {
    let serving =
        service.replicas.iter().filter(|replica| replica.state == ReplicaState::Serving).count();
    let serving =
        serving + service.externals.iter().filter(|external| external.problem.is_none()).count();
    let mut heading = format!(
        "{}  {serving}/{} serving, project {}",
        style(service.unique_name.as_ref().unwrap_or(&service.name)).bold(),
        service.wanted + service.externals.len(),
        service.project
    );
    if !service.routes.is_empty() {
        let more = service.routes.len().saturating_sub(5);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        heading += &format!(", at {}{more}", joined(service.routes.iter().take(5), ", "));
    }
    let mut rows = Vec::new();
    for replica in &service.replicas {
        let state = match replica.state {
            ReplicaState::Serving => style(replica.state).green(),
            ReplicaState::Failed | ReplicaState::Unhealthy => style(replica.state).red(),
            ReplicaState::Pending
            | ReplicaState::Starting
            | ReplicaState::Draining
            | ReplicaState::Stopping => style(replica.state).yellow(),
        };
        rows.push(vec![
            replica.slot.to_string(),
            replica.id.to_string(),
            state.to_string(),
            replica.node.to_string(),
            or_dash(replica.address),
            or_dash(replica.pid),
            replica.revision.to_string(),
        ]);
        match (&replica.reason, replica.failure_count) {
            (Some(reason), 0) => rows.push(note(format!("it {reason}"))),
            (Some(reason), count) => rows
                .push(note(format!("{}; last, it {reason}", counted(count as usize, "failure")))),
            (None, _) => {}
        }
        if replica.state != ReplicaState::Serving {
            let last = &replica.output[replica.output.len().saturating_sub(OUTPUT_LINES)..];
            rows.extend(last.iter().map(|line| note(format!("| {line}"))));
        }
    }
    for external in &service.externals {
        let state =
            if external.problem.is_none() { style("serving").green() } else { style("down").red() };
        let cells =
            ["-", "external", &state.to_string(), "-", &external.address.to_string(), "-", "-"];
        rows.push(cells.map(str::to_owned).into());
        rows.extend(external.problem.iter().map(note));
    }
    rows.extend(service.waits.iter().map(|wait| note(format!("waiting for {wait}"))));
    rows.extend(service.notes.iter().map(note));
    if rows.is_empty() {
        return heading;
    }
    let table = table(&["SLOT", "REPLICA", "STATE", "NODE", "ADDRESS", "PID", "REVISION"], rows);
    format!("{heading}\n  {}", table.replace('\n', "\n  "))
}
