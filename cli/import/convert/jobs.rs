//! Services that others waited for to end, such as migrations.

use super::draft::{NoteKind, TableDraft};
use super::service::Service;
use crate::import::load::node::Node;

fn awaits_end_of(waiter: &Node, name: &str) -> bool {
    let condition = waiter.get("depends_on").and_then(|it| it.get(name)?.get("condition"));
    condition.is_some_and(|it| it.text().is_ok_and(|it| it == "service_completed_successfully"))
}

pub fn is_awaited_to_end(name: &str, all: &[(String, Node)]) -> bool {
    all.iter().any(|(_, waiter)| awaits_end_of(waiter, name))
}

/// `before_deploy` runs with its service's image and settings, so those must be the job's too.
fn can_run(job: &TableDraft, service: &TableDraft) -> bool {
    let has = |key: &String, value: &toml::Value| match service.get(key) {
        _ if ["command", "uses"].contains(&&**key) => true,
        Some(own) if key.starts_with("volumes.") => {
            own.get("at").unwrap_or(own) == value.get("at").unwrap_or(value)
        }
        own => own == Some(value),
    };
    service.get("before_deploy").is_none()
        && ["entrypoint", "user", "working_dir"].iter().all(|key| job.get(key) == service.get(key))
        && job.entries.iter().all(|entry| has(&entry.key, &entry.value))
}

pub fn run_before_deploys(services: &[Service], drafts: &mut [TableDraft]) {
    for (index, job) in services.iter().enumerate().filter(|(_, it)| it.is_job) {
        let is_fit = |other: &usize| {
            let waiter = &services[*other];
            !waiter.is_job
                && awaits_end_of(waiter.node, job.origin)
                && can_run(&drafts[index], &drafts[*other])
        };
        let (name, command) = (&job.name, drafts[index].get("command").cloned());
        let Some((host, command)) = (0..services.len()).find(is_fit).zip(command) else {
            let message = format!(
                "others waited for it to end, so it is a job. No `apply` runs it: use `tidewall run {name}`, or give its command to a service as `before_deploy`"
            );
            drafts[index].note(NoteKind::ToDo, job.node, message);
            continue;
        };
        let uses =
            drafts[index].get("uses").and_then(toml::Value::as_array).cloned().unwrap_or_default();
        for used in uses.into_iter().filter(|it| it.as_str() != Some(&services[host].name)) {
            drafts[host].push("uses", used, job.node);
        }
        drafts[host].set("before_deploy", command, job.node);
        let message = format!(
            "others waited for it to end, so its command is the `before_deploy` of {}. `tidewall run {name}` runs it alone",
            services[host].name
        );
        drafts[index].note(NoteKind::Changed, job.node, message);
    }
}
