//! The commands that only look.

use console::style;
use serde_json::json;
use shared::api::access::AuditEntry;
use shared::api::status::Event;
use shared::base::text::{joined, printable};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::show;

pub async fn status(connection: &Connection, output: Output) -> Result<(), Failure> {
    let status = connection.status().await?;
    output.say(show::status(&status));
    output.document(&status);
    Ok(())
}

pub async fn events(connection: &Connection, tail: usize, output: Output) -> Result<(), Failure> {
    let events: Vec<Event> = connection.get("/v1/events", &()).await?;
    let events = &events[events.len().saturating_sub(tail)..];
    for event in events {
        let operation = event.operation.map(|id| format!(" op {id}")).unwrap_or_default();
        output.say(format_args!(
            "{} {}",
            style(format!("{}{operation}", event.at)).dim(),
            printable(&event.message)
        ));
    }
    output.document(&json!({ "events": events }));
    Ok(())
}

pub async fn volumes(connection: &Connection, output: Output) -> Result<(), Failure> {
    let volumes = connection.status().await?.volumes;
    output.say(if volumes.is_empty() { "No volumes.".into() } else { show::volumes(&volumes) });
    output.document(&json!({ "volumes": volumes }));
    Ok(())
}

pub async fn audit(connection: &Connection, tail: usize, output: Output) -> Result<(), Failure> {
    let entries: Vec<AuditEntry> = connection.get("/v1/audit", &[("tail", tail)]).await?;
    let row = |entry: &AuditEntry| {
        vec![
            entry.at.to_string(),
            printable(&entry.who),
            joined(entry.operation, ""),
            joined(entry.plan_id.map(|id| id.short()), ""),
            printable(&entry.action),
        ]
    };
    output.say(show::table(
        &["TIME", "WHO", "OP", "PLAN", "ACTION"],
        entries.iter().map(row).collect(),
    ));
    output.document(&json!({ "entries": entries }));
    Ok(())
}
