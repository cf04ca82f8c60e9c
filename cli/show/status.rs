//! The fleet's status, as tables.

use console::style;
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::{ProxyStatus, ReplicaState, ServiceStatus, Status};
use shared::base::text::{counted, joined, printable};

use super::nodes::{nodes, volumes};
use super::table;

const OUTPUT_LINES: usize = 3;

pub fn status(status: &Status) -> String {
    let mut blocks: Vec<_> = status.services.iter().map(service).collect();
    if blocks.is_empty() {
        blocks.push("No services yet. Deploy one with: tidewall apply fleet.toml".into());
    }
    if !status.jobs.is_empty() {
        blocks.push(super::jobs(&status.jobs));
    }
    if status.coordinators.len() > 1 {
        blocks.push(coordinators(&status.coordinators));
    }
    blocks.push(nodes(&status.nodes));
    if !status.volumes.is_empty() {
        blocks.push(volumes(&status.volumes));
    }
    if !status.proxies.is_empty() {
        blocks.push(proxies(&status.proxies));
    }
    if !status.certificates.is_empty() {
        blocks.push(super::certificates::summary(&status.certificates));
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
            if mode.is_upkeep() { "nodes" } else { "slots" }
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

pub fn coordinators(all: &[CoordinatorStatus]) -> String {
    let row = |it: &CoordinatorStatus| {
        let state = match it.state {
            CoordinatorState::Leader => "leader",
            CoordinatorState::Standby => "standby",
            CoordinatorState::Down => "down",
        };
        vec![it.name.to_string(), state.into(), it.address.to_string()]
    };
    table(&["COORDINATOR", "STATE", "ADDRESS"], all.iter().map(row).collect())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn note(text: impl AsRef<str>) -> Vec<String> {
    vec![style(format!("  {}", printable(text.as_ref()))).yellow().to_string()]
}

fn service(service: &ServiceStatus) -> String {
    let serving =
        service.replicas.iter().filter(|replica| replica.state == ReplicaState::Serving).count();
    let serving =
        serving + service.externals.iter().filter(|external| external.problem.is_none()).count();
    let mut heading = format!(
        "{}  {serving}/{} serving, project {}",
        style(&service.name).bold(),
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
            _ => style(replica.state).yellow(),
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

pub fn proxies(proxies: &[ProxyStatus]) -> String {
    let mut rows = Vec::new();
    for proxy in proxies {
        let state = match (proxy.in_sync, proxy.reload_pending) {
            (true, _) if !proxy.in_service => style("out of service").yellow(),
            (true, _) => style("in sync").green(),
            (false, true) => style("reload due").yellow(),
            (false, false) => style("behind").yellow(),
        };
        rows.push(vec![
            proxy.name.to_string(),
            state.to_string(),
            or_dash(Some(joined(&proxy.listeners, ",")).filter(|text| !text.is_empty())),
            or_dash(proxy.haproxy_version.as_ref().and_then(|version| version.split('-').next())),
            proxy.reloads.to_string(),
            or_dash(proxy.verdict.map(|verdict| {
                if proxy.reloads == 0 && verdict == shared::haproxy::decision::Verdict::Reload {
                    "start".into()
                } else {
                    verdict.to_string()
                }
            })),
        ]);
        let first_start = |reason: &&shared::haproxy::decision::Reason| {
            proxy.reloads == 0 && reason.subject.is_empty()
        };
        rows.extend(
            proxy
                .reasons
                .iter()
                .filter(|reason| !first_start(reason))
                .map(|reason| note(&reason.message)),
        );
        if !proxy.calls.is_empty() {
            rows.push(vec![
                style(format!("  serves its node's calls to {}", joined(&proxy.calls, ", ")))
                    .dim()
                    .to_string(),
            ]);
        }
        rows.extend(proxy.problem.iter().map(note));
        if let Some(drift) = proxy.last_drift.first() {
            rows.push(note(format!(
                "drift repaired {}; last, {drift}",
                counted(proxy.drift_count as usize, "time")
            )));
        }
    }
    table(&["PROXY", "STATE", "LISTENS ON", "HAPROXY", "RELOADS", "LAST APPLY"], rows)
}
